//! The counters of an object file, and the code that saves them when its program exits.

use crate::Error;
use codealign_core::target::CounterField;
use codealign_core::{FunctionKey, ProfileHeader};
use cranelift_codegen::Context;
use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::{ExternalName, GlobalValueData, UserExternalName};
use cranelift_module::{
    DataDescription, DataId, FuncId, Linkage, Module, ModuleReloc, ModuleResult,
};
use cranelift_object::{ObjectModule, ObjectProduct};
use object::write::Relocation;
use object::{RelocationEncoding, RelocationFlags, RelocationKind, SectionFlags, SectionKind, elf};
use std::path::Path;
use target_lexicon::BinaryFormat;

/// What `runtime.clif` calls, by its numbers.
const IMPORTS: [&str; 20] = [
    "getpid",
    "snprintf",
    "realpath",
    "dirname",
    "fopen",
    "fileno",
    "flock",
    "access",
    "lseek",
    "ftruncate",
    "calloc",
    "fread",
    "fclose",
    "memcmp",
    "memcpy",
    "fwrite",
    "rename",
    "unlink",
    "dprintf",
    "free",
];

/// Its strings, each with the word that stands for its offset.
const STRINGS: [(&str, &str); 5] = [
    ("READ_MODE", "r"),
    ("UPDATE_MODE", "r+"),
    ("CREATE_MODE", "wx"),
    ("TEMPORARY_NAME", "%s.%d.new"),
    ("COMPLAINT", "codealign: cannot add counts to %s: it is no profile, or cannot be written\n"),
];

/// The room that it has for a name, less what a process id may add.
const LONGEST_NAME: usize = 2048;

pub(super) struct Counting {
    /// The name of the profile, as a format for `printf`.
    name_format: Vec<u8>,
    /// The records of a profile, whose counts are the counters.
    words: Vec<u64>,
    records: Option<DataId>,
}

/// The runtime, defined and waiting for its symbols.
pub(super) struct Runtime {
    function: FuncId,
    imports: Vec<FuncId>,
}

impl Counting {
    pub fn new(module: &ObjectModule, file: Option<&Path>) -> Result<Self, Error> {
        if module.isa().triple().binary_format != BinaryFormat::Elf {
            return Err(Error::CannotCount(
                "writes its counts only from ELF objects: count in a JIT or with `run`",
            ));
        }
        let file = file.ok_or(Error::CannotCount("needs a file when it compiles an object"))?;
        let mut name = file.as_os_str().as_encoded_bytes().iter().peekable();
        let mut name_format = Vec::new();
        while let Some(&byte) = name.next() {
            match byte {
                b'%' if name.next_if_eq(&&b'p').is_some() => name_format.extend(b"%1$d"),
                b'%' => name_format.extend(b"%%"),
                _ => name_format.push(byte),
            }
        }
        if name_format.len() > LONGEST_NAME {
            return Err(Error::CannotCount("takes a name of at most 2,048 bytes for an object"));
        }
        name_format.push(0);
        Ok(Self { name_format, words: Vec::new(), records: None })
    }

    /// Makes room for a function's counters, and returns the relocations of its probes' `fields`.
    pub fn add(
        &mut self,
        module: &mut ObjectModule,
        key: &FunctionKey,
        fields: &[(u32, CounterField, u32)],
    ) -> ModuleResult<Vec<ModuleReloc>> {
        let records =
            self.records.map_or_else(|| module.declare_anonymous_data(true, false), Ok)?;
        self.records = Some(records);
        self.words.extend(key.to_words());
        let first = self.words.len();
        self.words.resize(first + key.counters, 0);
        let relocation = |&(offset, field, counter): &(u32, CounterField, u32)| {
            let (kind, bias) = match field {
                CounterField::Relative32 => (Reloc::X86PCRel4, -4),
                CounterField::Page => (Reloc::Aarch64AdrPrelPgHi21, 0),
                CounterField::InPage => (Reloc::Aarch64AddAbsLo12Nc, 0),
            };
            ModuleReloc {
                offset,
                kind,
                name: records.into(),
                addend: 8 * (first as i64 + i64::from(counter)) + bias,
            }
        };
        Ok(fields.iter().map(relocation).collect())
    }

