//! Links a program with a cross compiler and runs it under qemu-user.

use super::{Call, Machine};
use crate::Target;
use crate::clif::{Program, Settings};
use crate::compile::compile_program;
use anyhow::{Context, Result, ensure};
use codealign::{Arch, Detail, Policy, Report};
use std::fs;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use target_lexicon::OperatingSystem;
use tempfile::TempDir;

/// Debian's cross compiler and emulator for one architecture.
#[derive(Clone, Copy, Debug)]
pub struct Toolchain(pub Arch);

impl Toolchain {
    /// The name of a cross tool, such as `gcc` or `objdump`.
    pub fn tool(self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.0)
    }

    /// Fails, naming the packages to install, if the compiler or the emulator is missing.
    pub fn require(self) -> Result<Self> {
        let packages = match self.0 {
            Arch::X86_64 => "gcc-x86-64-linux-gnu, libc6-dev-amd64-cross",
            Arch::Aarch64 => "gcc-aarch64-linux-gnu, libc6-dev-arm64-cross",
            Arch::Alpha => "gcc-alpha-linux-gnu, libc6.1-dev-alpha-cross",
        };
        for tool in [self.tool("gcc"), format!("qemu-{}", self.0)] {
            ensure!(
                which::which(&tool).is_ok(),
                "{tool} is missing: on Debian, install {packages}, qemu-user"
            );
        }
        Ok(self)
    }

    /// A compiler driver (`gcc` or `g++`), set to link programs that qemu can run.
    pub fn linker(self, driver: &str) -> Command {
        let mut command = Command::new(self.tool(driver));
        command.arg("-static");
        // With relaxation, even a static hello world crashes under qemu-alpha 7.2.
        command.args((self.0 == Arch::Alpha).then_some("-Wl,--no-relax"));
        command
    }

    /// The command that runs `program`.
    pub fn emulator(self, program: &Path) -> Command {
        let mut command = Command::new(format!("qemu-{}", self.0));
        command.args(["-cpu", if self.0 == Arch::Alpha { "ev67" } else { "max" }]).arg(program);
        command
    }
}

/// A program that is linked with the harness, in a folder of its own.
pub(super) struct Linked {
    toolchain: Toolchain,
    folder: TempDir,
}

impl Linked {
    pub fn new(
        program: &Program,
        settings: &Settings,
        target: &Target,
        policy: &Policy,
    ) -> Result<(Self, Report)> {
        ensure!(
            target.triple.operating_system == OperatingSystem::Linux,
            "qemu-user runs only Linux programs, not {}",
            target.triple
        );
        let toolchain = Toolchain(target.arch).require()?;
        let compiled = compile_program(program, settings, target, policy, Detail::Sizes)?;
        let folder = TempDir::new()?;
        fs::write(folder.path().join("program.o"), compiled.file)?;
        fs::write(folder.path().join("harness.c"), include_str!("harness.c"))?;
        let mut linker = toolchain.linker("gcc");
        let linked = linker
            .current_dir(&folder)
            .args(["harness.c", "program.o", "-lm", "-o", "program"])
            .output()?;
        let errors = String::from_utf8_lossy(&linked.stderr);
        let cause = errors.lines().find(|line| !line.ends_with(':')).unwrap_or_default();
        ensure!(linked.status.success(), "{} failed: {cause}", toolchain.tool("gcc"));
        Ok((Self { toolchain, folder }, compiled.report))
    }
}

impl Machine for Linked {
    fn execute(&self, calls: &[Call], seconds: u32) -> Result<(Vec<u8>, ExitStatus)> {
        let [program, requests, results] =
            ["program", "calls", "results"].map(|name| self.folder.path().join(name));
        let encode = |call: &Call| {
            [
                call.function.to_le_bytes().into(),
                (call.slots.len() as u32).to_le_bytes().into(),
                call.bytes(),
            ]
            .concat()
        };
        fs::write(&requests, calls.iter().flat_map(encode).collect::<Vec<u8>>())?;
        let mut emulator = self.toolchain.emulator(&program);
        let status = emulator
            .args([&requests, &results])
            .arg(seconds.to_string())
            .stderr(Stdio::null())
            .status()?;
        Ok((
            fs::read(results)
                .with_context(|| format!("qemu did not start the program ({status})"))?,
            status,
        ))
    }
}
