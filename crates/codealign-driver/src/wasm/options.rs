//! Wasmtime's configuration: its default, and then the user's own options for it.

use crate::Target;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use codealign::{Arch, OptLevel, Policy};
use std::time::Duration;
use wasmtime::Config;
use wasmtime_cli_flags::{CommonOptions, RecordOptions, WasiOptions};

/// What `--wasmtime`, `-march` and the `-O` level come to.
#[derive(Clone)]
pub struct WasmtimeOptions {
    /// The engine's part.
    pub config: Config,

    pub(super) fuel: Option<u64>,
    pub(super) timeout: Option<Duration>,
    pub(super) traps_on_unknown_imports: bool,
    pub(super) defaults_unknown_imports: bool,
    pub(super) limits: wasmtime::StoreLimits,
}

impl WasmtimeOptions {
    /// The options for `target`. An `-O` flag in `policy` overrides `-O opt-level`.
    pub fn new(target: &Target, policy: &Policy) -> Result<Self> {
        ensure!(
            target.arch != Arch::Alpha,
            "Wasm cannot be compiled for alpha, which takes scalar CLIF only"
        );
        let (mut config, options) = parse(&target.wasmtime_flags).context("--wasmtime")?;
        let preset = target.cpu_preset()?;
        // With no target, Wasmtime uses every feature of this machine.
        if preset.is_some() || !(target.is_default || target.wants_native_cpu()) {
            config.target(&target.triple.to_string())?;
        }
        if let Some(preset) = preset {
            // SAFETY: a preset only names CPU features, and Wasmtime checks those when it loads code.
            unsafe { config.cranelift_flag_enable(preset) };
        }
        let level = policy.opt_level().unwrap_or(match options.opts.opt_level {
            Some(wasmtime::OptLevel::None) => OptLevel::None,
            Some(wasmtime::OptLevel::SpeedAndSize) => OptLevel::Size,
            _ => OptLevel::Speed,
        });
        config.cranelift_opt_level(match level {
            OptLevel::None => wasmtime::OptLevel::None,
            OptLevel::Size => wasmtime::OptLevel::SpeedAndSize,
            OptLevel::Speed => wasmtime::OptLevel::Speed,
        });
        let wasm = &options.wasm;
        let limits = wasmtime::StoreLimitsBuilder::new()
            .memory_size(wasm.max_memory_size.unwrap_or(usize::MAX))
            .table_elements(wasm.max_table_elements.unwrap_or(usize::MAX))
            .instances(wasm.max_instances.unwrap_or(wasmtime::DEFAULT_INSTANCE_LIMIT))
            .tables(wasm.max_tables.unwrap_or(wasmtime::DEFAULT_TABLE_LIMIT))
            .memories(wasm.max_memories.unwrap_or(wasmtime::DEFAULT_MEMORY_LIMIT))
            .trap_on_grow_failure(wasm.trap_on_grow_failure == Some(true));
        let traps_on_unknown_imports = wasm.unknown_imports_trap == Some(true);
        Ok(Self {
            config,
            fuel: wasm.fuel,
            timeout: wasm.timeout,
            traps_on_unknown_imports,
            defaults_unknown_imports: wasm.unknown_imports_default == Some(true),
            limits: limits.build(),
        })
    }

    /// A thread whose stack has room for all that Wasm may use, so that an overflow is a trap.
    pub fn thread(&self) -> Result<std::thread::Builder> {
        const FOR_THE_HOST: usize = 8 << 20;
        let for_wasm = wasmtime::Engine::new(&self.config)?.get_max_wasm_stack();
        Ok(std::thread::Builder::new().stack_size(for_wasm.saturating_add(FOR_THE_HOST)))
    }
}

fn parse(flags: &str) -> Result<(Config, CommonOptions)> {
    let words = shlex::split(flags).context("has an unclosed quote")?;
    let first_line = |error: clap::Error| {
        anyhow!(
            "{}",
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
        )
    };
    let mut options = CommonOptions::try_parse_from(["wasmtime".into()].into_iter().chain(words))
        .map_err(first_line)?;
    let mut config = options.config(None)?;
    ensure!(options.wasi == WasiOptions::default(), "takes -W, -O, -C and -D, but not -S");
    ensure!(options.record == RecordOptions::default(), "takes -W, -O, -C and -D, but not -R");
    ensure!(options.target.is_none(), "cannot take --target: give that to codealign itself");
    if let Some(name) = without_effect(&options) {
        bail!("cannot take {name}");
    }
    if options.wasm.timeout.is_some() {
        ensure!(
            options.wasm.epoch_interruption != Some(false),
            "-W timeout needs epoch-interruption"
        );
        config.epoch_interruption(true);
    }
    Ok((config, options))
}

/// The first option that would do nothing here: Wasmtime's command acts on it, and its library does not.
fn without_effect(options: &CommonOptions) -> Option<String> {
    const NAMES: [&str; 11] = [
        "-Wunknown-exports-allow",
        "-Wshared-everything-threads",
        "-Ccache-config",
        "-Dlogging",
        "-Dlog-to-files",
        "-Ddebugger",
        "-Darg",
        "-Dinherit-stdin",
        "-Dinherit-stdout",
        "-Dinherit-stderr",
        "-Ogc-zeal-alloc-counter",
    ];
    let is_pooling = options.opts.pooling_allocator == Some(true);
    let flags = options.to_string();
    let mut given = flags
        .split_whitespace()
        .filter(|it| !it.ends_with("=n"))
        .filter_map(|it| it.split('=').next());
    given.find_map(|name| match name.split_at_checked(2)? {
        (group, option) if NAMES.contains(&name) => Some(format!("{group} {option}")),
        ("-O", option) if option.starts_with("pooling-") && !is_pooling => {
            Some(format!("-O {option} without -O pooling-allocator"))
        }
        _ => None,
    })
}
