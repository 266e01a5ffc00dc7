//! A text section whose gaps and order we choose ourselves. The wrapped module gets it only at
//! the end, since the first function must carry the alignment of the whole section.

use super::Definition;
use super::cranelift_codegen::entity::{EntitySet, SecondaryMap};
use super::cranelift_module::{FuncId, Module, ModuleError, ModuleReloc, ModuleResult};
use super::cranelift_object::{ObjectModule, ObjectProduct};
use codealign_core::Fill;
use std::ops::Range;

#[derive(Default)]
pub(super) struct PackedText {
    /// The functions that may run, and those that a profile says never did, which go after them.
    parts: [Part; 2],
    defined: EntitySet<FuncId>,
}

#[derive(Default)]
struct Part {
    bytes: Vec<u8>,
    alignment: u64,
    functions: Vec<Function>,
}

struct Function {
    id: FuncId,
    /// Its bytes in its part.
    range: Range<usize>,
    relocs: Vec<ModuleReloc>,
}

/// The size of each function that was packed, without the gap after it.
pub(super) struct Sizes(SecondaryMap<FuncId, u64>);

impl PackedText {
    /// The first free offset in each part.
    pub fn ends(&self) -> [u64; 2] {
        self.parts.each_ref().map(|part| part.bytes.len() as u64)
    }

    /// Returns the function's offset in its part.
    pub fn add(&mut self, module: &ObjectModule, definition: Definition) -> ModuleResult<u64> {
        let Definition { id, gap, alignment, bytes, relocs, is_cold } = definition;
        let declaration = module.declarations().get_function_decl(id);
        if !declaration.linkage.is_definable() {
            return Err(ModuleError::InvalidImportDefinition(
                declaration.linkage_name(id).into_owned(),
            ));
        } else if !self.defined.insert(id) {
            return Err(ModuleError::DuplicateDefinition(
                declaration.linkage_name(id).into_owned(),
            ));
        }
        let part = &mut self.parts[usize::from(is_cold)];
        part.bytes.extend_from_slice(gap);
        let start = part.bytes.len();
        part.bytes.extend_from_slice(bytes);
        part.functions.push(Function {
            id,
            range: start..part.bytes.len(),
            relocs: relocs.to_vec(),
        });
        part.alignment = part.alignment.max(alignment);
        Ok(start as u64)
    }

    /// Hands every function to `module`.
    pub fn define(self, module: &mut ObjectModule, fill: Fill) -> Sizes {
        let [mut text, cold] = self.parts;
        let end = text.bytes.len();
        let arch = crate::arch_of(module.isa().triple()).expect("the policy was resolved for it");
        let base = end.next_multiple_of(cold.alignment.max(1) as usize);
        arch.write_fill(&mut text.bytes, fill, end as u32, (base - end) as u32);
        text.bytes.extend(cold.bytes);
        text.functions.extend(
            cold.functions
                .into_iter()
                .map(|it| Function { range: base + it.range.start..base + it.range.end, ..it }),
        );
        let mut sizes = SecondaryMap::new();
        for (index, Function { id, range, relocs }) in text.functions.iter().enumerate() {
            // Each function carries the gap after it, so that its symbol is already right.
            let end = text.functions.get(index + 1).map_or(range.end, |next| next.range.start);
            let alignment = if index == 0 { text.alignment.max(cold.alignment) } else { 1 };
            let defined =
                module.define_function_bytes(*id, alignment, &text.bytes[range.start..end], relocs);
            defined.expect("the definition was checked when it was made");
            sizes[*id] = range.len() as u64;
        }
        Sizes(sizes)
    }
}

impl Sizes {
    pub fn apply(&self, product: &mut ObjectProduct) {
        for (id, &size) in self.0.iter().filter(|&(_, &size)| size > 0) {
            let symbol = product.function_symbol(id);
            product.object.symbol_mut(symbol).size = size;
        }
    }
}
