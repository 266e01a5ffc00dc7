//! [`AlignedModule`] over an `ObjectModule`.

mod counting;
pub(super) mod eh_frame;
mod packed;
mod runtime;

use super::cranelift::machine_code::MachineCode;
use super::cranelift::module::{AlignedModule, Backend, Definition, Placing};
use super::crates::{cranelift_codegen, cranelift_module, cranelift_object, parse_functions};
use super::object_release as release;
use crate::counting::Probes;
use crate::{Error, Note, Policy, Report};
use codealign_core::Fill;
use counting::Counting;
use cranelift_codegen::CompiledCode;
use cranelift_codegen::isa::TargetIsa;
use cranelift_codegen::isa::unwind::{UnwindInfo, systemv};
use cranelift_module::{FuncId, Module, ModuleReloc, ModuleResult};
use cranelift_object::{ObjectBuilder, ObjectModule, ObjectProduct};
use eh_frame::write_eh_frame;
use packed::PackedText;
use target_lexicon::BinaryFormat;

/// What the wrapper keeps until the object is finished.
#[derive(Default)]
pub struct ObjectTables {
    /// `None` until someone has decided.
    keeps_unwind_info: Option<bool>,
    frames: Vec<(FuncId, systemv::UnwindInfo)>,

    packed: Option<PackedText>,
    counting: Option<Counting>,
}

impl Backend for ObjectModule {}

impl Placing for ObjectModule {
    type Tables = ObjectTables;
    const NAME: &str = "the object writer";
    const RUNS_HERE: bool = false;

    fn tables(&self) -> ObjectTables {
        // The Mach-O form needs text relocations, which linkers refuse, so it is opt-in.
        let keeps_unwind_info =
            (self.isa().triple().binary_format == BinaryFormat::Macho).then_some(false);
        ObjectTables { keeps_unwind_info, ..ObjectTables::default() }
    }

    fn next_offsets(tables: &ObjectTables) -> Option<[u64; 2]> {
        tables.packed.as_ref().map(PackedText::ends)
    }

    fn prepare_to_count(&self, tables: &mut ObjectTables, policy: &Policy) -> Result<(), Error> {
        let counting = match &tables.counting {
            Some(counting) => counting,
            None => tables.counting.insert(Counting::new(self, policy.profile_output())?),
        };
        if !policy.profile_outputs().all(|file| counting.writes_to(file)) {
            return Err(Error::CannotCount("takes one file for all the functions of an object"));
        }
        Ok(())
    }

    fn relocate_probes(
        &mut self,
        tables: &mut ObjectTables,
        Probes { key, fields }: &Probes,
    ) -> ModuleResult<Vec<ModuleReloc>> {
        tables.counting.as_mut().expect("a counting policy was prepared for").add(self, key, fields)
    }

    fn place(
        &mut self,
        tables: &mut ObjectTables,
        definition: Definition,
    ) -> ModuleResult<(u64, u32)> {
        let Definition { id, gap, alignment, bytes, relocs, .. } = definition;
        if tables.counting.is_some() {
            Counting::ensure_free(&self.declarations().get_function_decl(id).linkage_name(id))?;
        }
        if let Some(text) = &mut tables.packed {
            return Ok((text.add(self, definition)?, gap.len() as u32));
        }
        // It may have a section of its own, so its offset is known only once all is finished.
        self.define_function_bytes(id, alignment, bytes, relocs).map(|()| (0, 0))
    }

    fn keeps_metadata(&self, tables: &ObjectTables, _: &MachineCode) -> bool {
        tables.keeps_unwind_info != Some(false) && self.isa().flags().unwind_info()
    }

    fn keep(&self, tables: &mut ObjectTables, id: FuncId, code: &CompiledCode) -> ModuleResult<()> {
        if let Some(UnwindInfo::SystemV(info)) = code.create_unwind_info(self.isa())? {
            tables.keeps_unwind_info.ok_or(Error::UnwindInfoUndecided)?;
            if signs_with_b_key(self.isa()) {
                return Err(Error::UnwindInfoImpossible(NO_B_KEY_FRAMES).into());
            }
            tables.frames.push((id, info));
        }
        Ok(())
    }
}

const NO_B_KEY_FRAMES: &str =
    "Cranelift cannot describe return signing with the B key, so there is no .eh_frame";

