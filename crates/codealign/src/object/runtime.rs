//! Puts `runtime.clif` and its data in an object.

use super::cranelift_codegen::Context;
use super::cranelift_codegen::ir::{self, ExternalName, GlobalValueData, UserExternalName};
use super::cranelift_module::{DataDescription, DataId, FuncId, Linkage, Module, ModuleResult};
use super::cranelift_object::object::write::Relocation;
use super::cranelift_object::object::{
    RelocationEncoding, RelocationFlags, RelocationKind, SymbolFlags, elf,
};
use super::cranelift_object::{ObjectModule, ObjectProduct};
use super::release;
use codealign_core::profile::{Batch, SAVE_ATTEMPTS, STIR_FACTOR, STIR_ROTATION};
use std::collections::{BTreeMap, HashMap};
use target_lexicon::Architecture;

/// What it takes from the C library.
const IMPORTS: [&str; 2] = ["secure_getenv", "pthread_atfork"];
/// What it gives to the program. Every counting object has them, and the linker keeps one of each.
const EXPORTS: [&str; 2] = ["codealign_profile_dump", "codealign_profile_reset"];

pub(super) const PATH_MAX: usize = 4096;
/// The fields of an object's state, with their sizes.
const STATE: [(&str, usize); 9] = [
    ("NEXT_OBJECT", 8),
    ("ON_DUMP", 8),
    ("ON_RESET", 8),
    ("LOCK", 8),
    ("HAS_SAVED", 8),
    ("NAME_START", 8),
    ("PATH_LEN", 8),
    // The first folder and the name.
    ("TEMPLATE", 2 * PATH_MAX + 8),
    // The same with up to ten digits for each `%p`.
    ("PATH", 6 * PATH_MAX + 8),
];

/// Linux's numbers for x86-64 and for aarch64.
const SYSTEM_CALLS: [(&str, [i64; 2]); 11] = [
    ("SYS_WRITE", [1, 64]),
    ("SYS_CLOSE", [3, 57]),
    ("SYS_SIGPROCMASK", [14, 135]),
    ("SYS_PREAD", [17, 67]),
    ("SYS_WRITEV", [20, 66]),
    ("SYS_SCHED_YIELD", [24, 124]),
    ("SYS_GETPID", [39, 172]),
    ("SYS_GETCWD", [79, 17]),
    ("SYS_SIGTIMEDWAIT", [128, 137]),
    ("SYS_OPENAT", [257, 56]),
    ("SYS_MKDIRAT", [258, 34]),
];

/// `O_RDWR | O_CREAT | O_NOCTTY | O_APPEND | O_NONBLOCK | O_CLOEXEC`, the same on both.
const OPEN_FLAGS: i64 = 0o2 | 0o100 | 0o400 | 0o2000 | 0o4000 | 0o2000000;

/// `%syscall`, which CLIF cannot say. Each moves the arguments down one place, and enters the kernel.
const X86_64_SYSCALL: [u8; 21] = [
    0x48, 0x89, 0xf8, 0x48, 0x89, 0xf7, 0x48, 0x89, 0xd6, 0x48, 0x89, 0xca, 0x4d, 0x89, 0xc2, 0x4d,
    0x89, 0xc8, 0x0f, 0x05, 0xc3,
];
const AARCH64_SYSCALL: [u32; 8] = [
    0xaa0003e8, 0xaa0103e0, 0xaa0203e1, 0xaa0303e2, 0xaa0403e3, 0xaa0503e4, 0xd4000001, 0xd65f03c0,
];

