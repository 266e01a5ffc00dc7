//! What the pass reads from a Cranelift ISA, and the one setting that it needs there.

use super::cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use super::cranelift_codegen::settings::{self, Configurable};
use crate::{Error, OptLevel, Policy, Rules, arch_of};

pub(super) fn rules_for(policy: &Policy, isa: &dyn TargetIsa) -> Result<Rules, Error> {
    Ok(policy.resolve(arch_of(isa.triple())?, opt_level_of(isa.flags()))?)
}

/// The `-O` level that matches Cranelift's `opt_level`.
pub fn opt_level_of(flags: &settings::Flags) -> OptLevel {
    match flags.opt_level() {
        settings::OptLevel::None => OptLevel::None,
        settings::OptLevel::Speed => OptLevel::Speed,
        settings::OptLevel::SpeedAndSize => OptLevel::Size,
    }
}

/// The same ISA, but recording block starts, which [`BlockMarks`](super::BlockMarks) need.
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
    let rebuilt = isa::Builder::from_target_isa(isa).finish(settings::Flags::new(flags));
    rebuilt.map_err(|error| Error::Isa(error.to_string()))
}
