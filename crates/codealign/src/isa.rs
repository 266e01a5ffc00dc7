//! What the pass reads from a Cranelift ISA, and the one setting that it needs there.

use crate::{Arch, Error, OptLevel, Policy, Rules};
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use target_lexicon::{Aarch64Architecture, Architecture, Triple};

pub(crate) fn rules_for(policy: &Policy, isa: &dyn TargetIsa) -> Result<Rules, Error> {
    Ok(policy.resolve(arch_of(isa.triple())?, opt_level_of(isa.flags()))?)
}

/// The instruction set of `triple`; an error if the pass does not support it.
pub fn arch_of(triple: &Triple) -> Result<Arch, Error> {
    match triple.architecture {
        Architecture::X86_64 | Architecture::X86_64h => Ok(Arch::X86_64),
        Architecture::Aarch64(Aarch64Architecture::Aarch64) => Ok(Arch::Aarch64),
        other => Err(Error::Unsupported(other.to_string())),
    }
}

/// Fails unless code for `triple` can run in this process, whose counters it would name.
pub(crate) fn ensure_runs_here(triple: &Triple) -> Result<(), Error> {
    let host = Triple::host();
    let is_host =
        arch_of(triple).ok() == arch_of(&host).ok() && triple.binary_format == host.binary_format;
    is_host.then_some(()).ok_or(Error::CannotCount(
        "puts this process's addresses in the code, which is for another machine",
    ))
}

/// The `-O` level that matches Cranelift's `opt_level`.
pub fn opt_level_of(flags: &settings::Flags) -> OptLevel {
    match flags.opt_level() {
        settings::OptLevel::None => OptLevel::None,
        settings::OptLevel::Speed => OptLevel::Speed,
        settings::OptLevel::SpeedAndSize => OptLevel::Size,
    }
}

/// The same ISA, but recording block starts, which [`BlockMarks`](crate::BlockMarks) need.
/// The code that it generates is the same.
pub fn with_block_info(isa: &dyn TargetIsa) -> Result<OwnedTargetIsa, Error> {
    let mut flags = settings::builder();
    let same = isa.flags().iter().map(|flag| (flag.name, flag.value_string()));
    // Cache checks would compare the aligned code with a fresh compilation, and panic.
    let changed = [
        ("machine_code_cfg_info", "true"),
        ("enable_incremental_compilation_cache_checks", "false"),
    ];
    for (name, value) in same.chain(changed.map(|(name, value)| (name, value.to_owned()))) {
        flags.set(name, &value).expect("a setting accepts its own value");
    }
    Ok(isa::Builder::from_target_isa(isa).finish(settings::Flags::new(flags))?)
}
