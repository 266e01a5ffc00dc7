//! Links a program with a cross compiler and runs it under qemu-user.

use super::{Call, Machine, tied_to_parent};
use crate::Target;
use crate::clif::{Program, Settings};
use crate::compile::compile_program;
use anyhow::{Result, ensure};
use codealign::{Arch, Detail, Policy, Report};
use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use target_lexicon::OperatingSystem;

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

/// A file with no name in any folder, so that a signal leaves nothing behind. Other processes
/// reach it through this one's descriptor.
struct Scratch(fs::File);

impl Scratch {
    fn new(contents: &[u8]) -> Result<Self> {
        let file = Self(crate::temporary_file()?);
        fs::write(file.path(), contents)?;
        Ok(file)
    }

    fn path(&self) -> PathBuf {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()).into()
    }
}

/// A program that is linked with the harness.
pub(super) struct Linked {
    toolchain: Toolchain,
    program: Scratch,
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
        let object = Scratch::new(&compiled.file)?;
        let program = Scratch::new(&[])?;
        let harness = Scratch::new(include_bytes!("harness.c"))?;
        let mut linker = toolchain.linker("gcc");
        linker
            .args(policy.profile_output().map(|_| "-DCOUNTS"))
            .args(["-pipe", "-x", "c"])
            .arg(harness.path())
            .args(["-x", "none"])
            .arg(object.path());
        // Left to finish, the compiler driver removes its own temporary files.
        let linked = linker.args(["-lm", "-o"]).arg(program.path()).output()?;
        let errors = String::from_utf8_lossy(&linked.stderr);
        let cause = errors.lines().find(|line| !line.ends_with(':')).unwrap_or_default();
        ensure!(linked.status.success(), "{} failed: {cause}", toolchain.tool("gcc"));
        fs::set_permissions(program.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        Ok((Self { toolchain, program }, compiled.report))
    }
}

impl Machine for Linked {
    fn execute(&self, calls: &[Call], seconds: u32) -> Result<(Vec<u8>, ExitStatus)> {
        let encode = |call: &Call| {
            [
                call.function.to_le_bytes().into(),
                (call.slots.len() as u32).to_le_bytes().into(),
                call.bytes(),
            ]
            .concat()
        };
        let requests = Scratch::new(&calls.iter().flat_map(encode).collect::<Vec<u8>>())?;
        // The harness empties this as it starts.
        const NOT_STARTED: &[u8] = b"?";
        let results = Scratch::new(NOT_STARTED)?;
        let status = tied_to_parent(&mut self.toolchain.emulator(&self.program.path()))
            .args([requests.path(), results.path()])
            .arg(seconds.to_string())
            .stderr(Stdio::null())
            .status()?;
        let results = fs::read(results.path())?;
        ensure!(results != NOT_STARTED, "qemu did not start the program ({status})");
        Ok((results, status))
    }
}
