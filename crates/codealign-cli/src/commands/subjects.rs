//! Opens the files that are looked at: binaries as they are, and CLIF or Wasm compiled.

use crate::output;
use anyhow::{Context, Result, ensure};
use codealign::{Detail, Policy};
use codealign_audit::{Compiler, Subject, is_binary};
use codealign_cwasm::is_cwasm;
use codealign_driver::{Input, Target, compile};
use std::path::Path;
use std::sync::Arc;

/// Opens `path` without compiling it.
pub fn open_binary(path: &Path) -> Result<Subject> {
    if path.is_file() && path != "-" {
        Subject::map(path)
    } else {
        Ok(Subject::from_bytes(path, Input::read(path)?))
    }
}

/// Opens `path`. CLIF and Wasm are compiled for `target` under `policy`, and so is a `.cwasm` if there are flags.
pub fn open(path: &Path, target: &Target, policy: &Policy, detail: Detail) -> Result<Subject> {
    let subject = open_binary(path)?;
    let bytes = subject.bytes();
    if is_cwasm(bytes) {
        let compiler = compiler(Input::from_bytes(path, bytes.to_vec())?, target);
        if *policy != Policy::default() {
            return Subject::compile(path, compiler, policy, detail);
        }
        if target.cwasm.wasm.is_some() {
            target.cwasm.read(bytes).with_context(|| path.display().to_string())?;
        }
        return Ok(subject.into_cwasm(target.cwasm.release, compiler));
    }
    if is_binary(bytes) {
        return Ok(subject);
    }
    let is_text = !bytes.iter().take(4096).any(|&byte| byte == 0) || bytes.starts_with(b"\xff\xfe");
    ensure!(
        is_text || bytes.starts_with(b"\0asm"),
        "{}: not an object, archive, executable, Wasm or CLIF file",
        path.display()
    );
    // In a list of files, the settings for a `.cwasm` may be meant for another.
    let target = Target { cwasm: Default::default(), ..target.clone() };
    Subject::compile(
        path,
        compiler(Input::from_bytes(path, bytes.to_vec())?, &target),
        policy,
        detail,
    )
}

fn compiler(input: Input, target: &Target) -> Compiler {
    let target = target.clone();
    Arc::new(move |policy: &Policy, detail| {
        let compiled = compile(&input, &target, policy, detail)?;
        compiled.report.warnings().for_each(output::warning);
        Ok((compiled.file, compiled.report))
    })
}

/// Refuses settings for compiling where nothing was compiled.
pub fn ensure_target_is_used(subjects: &[Subject], target: &Target) -> Result<()> {
    let is_used = subjects.iter().any(|subject| subject.report().is_some());
    ensure!(
        is_used || (target.cpu.is_none() && target.wasmtime_flags.is_empty()),
        "-march and --wasmtime apply to CLIF and Wasm, not to a binary"
    );
    if !subjects.iter().any(|subject| is_cwasm(subject.bytes())) {
        target.ensure_has_no_cwasm_settings()?;
    }
    Ok(())
}