const COMPLAINT: &str = "codealign: cannot add counts to ";
/// No error of Linux's has this number.
const NO_PROFILE: u8 = 255;
/// By Linux's error number, and last for any other.
const REASONS: [(u8, &str); 17] = [
    (NO_PROFILE, "it is not a profile that this program can add to"),
    (1, "it is not permitted"),
    (2, "its folder is missing"),
    (4, "every write was interrupted or cut short"),
    (5, "an input or output error"),
    (13, "permission is denied"),
    (20, "part of the path is no folder"),
    (21, "it is a folder"),
    (24, "too many files are open"),
    (27, "the file would pass its size limit"),
    (28, "no space is left"),
    (29, "it is a pipe or a terminal"),
    (30, "the file system is read-only"),
    (36, "the name is too long"),
    (40, "too many symbolic links"),
    (122, "the disk quota is used up"),
    (0, "the system refused"),
];

/// Whether a program that defined `name` would clash with the runtime.
pub(super) fn uses(name: &str) -> bool {
    IMPORTS.contains(&name) || EXPORTS.contains(&name)
}

/// The runtime, defined and waiting for its symbols.
pub(super) struct Runtime {
    functions: BTreeMap<String, FuncId>,
    /// The head of the list of counting objects.
    objects: DataId,
}

impl Runtime {
    /// Defines the code that saves `len` `counters` in `batch`, to the file `name`.
    pub fn define(
        module: &mut ObjectModule,
        name: &[u8],
        batch: Batch,
        counters: DataId,
        len: usize,
    ) -> ModuleResult<Self> {
        let is_aarch64 = module.isa().triple().architecture != Architecture::X86_64;
        let mut numbers = HashMap::from([
            ("PATH_MAX", PATH_MAX as i64),
            ("OPEN_FLAGS", OPEN_FLAGS),
            ("ATTEMPTS", SAVE_ATTEMPTS as i64),
            ("NO_PROFILE", -i64::from(NO_PROFILE)),
            ("COMPLAINT_LEN", COMPLAINT.len() as i64),
            ("COUNTER_BYTES", 8 * len as i64),
            ("BATCH_BYTES", batch.bytes.len() as i64),
            ("FIRST_COUNT", (batch.bytes.len() - 8 * len) as i64),
            ("CHECKSUM_OFFSET", Batch::CHECKSUM_OFFSET as i64),
            ("FIRST_CHECKSUM", batch.checksum as i64),
            ("ROTATION", STIR_ROTATION.into()),
            ("FACTOR", STIR_FACTOR as i64),
        ]);
        numbers.extend(SYSTEM_CALLS.map(|(word, both)| (word, both[usize::from(is_aarch64)])));
        let mut state_len = 0;
        for (word, size) in STATE {
            numbers.insert(word, state_len as i64);
            state_len += size;
        }
        let mut strings = Vec::from(COMPLAINT);
        for (word, text) in [("VARIABLE", &b"CODEALIGN_PROFILE_FILE"[..]), ("COMPILED_NAME", name)]
        {
            numbers.insert(word, strings.len() as i64);
            strings.extend(text.iter().chain([&0]));
        }
        numbers.insert("REASONS", strings.len() as i64);
        for (error, text) in REASONS {
            let text = format!(": {text}\n");
            strings.extend([error, text.len() as u8].into_iter().chain(text.bytes()));
        }

        let data = HashMap::from([
            ("counters", counters),
            ("state", module.declare_anonymous_data(true, false)?),
            ("objects", module.declare_data("codealign.objects", Linkage::Hidden, true, false)?),
            ("batch", module.declare_anonymous_data(true, false)?),
            ("strings", module.declare_anonymous_data(false, false)?),
        ]);
        let mut description = DataDescription::new();
        let contents = [
            ("counters", Err(16 * len)),
            ("state", Err(state_len)),
            ("objects", Err(8)),
            ("batch", Ok(batch.bytes)),
            ("strings", Ok(strings)),
        ];
        for (name, bytes_or_zeros) in contents {
            description.clear();
            description.set_align(8);
            match bytes_or_zeros {
                Ok(bytes) => description.define(bytes.into()),
                Err(zeros) => description.define_zeroinit(zeros),
            }
            module.define_data(data[name], &description)?;
        }

        let mut runtime = Self { functions: BTreeMap::new(), objects: data["objects"] };
        for function in
            super::parse_functions(&fill_in(&numbers)).expect("the runtime is valid CLIF")
        {
            runtime.define_function(module, function, &data)?;
        }
        let stub = if is_aarch64 {
            AARCH64_SYSCALL.map(u32::to_le_bytes).concat()
        } else {
            X86_64_SYSCALL.into()
        };
        module.define_function_bytes(runtime.functions["syscall"], 4, &stub, &[])?;
        Ok(runtime)
    }

