//! CLIF files: their functions, symbols, settings and `; run:` lines.

mod header;
mod symbols;

use crate::Target;
use anyhow::{Context as _, Result, anyhow, ensure};
use codealign::{AlignedModule, Backend};
use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::CallConv;
use cranelift_codegen::{CodegenError, Context};
use cranelift_module::{FuncId, Module, ModuleError};
use cranelift_reader::{ParseOptions, RunCommand, parse_run_command, parse_test};
pub use header::{Linking, Settings};
use std::collections::HashMap;
pub use symbols::Symbols;

/// A parsed CLIF file.
#[derive(Clone)]
pub struct Program {
    /// Its functions. Function `i` is function symbol `i`.
    pub functions: Vec<Function>,
    /// The names that its functions define and use.
    pub symbols: Symbols,
    /// One entry for each `target` line that matches, or one for the file if none does.
    pub settings: Vec<Settings>,
    /// Its `; run:` and `; print:` lines.
    pub runs: Vec<std::sync::Arc<Run>>,
    pub(crate) c_convention: CallConv,
}

/// A `; run:` or `; print:` line.
pub struct Run {
    /// The index of the function to call.
    pub function: usize,
    /// The arguments, and what to expect.
    pub command: RunCommand,
}

impl Program {
    /// Parses `text` for `target`.
    pub fn parse(text: &str, target: &Target) -> Result<Self> {
        let (settings, body) = header::split(text, target)?;
        let c_convention = CallConv::triple_default(&target.triple);
        let options =
            ParseOptions { default_calling_convention: c_convention, ..ParseOptions::default() };
        let file = parse_test(&body, options)
            .map_err(|error| anyhow!("line {}: {}", error.location.line_number, error.message))?;
        ensure!(!file.functions.is_empty(), "has no functions");

        let (mut functions, details): (Vec<_>, Vec<_>) = file.functions.into_iter().unzip();
        let symbols = Symbols::link(&mut functions)?;
        let mut program = Self { functions, symbols, settings, runs: Vec::new(), c_convention };
        let by_name: HashMap<_, _> = program
            .symbols
            .functions
            .iter()
            .take(details.len())
            .enumerate()
            .map(|(index, (name, _))| (name.as_str(), index))
            .collect();
        let mut runs = Vec::new();
        for (index, details) in details.iter().enumerate() {
            let preamble = if index == 0 { &file.preamble_comments[..] } else { &[] };
            for comment in preamble.iter().chain(&details.comments) {
                let named = comment.text.split_once('%').and_then(|(_, call)| call.split_once('('));
                let named =
                    named.and_then(|(name, _)| by_name.get(name.trim()).copied()).unwrap_or(index);
                // Cranelift's own runner calls the function above a line, whatever the line names,
                // and its tests have come to rely on that.
                let [first, second] =
                    if file.commands.is_empty() { [named, index] } else { [index, named] };
                let run = program
                    .parse_run(comment.text, first)
                    .or_else(|error| program.parse_run(comment.text, second).map_err(|_| error))?;
                runs.extend(run.map(Into::into));
            }
        }
        program.runs = runs;
        Ok(program)
    }

    /// Reads a call such as `%f(1, 2)`, which may go on to expect a result: `== 3`.
    pub fn parse_call(&self, call: &str) -> Result<Run> {
        let call = call.trim().trim_start_matches('%');
        let (name, rest) = call.split_once('(').unwrap_or((call, ")"));
        let function = (0..self.functions.len()).find(|&index| self.name(index) == name.trim());
        let function = function.with_context(|| format!("has no function %{name}"))?;
        let verb = if rest.contains('=') { "run" } else { "print" };
        let run = self.parse_run(&format!("; {verb}: %{name}({rest}"), function)?;
        Ok(run.expect("the line starts with a verb"))
    }

    /// Reads `comment` as a run of `function`, if it is a `; run:` or `; print:` line.
    fn parse_run(&self, comment: &str, function: usize) -> Result<Option<Run>> {
        let command = parse_run_command(comment, &self.functions[function].signature);
        let command = command.map_err(|error| anyhow!("`{comment}`: {}", error.message))?;
        Ok(command.map(|command| Run { function, command }))
    }

    /// The name of function `index`.
    pub fn name(&self, index: usize) -> &str {
        &self.symbols.functions[index].0
    }

    /// Runs `work`, and puts the name of function `index` before any error or panic.
    pub(crate) fn in_function<T>(
        &self,
        index: usize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        crate::without_panics(work).with_context(|| format!("function {}", self.name(index)))
    }

    /// Declares every symbol in `module`, and defines the functions.
    pub fn define<M: Backend>(&self, module: &mut AlignedModule<M>) -> Result<()> {
        self.symbols.declare(module, self.functions.len())?;
        if self.symbols.private_below > 0 {
            module.leave_unprofiled(FuncId::from_u32(self.symbols.private_below as u32));
        }
        let mut context = Context::new();
        for index in 0..self.functions.len() {
            context.clear();
            context.func.clone_from(&self.functions[index]);
            let id = FuncId::from_u32(index as u32);
            self.in_function(index, || match module.define_function(id, &mut context) {
                Err(ModuleError::Compilation(error)) => Err(explain(error)),
                other => Ok(other),
            })?
            .map_err(|error| match error {
                // The pass's own errors name the function.
                ModuleError::Backend(error) => error,
                other => other.into(),
            })?;
        }
        Ok(module.report().judge(module.rules())?)
    }
}

/// Cranelift's error in one line. Its own text for a verifier error says only that.
pub(crate) fn explain(error: CodegenError) -> anyhow::Error {
    match error {
        CodegenError::Verifier(errors) => {
            anyhow!("{}", errors.0.first().map(ToString::to_string).unwrap_or_default())
        }
        other => anyhow!("{other}"),
    }
}
