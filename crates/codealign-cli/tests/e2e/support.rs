//! What the tests share.

use codealign::Arch;
use codealign_driver::run::Toolchain;
use libtest_mimic::{Arguments, Trial};
use object::{Object, ObjectSection};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};

/// Policies that between them use every kind of pad. The last three choose an order, which Alpha cannot.
pub const POLICIES: [&str; 10] = [
    "",
    "--preset=gcc-2.95 -malign-loops=6",
    "-align-all-blocks=5 --fill=trap",
    "--preset=size -prefalign=5 -align-all-nofallthru-blocks=7",
    "-mshort-branches -falign-labels=32:9:8 -falign-functions=64:40 -flimit-function-alignment",
    "--preset=fit --fill=trap",
    "-ffit-loops=32 -mshort-branches -mbranches-within-32B-boundaries -falign-jumps=16:9",
    "-fshuffle-blocks=1 -mshort-branches -malign-jumps=3 --fill=trap",
    "-freorder-blocks --preset=gcc -malign-branch=fused+jcc+jmp+call+ret+indirect",
    "--preset=speed -freorder-blocks",
];

#[derive(Default)]
pub struct Suite(Vec<Trial>);

impl Suite {
    pub fn test(
        &mut self,
        name: impl Into<String>,
        tools: &[&str],
        body: impl FnOnce() + Send + 'static,
    ) {
        let is_there = |tool: &str| {
            which::which(tool).is_ok() || (tool.contains('/') && Path::new(tool).exists())
        };
        let missing: Vec<_> = tools.iter().copied().filter(|tool| !is_there(tool)).collect();
        let trial = Trial::test(name, || {
            body();
            Ok(())
        });
        let ignores = !missing.is_empty() && std::env::var_os("CODEALIGN_REQUIRE_TOOLS").is_none();
        self.0.push(if ignores {
            trial.with_kind(format!("needs {}", missing.join(", "))).with_ignored_flag(true)
        } else {
            trial
        });
    }

    /// One test for each of `arches`. It needs qemu and the cross `tools` unless that is the host.
    pub fn on(&mut self, arches: &[Arch], name: &str, tools: &[&str], body: fn(Arch)) {
        for &arch in arches {
            let mut needed: Vec<_> = tools.iter().map(|name| tool(arch, name)).collect();
            needed.extend(
                (!is_host(arch))
                    .then(|| [tool(arch, "gcc"), format!("qemu-{arch}")])
                    .into_iter()
                    .flatten(),
            );
            self.test(
                format!("{name}::{arch}"),
                &needed.iter().map(String::as_str).collect::<Vec<_>>(),
                move || body(arch),
            );
        }
    }

    pub fn run(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.0).exit_code()
    }
}

/// Adds tests that are named after their functions, and need these tools.
#[macro_export]
macro_rules! tests {
    ($suite:expr, $tools:expr, $($test:ident),+ $(,)?) => {
        $($suite.test(concat!(module_path!(), "::", stringify!($test)).trim_start_matches("e2e::"), &$tools, $test);)+
    };
}

pub fn is_host(arch: Arch) -> bool {
    arch.to_string() == std::env::consts::ARCH
}

pub fn tool(arch: Arch, name: &str) -> String {
    if is_host(arch) { name.to_owned() } else { Toolchain(arch).tool(name) }
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn program(name: &str) -> String {
    std::fs::read_to_string(repository("tests/programs").join(name)).unwrap()
}

/// A scratch folder that commands run in. It starts with a copy of the test programs.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for entry in std::fs::read_dir(repository("tests/programs")).unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), folder.0.path().join(entry.file_name())).unwrap();
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn json(&self, name: &str) -> serde_json::Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    /// `line` as a shell would split it. `codealign` is the binary under test.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let program = if words[0] == "codealign" {
            OsStr::new(env!("CARGO_BIN_EXE_codealign"))
        } else {
            words[0].as_ref()
        };
        let mut command = Command::new(program);
        command.args(&words[1..]).current_dir(&self.0).env_remove("RUST_LOG");
        command
    }

    /// Runs a script for `sh`, in which `codealign` is the binary under test.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh -c");
        command.arg(format!("codealign() {{ \"$CODEALIGN\" \"$@\"; }}\n{script}"));
        command.env("CODEALIGN", env!("CARGO_BIN_EXE_codealign"));
        command
    }

    /// Runs `line`, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        succeed(&mut self.command(line))
    }

    /// Runs `line`, which must exit with `status`, and returns both of its streams.
    #[track_caller]
    pub fn fail(&self, line: &str, status: i32) -> String {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {}", both_streams(&output));
        both_streams(&output)
    }

    /// Links `inputs` with `driver` (`gcc` or `g++`), runs the program, and returns its output.
    #[track_caller]
    pub fn link_and_run(&self, arch: Arch, driver: &str, inputs: &str) -> String {
        let mut linker =
            if is_host(arch) { Command::new(driver) } else { Toolchain(arch).linker(driver) };
        succeed(
            linker
                .current_dir(&self.0)
                .args(inputs.split_whitespace())
                .args(["-O2", "-o", "linked"]),
        );
        let linked = self.path("linked");
        succeed(&mut if is_host(arch) {
            Command::new(linked)
        } else {
            Toolchain(arch).emulator(&linked)
        })
    }
}

fn both_streams(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}: {}", output.status, both_streams(&output));
    String::from_utf8(output.stdout).unwrap()
}

/// A JSON number. Comparing `Option`s instead would hold for a key that is missing.
#[track_caller]
pub fn number(value: &serde_json::Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// The text section of an object, executable or `.cwasm`.
pub fn text_of(file: &[u8]) -> Vec<u8> {
    object::File::parse(file).unwrap().section_by_name(".text").unwrap().data().unwrap().to_vec()
}
