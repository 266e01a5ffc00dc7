//! Finds the functions whose counts miss the copies of them that Wasmtime has inlined.
//!
//! A profile that was counted without that inlining has a callee's branches in the callee's own record. The callee
//! still matches, but it is the copies that run. Those have no positions in the Wasm, so they are known by a call
//! in the Wasm that the machine code does not make.

use crate::Cwasm;
use crate::function::Output;
use crate::links::Target;
use codealign_core::names::WasmSymbol;
use std::collections::{HashMap, HashSet};

/// Notes them in their reports, and returns whether there are any.
pub(crate) fn note_unguided_copies(file: &Cwasm, outputs: &mut [Output]) -> bool {
    let callers: Vec<_> =
        (0..outputs.len()).filter(|&it| outputs[it].report.has_inexact_counts()).collect();
    let Some(bodies) = file.bodies.as_ref() else { return false };
    if callers.is_empty() {
        return false;
    }
    let body_of = |function: usize| bodies.of(file.functions()[function].definition?);
    let mut by_wasm_index = HashMap::new();
    for function in 0..outputs.len() {
        if let Some(WasmSymbol { module, function: index, .. }) =
            body_of(function).map(|body| body.symbol)
        {
            by_wasm_index.insert((module, index), function);
        }
    }
    let mut has_any = false;
    for caller in callers {
        let Some(body) = body_of(caller) else { continue };
        let called: HashSet<_> = outputs[caller].links.iter().map(|(_, it)| it.target).collect();
        for index in body.code.callees() {
            if let Some(&callee) = by_wasm_index.get(&(body.symbol.module, index))
                && callee != caller
                && !called.contains(&Target::Function(callee))
            {
                outputs[callee].report.note_unguided_copy();
                has_any = true;
            }
        }
    }
    has_any
}
