//! [`AlignedModule`] over an `ObjectModule`.

mod eh_frame;

use crate::module::sealed::{Definition, Placing};
use crate::{AlignedModule, Backend, Error, Policy, Report};
use cranelift_codegen::CompiledCode;
use cranelift_codegen::entity::EntitySet;
use cranelift_codegen::isa::unwind::{UnwindInfo, systemv};
use cranelift_module::{FuncId, Module, ModuleError, ModuleReloc, ModuleResult};
use cranelift_object::{ObjectBuilder, ObjectModule, ObjectProduct};
pub use eh_frame::write_eh_frame;
use std::ops::Range;
use target_lexicon::BinaryFormat;

/// What the wrapper keeps until the object is finished.
#[doc(hidden)]
pub struct ObjectTables {
    keeps_unwind_info: bool,
    frames: Vec<(FuncId, systemv::UnwindInfo)>,
    /// The end of the text so far, if the wrapped module packs functions as it usually does.
    end: u64,
    packed: Option<PackedText>,
}

/// A text section whose gaps we write ourselves. The wrapped module gets it only at the end,
/// since the first function must carry the alignment of the whole section.
#[derive(Default)]
struct PackedText {
    bytes: Vec<u8>,
    alignment: u64,
    functions: Vec<(FuncId, Range<usize>, Vec<ModuleReloc>)>,
    defined: EntitySet<FuncId>,
}

impl Backend for ObjectModule {}

impl Placing for ObjectModule {
    type Tables = ObjectTables;
    const NAME: &str = "the object writer";

    fn tables(&self) -> ObjectTables {
        // The Mach-O form needs text relocations, which linkers refuse, so it is opt-in.
        let keeps_unwind_info = self.isa().triple().binary_format != BinaryFormat::Macho;
        ObjectTables { keeps_unwind_info, frames: Vec::new(), end: 0, packed: None }
    }

    fn next_offset(tables: &ObjectTables) -> Option<u64> {
        tables.packed.as_ref().map(|_| tables.end)
    }

    fn place(
        &mut self,
        tables: &mut ObjectTables,
        Definition { id, gap, alignment, bytes, relocs }: Definition,
    ) -> ModuleResult<(u64, u32)> {
        let start = if let Some(text) = &mut tables.packed {
            let declaration = self.declarations().get_function_decl(id);
            if !declaration.linkage.is_definable() {
                return Err(ModuleError::InvalidImportDefinition(
                    declaration.linkage_name(id).into_owned(),
                ));
            }
            if !text.defined.insert(id) {
                return Err(ModuleError::DuplicateDefinition(
                    declaration.linkage_name(id).into_owned(),
                ));
            }
            text.bytes.extend_from_slice(gap);
            let start = text.bytes.len();
            text.bytes.extend_from_slice(bytes);
            text.functions.push((id, start..text.bytes.len(), relocs.to_vec()));
            text.alignment = text.alignment.max(alignment);
            start as u64
        } else {
            self.define_function_bytes(id, alignment, bytes, relocs)?;
            tables.end.next_multiple_of(alignment.max(1))
        };
        let gap = start - std::mem::replace(&mut tables.end, start + bytes.len() as u64);
        Ok((start, gap as u32))
    }

    fn keep(
        &self,
        tables: &mut ObjectTables,
        id: FuncId,
        _: u64,
        code: &CompiledCode,
    ) -> ModuleResult<()> {
        if tables.keeps_unwind_info
            && self.isa().flags().unwind_info()
            && let Some(UnwindInfo::SystemV(info)) = code.create_unwind_info(self.isa())?
        {
            tables.frames.push((id, info));
        }
        Ok(())
    }
}

impl AlignedModule<ObjectModule> {
    /// Builds the module with all functions in one text section, and lays that section out.
    ///
    /// Knowing each function's offset, the pass honours max skips on functions, fills the
    /// gaps between them, and raises only the section's alignment for a block's sake.
    /// [`new`](Self::new) cannot do so, as it cannot tell whether `per_function_section` is
    /// set. On Mach-O, where the linker moves functions one by one, the two are the same.
    pub fn packed(mut builder: ObjectBuilder, policy: Policy) -> Result<Self, Error> {
        builder.per_function_section(false);
        let module = ObjectModule::new(builder);
        let mut tables = module.tables();
        tables.packed =
            (module.isa().triple().binary_format != BinaryFormat::Macho).then(PackedText::default);
        Self::with_tables(module, tables, &policy)
    }

    /// Whether to write `.eh_frame`, in place of `ObjectBuilder::unwind_info`. It is on
    /// unless the ISA's `unwind_info` is off or the format is Mach-O.
    pub fn unwind_info(mut self, keep: bool) -> Self {
        self.tables.keeps_unwind_info = keep;
        self
    }

    /// As `ObjectModule::finish`.
    pub fn finish(self) -> ObjectProduct {
        self.finish_with_report().0
    }

    /// As [`finish`](Self::finish), with the report.
    pub fn finish_with_report(self) -> (ObjectProduct, Report) {
        let Self { mut inner, tables, report, .. } = self;
        let cie = inner.isa().create_systemv_cie();
        let text = tables.packed.unwrap_or_default();
        for (index, (id, range, relocs)) in text.functions.iter().enumerate() {
            // Each function carries the gap after it, so that its symbol is already right.
            let end = text.functions.get(index + 1).map_or(range.end, |(_, next, _)| next.start);
            let alignment = if index == 0 { text.alignment } else { 1 };
            let defined =
                inner.define_function_bytes(*id, alignment, &text.bytes[range.start..end], relocs);
            defined.expect("the definition was checked when it was made");
        }
        let mut product = inner.finish();
        for (id, range, _) in &text.functions {
            let symbol = product.function_symbol(*id);
            product.object.symbol_mut(symbol).size = range.len() as u64;
        }
        if let Some(cie) = cie {
            let frames = tables
                .frames
                .iter()
                .map(|(id, info)| (product.function_symbol(*id), |address| info.to_fde(address)));
            let frames: Vec<_> = frames.collect();
            write_eh_frame(&mut product.object, cie, frames);
        }
        (product, report)
    }
}