    fn define_function(
        &mut self,
        module: &mut ObjectModule,
        mut function: ir::Function,
        data: &HashMap<&str, DataId>,
    ) -> ModuleResult<()> {
        let convention = module.isa().default_call_conv();
        function.signature.call_conv = convention;
        function.dfg.signatures.values_mut().for_each(|signature| signature.call_conv = convention);
        let ir::Function { stencil, params, name, .. } = &mut function;
        let mut refer = |namespace, index| {
            ExternalName::User(
                params.ensure_user_func_name(UserExternalName::new(namespace, index)),
            )
        };
        let bare = |name: &ExternalName| name.display(None).to_string().split_off(1);
        for callee in stencil.dfg.ext_funcs.values_mut() {
            let id = self.declare(
                module,
                bare(&callee.name),
                &stencil.dfg.signatures[callee.signature],
            )?;
            callee.name = refer(0, id.as_u32());
        }
        for value in stencil.global_values.values_mut() {
            if let GlobalValueData::Symbol { name, .. } = value {
                *name = refer(1, data[&*bare(name)].as_u32());
            }
        }
        let own = std::mem::take(name).to_string().split_off(1);
        let id = self.declare(module, own, &function.signature)?;
        module.define_function(id, &mut Context::for_function(function))
    }

    /// The host may have declared the public names too, in its own way, so those are given last.
    fn declare(
        &mut self,
        module: &mut ObjectModule,
        name: String,
        signature: &ir::Signature,
    ) -> ModuleResult<FuncId> {
        let linkage = match &*name {
            name if IMPORTS.contains(&name) => Linkage::Import,
            name if EXPORTS.contains(&name) => Linkage::Preemptible,
            _ => Linkage::Local,
        };
        let id = module.declare_function(&format!("codealign.{name}"), linkage, signature)?;
        self.functions.insert(name, id);
        Ok(id)
    }

    /// Names its public symbols, and has it run before all the program's constructors and after all its destructors.
    pub fn link(self, product: &mut ObjectProduct) {
        for name in IMPORTS.into_iter().chain(EXPORTS) {
            let symbol = product.function_symbol(self.functions[name]);
            product.object.symbol_mut(symbol).name = name.into();
            // So a library's own calls reach its own objects, whatever the executable defines.
            if EXPORTS.contains(&name)
                && let SymbolFlags::Elf { st_other, .. } = product.object.symbol_flags_mut(symbol)
            {
                *st_other = release::PROTECTED;
            }
        }
        let objects = product.data_symbol(self.objects);
        product.object.symbol_mut(objects).weak = true;
        for (name, kind, function) in [
            (".init_array.00000", elf::SHT_INIT_ARRAY, "start"),
            (".fini_array.00000", elf::SHT_FINI_ARRAY, "save"),
        ] {
            let symbol = product.function_symbol(self.functions[function]);
            let object = &mut product.object;
            let section = release::add_writable_section(object, name, kind);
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
}

/// The text of the runtime, with a number for each word in capitals.
fn fill_in(numbers: &HashMap<&str, i64>) -> String {
    let is_separator = |letter: char| !letter.is_ascii_uppercase() && letter != '_';
    let fill = |part: &str| {
        let word = part.trim_end_matches(is_separator);
        numbers
            .get(word)
            .map_or_else(|| part.to_owned(), |number| format!("{number}{}", &part[word.len()..]))
    };
    include_str!("runtime.clif").split_inclusive(is_separator).map(fill).collect()
}
