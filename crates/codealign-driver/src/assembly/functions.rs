//! The functions of an object that the assembler has made.

use anyhow::Result;
use codealign_core::Arch;
use codealign_core::arch::{Decoder, Flow, Role};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::collections::{BTreeMap, HashSet};

/// An offset in a section.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Place {
    pub section: usize,
    pub offset: u64,
}

pub(super) struct Function {
    /// Its own, and those of its aliases.
    pub names: Vec<String>,
    pub size: u64,
    /// Whether it is a second entry, a cold part, or joined to a type hash. Nothing may be put ahead of those.
    pub is_a_part: bool,
}

pub(super) struct Functions<'a> {
    pub file: object::File<'a>,
    pub by_place: BTreeMap<Place, Function>,
}

impl<'a> Functions<'a> {
    pub fn read(object: &'a [u8]) -> Result<Self> {
        let file = object::File::parse(object)?;
        let mut by_place = BTreeMap::new();
        let mut hashed = HashSet::new();
        for symbol in file.symbols().filter(|it| it.kind() == SymbolKind::Text) {
            let Some(section) = symbol.section_index() else { continue };
            let name = String::from_utf8_lossy(symbol.name_bytes()?).into_owned();
            hashed.extend(name.strip_prefix(TYPE_HASH).map(str::to_owned));
            let place = Place { section: section.0, offset: symbol.address() };
            let function = by_place.entry(place).or_insert(Function {
                names: Vec::new(),
                size: 0,
                is_a_part: false,
            });
            function.names.push(name);
            function.size = function.size.max(symbol.size());
        }
        let mut covered = Place { section: 0, offset: 0 };
        for (&place, function) in &mut by_place {
            let is_joined = |name: &String| {
                name.starts_with(TYPE_HASH)
                    || hashed.contains(name)
                    || name.split('.').skip(1).any(|it| it == "cold")
            };
            function.is_a_part = place < covered || function.names.iter().any(is_joined);
            covered = covered.max(Place { offset: place.offset + function.size, ..place });
        }
        Ok(Self { file, by_place })
    }

    /// The last whole function ahead of `place` in its section.
    fn before(&self, place: Place) -> Option<(Place, &Function)> {
        let earlier = self.by_place.range(Place { offset: 0, ..place }..place);
        earlier.rev().map(|(&place, function)| (place, function)).next()
    }

    /// Whether `place` is where a function ends, or where its section starts.
    pub fn is_a_boundary(&self, place: Place) -> bool {
        place.offset == 0
            || self.before(place).is_some_and(|(start, it)| start.offset + it.size == place.offset)
    }

    /// Whether control may come to `place` from the code before it, as far as we can tell.
    pub fn may_run_into(&self, place: Place, arch: Arch) -> bool {
        let ends_cleanly = || {
            let (start, _) = self.before(place)?;
            let section = self.file.section_by_index(object::SectionIndex(place.section)).ok()?;
            let code = section.data().ok()?.get(start.offset as usize..place.offset as usize)?;
            let mut decoder = Decoder::new(arch, code);
            let mut at = 0;
            let mut end_of_code = 0;
            let mut falls_through = true;
            let mut targets = Vec::new();
            while (at as usize) < code.len() {
                let instruction = decoder.decode(at)?;
                if let (Flow::Branch | Flow::Jump, Some(operand)) =
                    (instruction.flow, instruction.operand)
                {
                    // A branch to the next instruction is one that a relocation has yet to fill in.
                    let is_relocated = [0, instruction.len.into()].contains(&operand.distance);
                    targets.extend((!is_relocated).then(|| i64::from(at) + operand.distance));
                }
                at += instruction.len;
                if instruction.role != Role::Nop {
                    end_of_code = at;
                    falls_through = instruction.flow.may_resume();
                }
            }
            let tail = i64::from(end_of_code)..=code.len() as i64;
            Some(!falls_through && !targets.iter().any(|target| tail.contains(target)))
        };
        ends_cleanly() != Some(true)
    }
}

/// What the name of the bytes ahead of a function starts with, under Clang's KCFI.
const TYPE_HASH: &str = "__cfi_";
