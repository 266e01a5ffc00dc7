//! Reads the finished file as any other, and holds it against its source.
//!
//! The checker has proved each function's code and metadata by itself, with its links left open. What remains
//! is that the file holds just those, and that each link names the function that it named.

use crate::file::{COPIED, ENGINE};
use crate::function::Output;
use crate::links::Link;
use crate::tables::Metadata;
use crate::{Cwasm, Error, Options, link};

pub(crate) fn check(
    source: &Cwasm,
    functions: &[Output],
    bytes: &[u8],
    options: &Options,
) -> Result<(), Error> {
    let _phase = tracing::debug_span!("read back").entered();
    let wrong = |what: &str| Err(Error::ReadBack(what.into()));
    let written = Cwasm::read(bytes, source.release_options)
        .map_err(|error| Error::ReadBack(error.to_string()))?;
    if written.functions().len() != functions.len()
        || !written.info.differs_only_in_places(&source.info)
    {
        return wrong("its list of functions has changed");
    }
    if let Some(name) =
        COPIED.iter().find(|name| written.sections.get(name) != source.sections.get(name))
    {
        return wrong(&format!("{name} has changed"));
    }
    if written.sections.get(ENGINE) != Some(&link::engine_section(source, options)?) {
        return wrong("its engine section has changed");
    }
    if !written.tables.has_same_pools(&source.tables) {
        return wrong("its stack maps or frames have changed");
    }
    if !written.tables.unwind.has_same_rules(&source.tables.unwind) {
        return wrong("its unwind rules have changed");
    }
    for (index, function) in functions.iter().enumerate() {
        let fault = find_fault(source, &written, index, function, options);
        if let Some(fault) = fault {
            return wrong(&format!("{fault} of {}", function.report.readable_name()));
        }
    }
    Ok(())
}

fn find_fault(
    source: &Cwasm,
    written: &Cwasm,
    index: usize,
    function: &Output,
    options: &Options,
) -> Option<&'static str> {
    if u64::from(written.functions()[index].range.start) != function.report.address {
        return Some("the place");
    }
    let mut expected = function.bytes.clone();
    let code = written.code_of(index);
    if code.len() != expected.len() {
        return Some("the size");
    }
    for &(old_at, link) in &function.links {
        let old = Link::read(source, index, old_at).map(|old| old.moved_to(link.at));
        if old.is_none() || Link::read(written, index, link.at) != old {
            return Some("a call");
        }
        // The same operand in the same place leaves only the rest of the instruction to compare.
        let bytes = link.at as usize..(link.at + link.len) as usize;
        let mut instruction = code[bytes.clone()].to_vec();
        link.clear(&mut instruction);
        link.clear(&mut expected[bytes.clone()]);
        if instruction != expected[bytes.clone()] {
            return Some("a call");
        }
        expected[bytes.clone()].copy_from_slice(&code[bytes]);
    }
    if code != expected {
        return Some("the code");
    }
    let is_same = if options.omits_address_map {
        written.metadata[index] == Metadata { positions: Vec::new(), ..function.metadata.clone() }
    } else {
        written.metadata[index] == function.metadata
    };
    (!is_same).then_some("the metadata")
}
