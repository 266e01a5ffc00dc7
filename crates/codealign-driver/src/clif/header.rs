//! The `set` and `target` lines of a CLIF file, and the ISA that they describe.
//!
//! cranelift-reader cannot do this for us: it drops the settings of targets that are not
//! built in, and cannot say whether a setting was given or left to default.

use crate::Target;
use anyhow::{Result, anyhow};
use codealign::{OptLevel, Policy};
use codealign_core::Arch;
use cranelift_codegen::isa::{self, OwnedTargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_reader::{Location, ParseError, parse_option};
use target_lexicon::BinaryFormat;

/// Where compiled code goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linking {
    /// Into an object file, as position-independent code.
    Object,
    /// Into this process.
    Jit,
}

/// The options in force at one `target` line, each with its line number.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    shared: Vec<(usize, String)>,
    features: Vec<(usize, String)>,
}

/// Returns the settings for `target`, and `text` with its header lines emptied.
pub(super) fn split(text: &str, target: &Target) -> Result<(Vec<Settings>, String)> {
    let mut shared = Vec::new();
    let mut matching = Vec::new();
    let mut body = String::with_capacity(text.len());
    let mut in_header = true;
    for (number, line) in (1..).zip(text.lines()) {
        let mut words = line.split(';').next().unwrap_or_default().split_whitespace();
        let option = |word: &str| (number, word.to_owned());
        let keyword = if in_header { words.next() } else { None };
        match keyword {
            Some("set") => shared.extend(words.map(option)),
            Some("target") => {
                let name = words.next().unwrap_or_default();
                let named = name.parse::<Target>().map(|named| Some(named.arch)).or_else(|error| {
                    // A line for another of Cranelift's architectures is not ours to judge.
                    let is_foreign = name.parse().is_ok_and(|it| codealign::arch_of(&it).is_err());
                    if is_foreign {
                        Ok(None)
                    } else {
                        Err(anyhow!("line {number}: target {name}: {error}"))
                    }
                });
                if named? == Some(target.arch) {
                    matching.push(Settings {
                        shared: shared.clone(),
                        features: words.map(option).collect(),
                    });
                }
            }
            first => {
                in_header &= first != Some("function");
                body.push_str(line);
            }
        }
        body.push('\n');
    }
    if matching.is_empty() {
        matching.push(Settings { shared, features: Vec::new() });
    }
    Ok((matching, body))
}

impl Settings {
    /// The ISA for `target`. An `-O` flag in `policy` overrides `set opt_level`.
    pub fn isa(
        &self,
        target: &Target,
        policy: &Policy,
        linking: Linking,
    ) -> Result<OwnedTargetIsa> {
        let mut shared = settings::builder();
        let tls_model = match target.triple.binary_format {
            BinaryFormat::Macho => "macho",
            BinaryFormat::Coff => "coff",
            _ => "elf_gd",
        };
        for (name, value) in [("opt_level", "speed"), ("is_pic", "true"), ("tls_model", tls_model)]
        {
            shared.set(name, value)?;
        }
        apply(&self.shared, &mut shared)?;
        if linking == Linking::Jit {
            shared.set("is_pic", "false")?;
        }
        match policy.opt_level() {
            Some(OptLevel::None) => shared.set("opt_level", "none")?,
            Some(OptLevel::Speed) => shared.set("opt_level", "speed")?,
            Some(OptLevel::Size) => shared.set("opt_level", "speed_and_size")?,
            None => {}
        }
        let mut isa = isa::lookup(target.triple.clone())?;
        if target.arch != Arch::Alpha {
            apply(&self.features, &mut isa)?;
        }
        anyhow::ensure!(
            target.wasmtime_flags.is_empty(),
            "--wasmtime is for Wasm: CLIF takes its settings from `set` lines"
        );
        if let Some(preset) = target.cpu_preset()? {
            isa.enable(preset)?;
        } else if target.wants_native_cpu() {
            cranelift_native::infer_native_flags(&mut isa).map_err(|why| anyhow!(why))?;
        }
        Ok(isa.finish(settings::Flags::new(shared))?)
    }

    /// The CPU features of its `target` line.
    pub fn features(&self) -> String {
        self.features.iter().map(|(_, feature)| feature.as_str()).collect::<Vec<_>>().join(" ")
    }
}

fn apply(options: &[(usize, String)], builder: &mut dyn Configurable) -> Result<()> {
    options.iter().try_for_each(|&(line_number, ref option)| {
        parse_option(option, builder, Location { line_number })
            .map_err(|error| anyhow!("line {line_number}: {}", ParseError::from(error).message))
    })
}
