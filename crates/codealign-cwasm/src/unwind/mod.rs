//! The unwind rules that debuggers, profilers and the system's own unwinder read.
//!
//! Cranelift describes only prologues, and those keep their place at the start of each function. So the rules
//! stay as they are. Only the places and sizes of functions change, and the offsets within a prologue if its
//! check of the stack gets a shorter branch.

pub(crate) mod call_frames;
mod windows;

use crate::Error;
use crate::file::{EH_FRAME, PDATA, Sections, XDATA};
use crate::info::Function;
use crate::tables::{Metadata, Placed};
use call_frames::EhFrame;
use codealign_core::Arch;
use windows::Windows;

#[derive(Debug)]
pub(crate) enum Unwind<'a> {
    None,
    EhFrame(EhFrame<'a>),
    Windows(Windows<'a>),
}

impl<'a> Unwind<'a> {
    /// Reads the rules, and adds each function's points to its `metadata`.
    pub fn read(
        sections: &Sections<'a>,
        arch: Arch,
        functions: &[Function],
        metadata: &mut [Metadata],
    ) -> Result<Self, Error> {
        let base = |name| u32::try_from(sections.distance_from_text(name)?).ok();
        let unwind = match [EH_FRAME, PDATA, XDATA].map(|name| sections.get(name)) {
            [None, None, None] => Some(Self::None),
            [Some(section), None, None] => base(EH_FRAME)
                .and_then(|base| EhFrame::read(section, base, functions, metadata))
                .map(Self::EhFrame),
            [None, Some(pdata), Some(xdata)] => base(XDATA)
                .and_then(|base| Windows::read(arch, pdata, xdata, base, functions, metadata))
                .map(Self::Windows),
            _ => None,
        };
        unwind.ok_or_else(|| Error::damaged("its unwind rules do not describe its code"))
    }

    /// The largest function that the rules can describe.
    pub fn largest_function(&self) -> u32 {
        match self {
            Self::Windows(windows) => windows.largest_function(),
            Self::None | Self::EhFrame(_) => u32::MAX,
        }
    }

    /// The sections for `functions`, the first of which will lie `base` bytes after the start of the text.
    pub fn write(
        &self,
        functions: &[Placed],
        base: u32,
    ) -> Result<Vec<(&'static str, Vec<u8>)>, Error> {
        let sections = match self {
            Self::None => Some(Vec::new()),
            Self::EhFrame(rules) => {
                rules.write(functions, base).map(|section| vec![(EH_FRAME, section)])
            }
            Self::Windows(rules) => rules
                .write(functions, base)
                .map(|[pdata, xdata]| vec![(PDATA, pdata), (XDATA, xdata)]),
        };
        sections.ok_or(Error::TooLarge("a prologue is too long for its unwind rules"))
    }

    /// Whether both have the same rules for the same functions, wherever those lie.
    pub fn has_same_rules(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::EhFrame(own), Self::EhFrame(other)) => own.has_same_rules(other),
            (Self::Windows(own), Self::Windows(other)) => {
                own.without_places() == other.without_places()
            }
            _ => false,
        }
    }
}

/// The index of the function that starts at `start`, if it comes after the function of the last record.
fn function_at(functions: &[Function], start: u32, last: Option<usize>) -> Option<usize> {
    functions
        .binary_search_by_key(&start, |it| it.range.start)
        .ok()
        .filter(|&index| Some(index) > last)
}
