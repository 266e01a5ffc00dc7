//! Runs a program in this process's memory.

use super::{Call, Machine};
use crate::Target;
use crate::clif::{Linking, Program, Settings};
use anyhow::{Result, anyhow, bail, ensure};
use codealign::{AlignedModule, Counters, Policy, Report};
use cranelift_codegen::isa::{OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings;
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::FuncId;
use std::ffi::CString;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

type Dispatcher = unsafe extern "C" fn(u32, *mut u128);

/// A program that is compiled and linked in this process. Its memory is never freed.
pub struct Jit {
    dispatcher: Dispatcher,
    report: Report,
}

impl Jit {
    /// Compiles `program`, which has its dispatcher. A forked child shares its counters.
    pub fn new(
        program: &Program,
        settings: &Settings,
        target: &Target,
        policy: &Policy,
    ) -> Result<(Self, Counters)> {
        let builder = builder(program, settings.isa(target, policy, Linking::Jit)?)?;
        let mut module =
            AlignedModule::new(JITModule::new(builder), policy.clone())?.without_compiled_code();
        module.counters().allocate_with(crate::saving::shared_counters);
        program.define(&mut module)?;
        module.finalize_definitions()?;
        Ok((Self::of(module.inner(), program, module.report().clone()), module.counters()))
    }

    /// `module` must hold `program`, with its dispatcher, and be finalised.
    pub(super) fn of(module: &JITModule, program: &Program, report: Report) -> Self {
        let address =
            module.get_finalized_function(FuncId::from_u32(program.functions.len() as u32 - 1));
        // SAFETY: the last function is the dispatcher, which has this signature.
        let dispatcher = unsafe { std::mem::transmute::<*const u8, Dispatcher>(address) };
        Self { dispatcher, report }
    }

    /// What the pass did.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Makes `call`, which leaves the results in its slots.
    ///
    /// # Safety
    ///
    /// The program is native code with this process's rights. It must be trusted.
    pub unsafe fn call(&self, call: &mut Call) {
        // SAFETY: a call has a slot for each argument and result; the rest is the caller's.
        unsafe { (self.dispatcher)(call.function, call.slots.as_mut_ptr()) }
    }
}

/// A builder that can resolve all that `program` imports.
pub(super) fn builder(program: &Program, isa: OwnedTargetIsa) -> Result<JITBuilder> {
    ensure!(
        !isa.flags().enable_pinned_reg(),
        "enable_pinned_reg breaks the C convention, so this code cannot be called"
    );
    let mut builder = JITBuilder::with_isa(isa, cranelift_module::default_libcall_names());
    #[cfg(target_arch = "x86_64")]
    builder.symbol("__cranelift_x86_pshufb", pshufb as *const u8);
    // Nothing else links the maths library, which holds Cranelift's rounding calls.
    // SAFETY: the name is a C string, and the library has no constructor that harms us.
    unsafe { libc::dlopen(c"libm.so.6".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
    check_imports(program)?;
    Ok(builder)
}

/// Makes a fault in the user's code end this process by its signal, with no core file.
pub fn die_plainly() {
    // SAFETY: these calls take plain values, and restore the system's defaults.
    unsafe {
        // Rust's own handlers would take a wild access for a stack overflow of ours.
        libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        libc::signal(libc::SIGBUS, libc::SIG_DFL);
        crate::saving::ending_signals()
            .chain([libc::SIGALRM])
            .for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
    }
}

impl Machine for Jit {
    fn execute(&self, calls: &[Call], seconds: u32) -> Result<(Vec<u8>, ExitStatus)> {
        let (mut reader, mut writer) = std::io::pipe()?;
        let parent = std::process::id();
        // SAFETY: the child takes no lock that another thread could hold, other than the
        // allocator's, which fork resets; and it leaves through `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            super::child::die_with(parent);
            die_plainly();
            // SAFETY: this process exists to run the user's code, and is thrown away after.
            unsafe {
                for mut call in calls.iter().cloned() {
                    libc::alarm(seconds);
                    self.call(&mut call);
                    libc::fflush(std::ptr::null_mut());
                    if writer.write_all(&call.bytes()).is_err() {
                        break;
                    }
                }
                libc::_exit(0);
            }
        }
        ensure!(child > 0, "cannot start a process: {}", std::io::Error::last_os_error());
        drop(writer);
        let mut output = Vec::new();
        let mut status = 0;
        reader.read_to_end(&mut output)?;
        // SAFETY: `status` is a live integer, and `child` is our own child.
        unsafe { libc::waitpid(child, &mut status, 0) };
        Ok((output, ExitStatus::from_raw(status)))
    }
}

/// What Cranelift calls in place of `pshufb` when the `target` line lacks SSSE3.
#[cfg(target_arch = "x86_64")]
#[expect(improper_ctypes_definitions, reason = "Cranelift passes vectors in registers too")]
#[target_feature(enable = "ssse3")]
extern "C" fn pshufb(
    table: std::arch::x86_64::__m128i,
    indices: std::arch::x86_64::__m128i,
) -> std::arch::x86_64::__m128i {
    std::arch::x86_64::_mm_shuffle_epi8(table, indices)
}

/// cranelift-jit panics on these, so they are refused first.
fn check_imports(program: &Program) -> Result<()> {
    let symbols = &program.symbols;
    if let Some((name, _)) = symbols.data.iter().find(|(_, is_thread_local)| *is_thread_local) {
        bail!("{name} is thread-local, which the JIT does not support: use `compile` and link it");
    }
    let functions = symbols.functions[program.functions.len()..].iter().map(|(name, _)| name);
    for name in functions.chain(symbols.data.iter().map(|(name, _)| name)) {
        // SAFETY: the name is a C string, and the address is only compared.
        let address =
            unsafe { libc::dlsym(libc::RTLD_DEFAULT, CString::new(name.as_str())?.as_ptr()) };
        ensure!(!address.is_null(), "%{name} is defined neither here nor in the C library");
    }
    Ok(())
}

/// Whether this CPU has every feature that `isa` uses.
pub(super) fn host_supports(isa: &dyn TargetIsa) -> Result<bool> {
    let host = cranelift_native::builder()
        .map_err(|why| anyhow!(why))?
        .finish(settings::Flags::new(settings::builder()))?;
    let mut pairs = isa.isa_flags().into_iter().zip(host.isa_flags());
    Ok(pairs.all(|(wanted, present)| {
        !wanted.name.starts_with("has_") || wanted.as_bool() <= present.as_bool()
    }))
}