/// Whether Cranelift would panic when asked for this code's common unwind entry.
fn signs_with_b_key(isa: &dyn TargetIsa) -> bool {
    let is_on =
        |name| isa.isa_flags().iter().any(|it| it.name == name && it.as_bool() == Some(true));
    isa.name() == "aarch64"
        && !isa.triple().operating_system.is_like_darwin()
        && ["sign_return_address", "sign_return_address_with_bkey"].into_iter().all(is_on)
}

impl AlignedModule<ObjectModule> {
    /// Builds the module with all functions in one text section, and lays that section out.
    ///
    /// Knowing each function's offset, the pass honours max skips on functions, fills the
    /// gaps between them, and raises only the section's alignment for a block's sake. With a
    /// profile, the functions that never ran go last.
    /// [`new`](Self::new) cannot do so, as it cannot tell whether `per_function_section` is
    /// set. On Mach-O, where the linker moves functions one by one, the two are the same.
    pub fn packed(mut builder: ObjectBuilder, policy: Policy) -> Result<Self, Error> {
        builder.per_function_section(false);
        let module = ObjectModule::new(builder);
        let mut tables = module.tables();
        tables.packed =
            (module.isa().triple().binary_format != BinaryFormat::Macho).then(PackedText::default);
        let lacks_frames = module.isa().flags().unwind_info() && signs_with_b_key(module.isa());
        tables.keeps_unwind_info.get_or_insert(!lacks_frames);
        let mut wrapped = Self::with_tables(module, tables, &policy)?;
        let note = || Note { text: NO_B_KEY_FRAMES.into(), is_unmet_request: true };
        wrapped.report.notes.extend(lacks_frames.then(note));
        Ok(wrapped)
    }

    /// Whether to write `.eh_frame`, in place of `ObjectBuilder::unwind_info`. A host of
    /// [`new`](Self::new) must say, since one that writes its own would get two entries for each
    /// function. Under [`packed`](Self::packed) it is on, and for Mach-O it is off.
    pub fn unwind_info(mut self, keep: bool) -> Self {
        self.tables.keeps_unwind_info = Some(keep);
        self
    }

    /// As `ObjectModule::finish`.
    pub fn finish(self) -> ObjectProduct {
        self.finish_with_report().0
    }

    /// As [`finish`](Self::finish), with the report. Each function's address in it is the offset
    /// in its section.
    pub fn finish_with_report(self) -> (ObjectProduct, Report) {
        let fill = self.rules().fill().unwrap_or(Fill::Nop);
        let Self { mut inner, tables, mut report, reported, .. } = self;
        report.coverage.warnings().for_each(|warning| tracing::warn!("{warning}"));
        let cie = (!tables.frames.is_empty()).then(|| inner.isa().create_systemv_cie()).flatten();
        let sizes = tables.packed.map(|text| text.define(&mut inner, fill));
        let runtime = tables.counting.and_then(|counting| {
            counting.define(&mut inner).expect("the runtime compiles for every target")
        });
        let mut product = inner.finish();
        sizes.iter().for_each(|sizes| sizes.apply(&mut product));
        runtime.into_iter().for_each(|runtime| runtime.link(&mut product));
        locate(&product, &reported, &mut report);
        if sizes.is_some() {
            report.functions.sort_by_key(|function| function.address);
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

/// Gives each function of `report`, whose ids are `reported`, its place in the finished object.
fn locate(product: &ObjectProduct, reported: &[FuncId], report: &mut Report) {
    if reported.is_empty() {
        return;
    }
    let defined =
        product.functions.values().flatten().map(|&(symbol, _)| product.object.symbol(symbol));
    let mut ends: Vec<_> =
        defined.map(|symbol| (symbol.section.id(), symbol.value + symbol.size)).collect();
    ends.sort_unstable();
    for (function, &id) in report.functions.iter_mut().zip(reported) {
        let symbol = product.object.symbol(product.function_symbol(id));
        let place = (symbol.section.id(), symbol.value);
        let previous = ends[..ends.partition_point(|&end| end <= place)].last();
        let free = previous.filter(|(section, _)| *section == place.0).map_or(0, |&(_, end)| end);
        function.address = symbol.value;
        function.gap = (symbol.value - free) as u32;
    }
}
