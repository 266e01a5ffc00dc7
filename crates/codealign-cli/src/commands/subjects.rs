//! Opens the files that are looked at: binaries as they are, and CLIF or Wasm compiled.

use crate::output;
use anyhow::{Result, ensure};
use codealign::{Detail, Policy};
use codealign_audit::{Subject, is_binary};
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

/// Opens `path`. If it is CLIF or Wasm, it is compiled for `target` under `policy`.
pub fn open(path: &Path, target: &Target, policy: &Policy, detail: Detail) -> Result<Subject> {
    let subject = open_binary(path)?;
    let bytes = subject.bytes();
    if is_binary(bytes) {
        return Ok(subject);
    }
    let is_text = !bytes.iter().take(4096).any(|&byte| byte == 0) || bytes.starts_with(b"\xff\xfe");
    ensure!(
        is_text || bytes.starts_with(b"\0asm"),
        "{}: not an object, archive, executable, Wasm or CLIF file",
        path.display()
    );
    let (input, target) = (Input::from_bytes(path, bytes.to_vec())?, target.clone());
    let compiler = move |policy: &Policy, detail| {
        let compiled = compile(&input, &target, policy, detail)?;
        compiled.report.warnings().for_each(output::warning);
        Ok((compiled.file, compiled.report))
    };
    Subject::compile(path, Arc::new(compiler), policy, detail)
}

/// Refuses settings for compiling where nothing was compiled.
pub fn ensure_target_is_used(subjects: &[Subject], target: &Target) -> Result<()> {
    let is_used = subjects.iter().any(|subject| subject.report().is_some());
    ensure!(
        is_used || (target.cpu.is_none() && target.wasmtime_flags.is_empty()),
        "-march and --wasmtime apply to CLIF and Wasm, not to a binary"
    );
    Ok(())
}
