//! Where the counters of counting code are kept.

use crate::{Error, arch_of};
use codealign_core::CounterRelocation;
use codealign_core::arch::CounterAt;
use codealign_core::profile::FunctionKey;
#[cfg(feature = "counters")]
use codealign_counters::{Counters, Slots};
use std::path::Path;
use target_lexicon::Triple;

/// A function that counts in an object.
pub struct Probes {
    pub key: FunctionKey<'static>,
    pub fields: Vec<CounterRelocation>,
}

/// The counters of one host's functions. By default they are in an object, and the host relocates the code to them.
#[derive(Debug, Default)]
pub(crate) struct CounterStore {
    #[cfg(feature = "counters")]
    pub in_process: Option<Counters>,
}

/// The counters of a function that is being laid out.
pub(crate) struct Reservation {
    key: FunctionKey<'static>,
    #[cfg(feature = "counters")]
    slots: Option<Slots>,
}

impl CounterStore {
    /// Counting code must first pass [`ensure_counts_here`].
    pub fn in_process() -> Self {
        Self {
            #[cfg(feature = "counters")]
            in_process: Some(Counters::default()),
        }
    }

    pub fn reserve(&self, key: FunctionKey<'static>) -> (CounterAt, Reservation) {
        #[cfg(feature = "counters")]
        if let Some(counters) = &self.in_process {
            let slots = counters.allocate(key.counters as usize);
            return (CounterAt::Address(slots.address()), Reservation { key, slots: Some(slots) });
        }
        let reservation = Reservation {
            key,
            #[cfg(feature = "counters")]
            slots: None,
        };
        (CounterAt::Relocated, reservation)
    }

    /// Takes in a function that has passed the checker, and saves to `file`. Returns what is left for an object to do.
    #[cfg_attr(not(feature = "counters"), expect(unused_variables))]
    pub fn commit(
        &self,
        reservation: Reservation,
        fields: &[CounterRelocation],
        file: Option<&Path>,
    ) -> Option<Probes> {
        #[cfg(feature = "counters")]
        if let (Some(counters), Some(slots)) = (&self.in_process, reservation.slots) {
            counters.add(reservation.key, slots, file);
            return None;
        }
        Some(Probes { key: reservation.key, fields: fields.to_vec() })
    }
}

/// Fails unless code for `triple` can count in this process.
pub(crate) fn ensure_counts_here(triple: &Triple) -> Result<(), Error> {
    if !cfg!(feature = "counters") {
        return Err(Error::CannotCount("needs the `counters` feature of codealign"));
    }
    let host = Triple::host();
    if arch_of(triple).ok() != arch_of(&host).ok() || triple.binary_format != host.binary_format {
        return Err(Error::CannotCount(
            "puts this process's addresses in the code, which is for another machine",
        ));
    }
    Ok(())
}
