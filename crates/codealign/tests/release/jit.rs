//! `AlignedModule` over a `JITModule`.

use crate::{isa_for, policy, programs};
use codealign::AlignedModule;
use codealign::crates::cranelift_jit::{ArenaMemoryProvider, JITBuilder, JITModule};
use codealign::crates::cranelift_module::{FuncId, ModuleError, default_libcall_names};
use target_lexicon::Triple;

pub const FUNCTIONS: u64 = 24;
pub const INPUTS: [i64; 3] = [1, -77, 0x1234_5678_9abc];

fn builder(settings: &[(&str, &str)]) -> JITBuilder {
    JITBuilder::with_isa(isa_for(Triple::host(), settings), default_libcall_names())
}

fn aligned(flags: &str) -> AlignedModule<JITModule> {
    AlignedModule::new(JITModule::new(builder(&[])), policy(flags)).unwrap()
}

fn results(ids: &[FuncId], module: &JITModule) -> Vec<i64> {
    let call = |&id: &FuncId| {
        // SAFETY: each function takes one number and returns one, by the host's convention.
        let function: extern "C" fn(i64) -> i64 =
            unsafe { std::mem::transmute(module.get_finalized_function(id)) };
        INPUTS.map(|input| function(input))
    };
    ids.iter().flat_map(call).collect()
}

pub fn stock_results() -> Vec<i64> {
    let mut module = JITModule::new(builder(&[]));
    let ids = programs::define(&mut module, FUNCTIONS, |_| {});
    module.finalize_definitions().unwrap();
    results(&ids, &module)
}

fn run(module: &mut AlignedModule<JITModule>) -> Vec<i64> {
    let ids = programs::define(module, FUNCTIONS, |_| {});
    module.finalize_definitions().unwrap();
    results(&ids, module.inner())
}

#[test]
fn code_gives_stocks_results() {
    let expected = stock_results();
    for flags in [
        "--preset=speed --strict",
        "--preset=speed -fshuffle-blocks=1 --strict",
        "-fshuffle-blocks=2 -align-all-blocks=5 --fill=trap",
    ] {
        let modules = [aligned(flags), aligned(flags).without_compiled_code()];
        for module in modules {
            let mut module = module.with_detail(codealign::Detail::Pads);
            assert_eq!(run(&mut module), expected, "{flags}");
            let totals = module.report().totals();
            assert_eq!(totals.functions, FUNCTIONS);
            assert_eq!((totals.skipped_functions, totals.unelided_functions), (0, 0), "{flags}");
            let elides = cfg!(target_arch = "x86_64") && flags.contains("speed");
            assert_eq!(totals.elided_moves > 0, elides, "{flags}");
        }
    }
}

#[test]
fn the_context_and_the_report_have_what_runs() {
    let mut module = aligned("--preset=speed --strict").with_detail(codealign::Detail::Pads);
    let mut codes = Vec::new();
    let ids = programs::define(&mut module, 3, |context| {
        codes.push(context.compiled_code().unwrap().clone());
    });
    module.finalize_definitions().unwrap();
    for ((id, code), report) in ids.into_iter().zip(codes).zip(&module.report().functions) {
        let start = module.get_finalized_function(id);
        assert_eq!(report.address, start.addr() as u64);
        let mut bytes = code.code_buffer().to_vec();
        // SAFETY: the function is finalized, and the report gives its size.
        let placed = unsafe { std::slice::from_raw_parts(start, report.size as usize) };
        for reloc in code.buffer.relocs() {
            let field = reloc.offset as usize..reloc.offset as usize + 4;
            bytes[field.clone()].copy_from_slice(&placed[field]);
        }
        assert_eq!(bytes, placed);
    }
}

#[test]
fn a_batch_that_finds_no_memory_fails_to_finalize() {
    let mut builder = builder(&[]);
    builder.memory_provider(Box::new(ArenaMemoryProvider::new_with_size(4096).unwrap()));
    let module = AlignedModule::new(JITModule::new(builder), policy("--preset=fit")).unwrap();
    let mut module = module.without_compiled_code();
    programs::define(&mut module, FUNCTIONS, |_| {});
    let error = module.finalize_definitions().unwrap_err();
    assert!(matches!(error, ModuleError::Allocation { .. }), "{error}");
}

#[test]
fn the_report_says_what_no_optimisation_drops() {
    let module = JITModule::new(builder(&[("opt_level", "none")]));
    let report = AlignedModule::new(module, policy("--preset=fit")).unwrap().report().to_string();
    assert!(report.contains("-O0 drops the block order"), "{report}");
}

#[test]
#[cfg(feature = "counters")]
fn counts_guide_the_next_compilation() {
    let counting = codealign::Policy::default().counting();
    let mut counting = AlignedModule::new(JITModule::new(builder(&[])), counting).unwrap();
    assert_eq!(run(&mut counting), stock_results());
    let guiding = policy("--preset=speed --strict").with_profile(counting.counters().profile());
    let mut guided = AlignedModule::new(JITModule::new(builder(&[])), guiding).unwrap();
    assert_eq!(run(&mut guided), stock_results());
    let totals = guided.report().coverage.profile().unwrap();
    assert_eq!((totals.profiled_functions, totals.profile_coverage), (FUNCTIONS, 1.0));
}

#[test]
#[cfg(not(feature = "counters"))]
fn counting_names_its_feature() {
    let counting = codealign::Policy::default().counting();
    let error = AlignedModule::new(JITModule::new(builder(&[])), counting).err().unwrap();
    assert!(error.to_string().contains("`counters`"), "{error}");
}
