//! The machine and object format that code is compiled for.

use crate::CwasmSettings;
use anyhow::{Result, anyhow, ensure};
use codealign_core::Arch;
use cranelift_codegen::settings::SettingKind;
use std::str::FromStr;
use target_lexicon::{Triple, Vendor};

/// A target: a triple, or `x86_64`, `aarch64` or `alpha`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The instruction set.
    pub arch: Arch,
    /// Alpha has no triple in target-lexicon, so there this is a 64-bit Linux stand-in.
    pub triple: Triple,
    /// Whether it was left to default, which lets Wasmtime use the host's CPU features.
    pub is_default: bool,
    /// `-march`: one of Cranelift's CPU presets, or `native`.
    pub cpu: Option<String>,
    /// `--wasmtime`: Wasmtime's own options.
    pub wasmtime_flags: String,
    /// What applies if the input is a `.cwasm`.
    pub cwasm: CwasmSettings,
}

impl Target {
    /// The machine that we run on.
    pub fn host() -> Result<Self> {
        let triple = Triple::host();
        Ok(Self { is_default: true, ..Self::new(codealign::arch_of(&triple)?, triple) })
    }

    fn new(arch: Arch, triple: Triple) -> Self {
        Self {
            arch,
            triple,
            is_default: false,
            cpu: None,
            wasmtime_flags: String::new(),
            cwasm: CwasmSettings::default(),
        }
    }

    /// Refuses the settings for a `.cwasm`, where the input is none.
    pub fn ensure_has_no_cwasm_settings(&self) -> Result<()> {
        ensure!(
            self.cwasm == CwasmSettings::default(),
            "--wasm, --allow-newer and --wasmtime-release apply to a .cwasm"
        );
        Ok(())
    }

    pub(crate) fn wants_native_cpu(&self) -> bool {
        self.cpu.as_deref() == Some("native")
    }

    /// The preset that `-march` names, if it names one. Fails if the target has no such CPU.
    pub fn cpu_preset(&self) -> Result<Option<&'static str>> {
        let Some(cpu) = &self.cpu else { return Ok(None) };
        if self.wants_native_cpu() {
            ensure!(
                self.is_host(),
                "-march=native is this machine, and {} is another target",
                self.arch
            );
            return Ok(None);
        }
        let settings =
            cranelift_codegen::isa::lookup(self.triple.clone())?.iter().collect::<Vec<_>>();
        let presets =
            settings.iter().filter(|it| it.kind == SettingKind::Preset && self.arch != Arch::Alpha);
        let names: Vec<_> = presets.map(|preset| preset.name).collect();
        let found = names.iter().find(|name| *name == cpu).copied();
        ensure!(
            found.is_some(),
            "-march={cpu} is not a CPU that Cranelift knows for {}: it has {}",
            self.arch,
            [&["native"], &names[..]].concat().join(", ")
        );
        Ok(found)
    }

    /// Whether its code runs in this process.
    pub fn is_host(&self) -> bool {
        let host = Triple::host();
        self.arch != Arch::Alpha
            && (self.triple.architecture, self.triple.operating_system)
                == (host.architecture, host.operating_system)
    }
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let unknown =
            || anyhow!("the targets are x86_64, aarch64 and alpha, or a triple for one of them");
        let linux = |architecture| {
            format!("{architecture}-unknown-linux-gnu").parse::<Triple>().map_err(|_| unknown())
        };
        if is_alpha(name) {
            return Ok(Self::new(Arch::Alpha, linux("x86_64")?));
        }
        let triple = match name {
            _ if name == Triple::host().architecture.into_str() => Triple::host(),
            "x86_64" | "x86-64" | "amd64" => linux("x86_64")?,
            "aarch64" | "arm64" => linux("aarch64")?,
            _ => name.parse().map_err(|_| unknown())?,
        };
        // The parser takes any word that it does not know for a vendor's name.
        ensure!(
            !matches!(triple.vendor, Vendor::Custom(_)),
            "`{}` is no vendor, system or ABI that is known: a triple is like x86_64-unknown-linux-gnu",
            triple.vendor
        );
        Ok(Self::new(codealign::arch_of(&triple).map_err(|_| unknown())?, triple))
    }
}

/// Whether `name` is EV67 or a later Alpha, on Linux. Plain `alpha` stands for that.
fn is_alpha(name: &str) -> bool {
    let (processor, system) = name.split_once('-').unwrap_or((name, "linux"));
    let system = system.trim_start_matches("unknown-");
    ["alpha", "alphaev67", "alphaev68", "alphaev7"].contains(&processor)
        && ["linux", "linux-gnu"].contains(&system)
}
