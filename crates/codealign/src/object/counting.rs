//! The counters of an object file.

use super::cranelift_codegen::binemit::Reloc;
use super::cranelift_module::{DataId, Module, ModuleReloc, ModuleResult};
use super::cranelift_object::ObjectModule;
use super::release::PAGE_RELOCATIONS;
use super::runtime::{self, PATH_MAX, Runtime};
use crate::{Arch, Error, arch_of};
use codealign_core::CounterRelocation;
use codealign_core::arch::CounterField;
use codealign_core::profile::{Batch, FunctionKey};
use std::path::Path;
use target_lexicon::{BinaryFormat, OperatingSystem};

pub(super) struct Counting {
    /// The name of the profile.
    name: Vec<u8>,
    keys: Vec<FunctionKey<'static>>,
    counters: Option<DataId>,
    len: usize,
}

impl Counting {
    pub fn new(module: &ObjectModule, file: Option<&Path>) -> Result<Self, Error> {
        let triple = module.isa().triple();
        // A bare architecture is taken for Linux, as `compile --target` does.
        let is_linux =
            matches!(triple.operating_system, OperatingSystem::Linux | OperatingSystem::Unknown);
        if triple.binary_format != BinaryFormat::Elf || !is_linux {
            return Err(Error::CannotCount(
                "writes its counts only from ELF objects for Linux: count in a JIT or with `run`",
            ));
        }
        if super::parse_functions("").is_err() {
            return Err(Error::CannotCount("cannot save an object's counts under Cranelift 0.138"));
        }
        if arch_of(triple)? == Arch::Aarch64 && PAGE_RELOCATIONS.is_none() {
            return Err(Error::CannotCount("needs Cranelift 0.133 for an aarch64 object"));
        }
        let file = file.ok_or(Error::CannotCount("needs a file when it compiles an object"))?;
        let name = Vec::from(file.as_os_str().as_encoded_bytes());
        if name.len() >= PATH_MAX {
            return Err(Error::CannotCount("takes a name of less than 4,096 bytes"));
        }
        Ok(Self { name, keys: Vec::new(), counters: None, len: 0 })
    }

    pub fn writes_to(&self, file: &Path) -> bool {
        self.name == file.as_os_str().as_encoded_bytes()
    }

    /// Fails if a function with this `name` would be called in place of what the runtime means.
    pub fn ensure_free(name: &str) -> Result<(), Error> {
        if runtime::uses(name) { Err(Error::NameTaken(name.into())) } else { Ok(()) }
    }

    /// Makes room for a function's counters, and returns the relocations of its probes' `fields`.
    pub fn add(
        &mut self,
        module: &mut ObjectModule,
        key: &FunctionKey<'static>,
        fields: &[CounterRelocation],
    ) -> ModuleResult<Vec<ModuleReloc>> {
        let counters =
            self.counters.map_or_else(|| module.declare_anonymous_data(true, false), Ok)?;
        let first = self.len as i64;
        self.counters = Some(counters);
        self.len += key.counters as usize;
        self.keys.push(key.clone());
        let page_relocations =
            || PAGE_RELOCATIONS.expect("an object that lacks them does not count");
        let relocation = |&CounterRelocation { offset, field, counter }: &_| {
            let (kind, bias) = match field {
                CounterField::Relative32 => (Reloc::X86PCRel4, -4),
                CounterField::Page => (page_relocations()[0], 0),
                CounterField::InPage => (page_relocations()[1], 0),
            };
            ModuleReloc {
                offset,
                kind,
                name: counters.into(),
                addend: 8 * (first + i64::from(counter)) + bias,
            }
        };
        Ok(fields.iter().map(relocation).collect())
    }

    /// Defines the counters and the code that saves them, if anything counts.
    pub fn define(self, module: &mut ObjectModule) -> ModuleResult<Option<Runtime>> {
        let Some(counters) = self.counters else { return Ok(None) };
        let build = FunctionKey::build_of(self.keys.iter());
        let batch =
            Batch::new(self.keys.into_iter().map(|key| (FunctionKey { build, ..key }, true)));
        Runtime::define(module, &self.name, batch, counters, self.len).map(Some)
    }
}
