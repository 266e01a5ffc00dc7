//! The programs that are timed.

use crate::process::CWASM;
use crate::{Protocol, RunCommand};
use anyhow::{Result, bail, ensure};
use codealign_driver::wasm::Sandbox;
use codealign_driver::{Input, Source, Target};
use std::path::{Path, PathBuf};

macro_rules! suite {
    ($($file:literal),+ $(,)?) => { &[$(($file, include_str!(concat!("../kernels/", $file)))),+] };
}

const SUITE: &[(&str, &str)] = suite![
    "store-loop.clif",
    "add-one.clif",
    "interpreter.clif",
    "tiny-calls.clif",
    "recursion.clif",
    "short-inner.clif",
    "parse.clif",
    "sort.clif",
    "hash.clif",
    "matrix.clif",
    "big-code.clif",
    "gcd.clif",
    "sieve.wat",
    "search.wat",
];

/// Where a kernel's code comes from. It has one *side*, or in a comparison one for each policy.
#[derive(Clone, Debug)]
pub enum Code {
    /// CLIF, Wasm or a `.cwasm` for each side.
    Compiled(Vec<Input>),
    /// A build system.
    Native(crate::Project),
}

/// A program, with what it needs in order to run.
#[derive(Clone, Debug)]
pub struct Kernel {
    /// Its name in reports.
    pub name: String,
    /// Its code.
    pub code: Code,
    /// The command that runs it. A native program has one, and a Wasm program may.
    pub run: Option<RunCommand>,
    /// How each run is made and read.
    pub protocol: Protocol,
    /// CLIF: a call to make in place of its `; run:` lines, such as `%f(1, 2) == 3`.
    pub entry: Option<String>,
    /// Wasm or native: what it is given, and what is called.
    pub sandbox: Sandbox,
}

impl Kernel {
    /// The built-in kernels that are named, or with no names all of them.
    pub fn suite(names: &[String]) -> Result<Vec<Self>> {
        let load = |&(file, text): &(&str, &str)| {
            Ok(Self::new(Input::from_bytes(file.as_ref(), text.into())?))
        };
        let mut suite = SUITE.iter().map(load).collect::<Result<Vec<_>>>()?;
        let known: Vec<_> = suite.iter().map(|kernel| kernel.name.clone()).collect();
        for name in names {
            ensure!(
                known.contains(name),
                "{name} is not a built-in kernel: they are {}",
                known.join(", ")
            );
        }
        suite.retain(|kernel| names.is_empty() || names.contains(&kernel.name));
        Ok(suite)
    }

    /// The user's own programs. Each can read its own folder, and is named by its file, or where
    /// that would not tell it from another, by its path.
    pub fn load(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let load = |path: &PathBuf| {
            let mut kernel = Self::new(Input::load(path)?);
            let parent = if path == "-" { None } else { path.parent() };
            kernel.sandbox.folder = parent.map(|parent| Path::new(".").join(parent).into());
            if paths.iter().filter(|other| other.file_stem() == path.file_stem()).count() > 1 {
                kernel.name = path.display().to_string();
            }
            ensure!(
                paths.iter().filter(|&other| other == path).count() == 1,
                "{} is given twice",
                path.display()
            );
            Ok(kernel)
        };
        paths.iter().map(load).collect()
    }

    fn new(input: Input) -> Self {
        let name = input.path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Self::of(name, Code::Compiled(vec![input]))
    }

    /// A kernel that is given nothing.
    pub fn of(name: String, code: Code) -> Self {
        let sandbox = Sandbox { name: name.clone(), ..Sandbox::default() };
        Self { name, code, run: None, protocol: Protocol::default(), entry: None, sandbox }
    }

    /// The CLIF or Wasm of each side. A native program has none.
    pub fn inputs(&self) -> &[Input] {
        match &self.code {
            Code::Compiled(inputs) => inputs,
            Code::Native(_) => &[],
        }
    }

    /// Whether it is CLIF.
    pub fn is_clif(&self) -> bool {
        self.inputs().iter().any(|input| matches!(input.source, Source::Clif(_)))
    }

    /// Fails unless it can be run as it is set up.
    pub fn ensure_can_run(&self) -> Result<()> {
        let Code::Compiled(inputs) = &self.code else { return Ok(()) };
        if let Some(run) = &self.run {
            ensure!(
                !self.is_clif(),
                "--run is for Wasm, a .cwasm or a native build: CLIF takes --entry"
            );
            ensure!(
                run.mentions(&self.sandbox, CWASM),
                "--run needs {CWASM} in it, or in --env, to say where the placed module goes"
            );
        } else if let Some(input) = inputs.iter().find(|it| matches!(it.source, Source::Cwasm(_))) {
            bail!(
                "{}: a .cwasm runs only in its own host: give the Wasm, or the host as --run 'HOST {CWASM}'",
                input.path.display()
            );
        }
        Ok(())
    }

    fn sides(&self) -> Vec<&Path> {
        match &self.code {
            Code::Compiled(inputs) => inputs.iter().map(|input| &*input.path).collect(),
            Code::Native(project) => project.sides.iter().map(|side| &*side.name).collect(),
        }
    }

    pub(crate) fn side_of(&self, policy: usize) -> usize {
        policy % self.sides().len()
    }

    /// What an error calls it.
    pub(crate) fn title(&self) -> String {
        if let [only] = self.inputs() { only.path.display().to_string() } else { self.name.clone() }
    }

    /// What an error calls one of its arms.
    pub(crate) fn arm_name(&self, policy: usize, policies: &[String]) -> String {
        match &self.sides()[..] {
            [_] => format!("under '{}'", policies[policy]),
            sides => sides[self.side_of(policy)].display().to_string(),
        }
    }

    /// A checksum of the code, its input and its settings, to tell whether two runs timed the same.
    pub(crate) fn checksum(&self, target: &Target) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        for input in self.inputs() {
            sum.update(match &input.source {
                Source::Clif(text) => text.as_bytes(),
                Source::Wasm(module) | Source::Cwasm(module) => module,
            });
        }
        if let Code::Native(project) = &self.code {
            sum.update(project.build.as_bytes());
        }
        let Sandbox { args, env, stdin, invoke, .. } = &self.sandbox;
        let settings =
            target.cpu.iter().chain(Some(&target.wasmtime_flags).filter(|flags| !flags.is_empty()));
        let variables = env.iter().flat_map(|(name, value)| [name, value]);
        let command = self.run.iter().flat_map(RunCommand::words).chain(&self.protocol.prepare);
        for word in self
            .entry
            .iter()
            .chain(command)
            .chain(args)
            .chain(invoke)
            .chain(variables)
            .chain(settings)
        {
            sum.update(word.as_bytes());
            sum.update(&[0]);
        }
        sum.update(stdin.as_deref().unwrap_or_default());
        sum.finalize()
    }

    /// What a Wasm program must print, if a file beside it says so as Sightglass's do.
    pub(crate) fn expected_output(&self) -> Result<Option<Vec<u8>>> {
        let [input] = self.inputs() else { return Ok(None) };
        let path = Self::expected_output_of(&input.path);
        let applies = self.sandbox.folder.is_some()
            && self.sandbox.invoke.is_none()
            && self.run.is_none()
            && path.exists();
        applies.then(|| Input::read(&path)).transpose()
    }

    /// The file that may hold what the program at `path` must print.
    pub fn expected_output_of(path: &Path) -> PathBuf {
        path.with_extension("stdout.expected")
    }
}