    /// Defines the counters and the code that saves them, if anything counts.
    pub fn define(self, module: &mut ObjectModule) -> ModuleResult<Option<Runtime>> {
        let Some(records) = self.records else { return Ok(None) };
        let mut numbers = vec![
            ("HEADER_BYTES", 8 * ProfileHeader::WORDS as u64),
            ("RECORD_BYTES", 8 * self.words.len() as u64),
            ("MAGIC", ProfileHeader::MAGIC),
            ("VERSION", ProfileHeader::VERSION),
            ("ROTATION", ProfileHeader::ROTATION.into()),
            ("FACTOR", ProfileHeader::FACTOR),
        ];
        let mut strings = Vec::new();
        for (word, text) in STRINGS {
            numbers.push((word, strings.len() as u64));
            strings.extend(text.bytes().chain([0]));
        }
        let data = [
            records,
            module.declare_anonymous_data(false, false)?,
            module.declare_anonymous_data(false, false)?,
        ];
        let counters = self.words.iter().flat_map(|word| word.to_le_bytes()).collect();
        for (id, contents) in data.into_iter().zip([counters, self.name_format, strings]) {
            let mut description = DataDescription::new();
            description.define(contents.into());
            description.set_align(8);
            module.define_data(id, &description)?;
        }

        let fill = |text: String, (word, number): &(&str, u64)| {
            text.replace(word, &format!("{number:#x}"))
        };
        let text = numbers.iter().fold(include_str!("runtime.clif").to_owned(), fill);
        let mut function =
            cranelift_reader::parse_functions(&text).expect("the runtime is valid CLIF").remove(0);
        let convention = module.isa().default_call_conv();
        function.signature.call_conv = convention;
        function.dfg.signatures.values_mut().for_each(|signature| signature.call_conv = convention);
        // The host may have declared these too, in its own way, so they get their names last.
        let declare = |(callee, name): (&cranelift_codegen::ir::ExtFuncData, &str)| {
            module.declare_function(
                &format!("codealign.{name}"),
                Linkage::Import,
                &function.dfg.signatures[callee.signature],
            )
        };
        let imports = function
            .dfg
            .ext_funcs
            .values()
            .zip(IMPORTS)
            .map(declare)
            .collect::<ModuleResult<Vec<_>>>()?;
        let cranelift_codegen::ir::Function { stencil, params, .. } = &mut function;
        for (callee, id) in stencil.dfg.ext_funcs.values_mut().zip(&imports) {
            callee.name = ExternalName::User(
                params.ensure_user_func_name(UserExternalName::new(0, id.as_u32())),
            );
        }
        for (value, id) in stencil.global_values.values_mut().zip(data) {
            if let GlobalValueData::Symbol { name, .. } = value {
                *name = ExternalName::User(
                    params.ensure_user_func_name(UserExternalName::new(1, id.as_u32())),
                );
            }
        }
        let id = module.declare_function(
            "codealign.save_counts",
            Linkage::Local,
            &function.signature,
        )?;
        module.define_function(id, &mut Context::for_function(function))?;
        Ok(Some(Runtime { function: id, imports }))
    }
}

impl Runtime {
    /// Names its imports, and has it run at exit.
    pub fn link(self, product: &mut ObjectProduct) {
        for (id, name) in self.imports.into_iter().zip(IMPORTS) {
            let symbol = product.function_symbol(id);
            product.object.symbol_mut(symbol).name = name.into();
        }
        let (symbol, object) = (product.function_symbol(self.function), &mut product.object);
        let section = object.add_section(
            Vec::new(),
            b".fini_array".into(),
            SectionKind::Elf(elf::SHT_FINI_ARRAY),
        );
        object.section_mut(section).flags =
            SectionFlags::Elf { sh_flags: (elf::SHF_ALLOC | elf::SHF_WRITE).into() };
        let offset = object.append_section_data(section, &[0; 8], 8);
        let flags = RelocationFlags::Generic {
            kind: RelocationKind::Absolute,
            encoding: RelocationEncoding::Generic,
            size: 64,
        };
        object
            .add_relocation(section, Relocation { offset, symbol, addend: 0, flags })
            .expect("ELF has this relocation");
    }
}
