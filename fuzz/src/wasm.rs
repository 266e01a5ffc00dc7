//! Random modules from wasm-smith, run as Wasmtime compiled them and as we rewrote them.

use crate::policy;
use arbitrary::{Result, Unstructured};
use codealign_core::{Arch, Detail, Totals};
use codealign_cwasm::{Cwasm, Options, ReleaseOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use wasmtime::{
    Collector, Config, Engine, Extern, Instance, Module, OptLevel, Store, StoreLimits,
    StoreLimitsBuilder, Trap, Val, ValType, WasmBacktrace,
};

/// What a module did, and how much of it the policy changed.
#[derive(Debug)]
pub struct Trial {
    /// The calls that returned.
    pub returns: usize,
    /// Of the rewritten code.
    pub totals: Totals,
}

/// The rewritten module gives stock's results, traps, backtraces, globals and memory, and no function is skipped.
/// Returns `None` if the bytes make no module that Wasmtime compiles.
pub fn wasm(data: &[u8]) -> Option<Trial> {
    let mut data = Unstructured::new(data);
    let arch = if cfg!(target_arch = "aarch64") { Arch::Aarch64 } else { Arch::X86_64 };
    let flags = choose_flags(&mut data, arch).ok()?;
    let engine = Engine::new(&choose_config(&mut data).ok()?).expect("the settings agree");
    let arguments: [i64; 8] = data.arbitrary().ok()?;
    let wasm = choose_module(&mut data).ok()?;

    let stock = engine.precompile_module(&wasm).ok()?;
    let policy = flags.parse().expect("the flags are valid");
    let mut options = Options::default();
    options.detail = Detail::Pads;
    let rewritten = Cwasm::read(&stock, ReleaseOptions::default())
        .and_then(|file| file.rewrite(&policy, &options))
        .unwrap_or_else(|error| panic!("{flags}: {error}"));
    let totals = rewritten.report.totals();
    assert_eq!(totals.skipped_functions, 0, "{flags}: {:?}", rewritten.report.functions);

    let expected = observe(&engine, &stock, arguments);
    assert_eq!(observe(&engine, &rewritten.bytes, arguments), expected, "{flags}");
    let returns = expected.iter().filter(|it| matches!(it, Observation::Results(_))).count();
    Some(Trial { returns, totals })
}

fn choose_flags(data: &mut Unstructured, arch: Arch) -> Result<String> {
    if data.ratio(1, 2)? {
        return Ok("--preset=speed".into());
    }
    Ok(format!("{} -felide-moves", policy::valid(data, arch)?))
}

fn choose_config(data: &mut Unstructured) -> Result<Config> {
    let mut config = Config::new();
    config.parallel_compilation(false);
    config.wasm_gc(true).wasm_function_references(true).wasm_exceptions(true);
    config.wasm_wide_arithmetic(true).wasm_threads(false);
    // The bits of a NaN may not depend on the policy, so they are left as they come.
    config.collector(*data.choose(&[Collector::Copying, Collector::DeferredReferenceCounting])?);
    config.cranelift_opt_level(*data.choose(&[
        OptLevel::Speed,
        OptLevel::Speed,
        OptLevel::None,
    ])?);
    config.consume_fuel(data.ratio(1, 4)?);
    config.epoch_interruption(data.ratio(1, 4)?);
    if data.ratio(1, 3)? {
        config.memory_reservation(0).memory_guard_size(0).signals_based_traps(data.arbitrary()?);
    }
    Ok(config)
}

fn choose_module(data: &mut Unstructured) -> Result<Vec<u8>> {
    use wasm_smith::InstructionKind::{Control, Memory, Numeric, Parametric, Variable};
    const TURNS_AND_CALLS: u32 = 3000;
    let mut config = wasm_smith::Config {
        max_imports: 0,
        export_everything: true,
        allow_start_export: false,
        min_types: 3,
        max_types: 12,
        min_funcs: 3,
        max_funcs: 12,
        min_memories: 1,
        max_memory32_bytes: 1 << 17,
        max_memory64_bytes: 1 << 17,
        max_table_elements: 100,
        max_globals: 12,
        max_tags: 4,
        max_data_segments: 2,
        max_element_segments: 2,
        max_instructions: 1500,
        threads_enabled: false,
        wide_arithmetic_enabled: true,
        gc_enabled: data.ratio(1, 3)?,
        exceptions_enabled: data.ratio(1, 3)?,
        simd_enabled: data.ratio(1, 3)?,
        relaxed_simd_enabled: false,
        ..Default::default()
    };
    // Most other modules trap within a few instructions.
    config.disallow_traps = !config.gc_enabled && !config.exceptions_enabled && data.ratio(3, 4)?;
    if config.disallow_traps && data.ratio(1, 2)? {
        // With no branches no code is dead, and many values are alive at once.
        let kinds = [Memory, Numeric, Parametric, Variable, Control];
        let kinds = if data.arbitrary()? { &kinds[..] } else { &kinds[..4] };
        config.allowed_instructions = wasm_smith::InstructionKinds::new(kinds);
    }
    let mut module = wasm_smith::Module::new(config, data)?;
    module.ensure_termination(TURNS_AND_CALLS).expect("every body is wasm-smith's own");
    Ok(module.to_bytes())
}

#[derive(Debug, PartialEq)]
enum Observation {
    Results(Vec<Option<u128>>),
    /// The trap, if it is one, and each frame's function and offset.
    Failure(Option<Trap>, Vec<(u32, Option<usize>)>),
    Global(Option<u128>),
    MemoryHash(u64),
    FuelLeft(u64),
}

fn observe(engine: &Engine, cwasm: &[u8], arguments: [i64; 8]) -> Vec<Observation> {
    // SAFETY: the bytes are Wasmtime's own, or are what is being tested.
    let module = unsafe { Module::deserialize(engine, cwasm) }.expect("its own engine loads it");
    let functions = module.exports().filter(|export| export.ty().func().is_some());
    functions.flat_map(|export| observe_call(&module, export.name(), arguments)).collect()
}

/// Each call has a new instance, since one that does not end uses up the turns that the module allows itself.
fn observe_call(module: &Module, function: &str, arguments: [i64; 8]) -> Vec<Observation> {
    let limits = StoreLimitsBuilder::new().memory_size(1 << 18).table_elements(1 << 12).build();
    let mut store = Store::new(module.engine(), limits);
    store.limiter(|limits| limits);
    store.set_epoch_deadline(1);
    let has_fuel = store.set_fuel(1 << 30).is_ok();
    let instance = match Instance::new(&mut store, module, &[]) {
        Ok(instance) => instance,
        Err(error) => return vec![failure(&error)],
    };
    let exports: Vec<_> = instance.exports(&mut store).map(|it| it.into_extern()).collect();
    let function = instance.get_func(&mut store, function).expect("it is exported");
    let mut seen = Vec::from_iter(call(&mut store, function, arguments));
    for export in exports {
        if let Extern::Global(global) = export {
            seen.push(Observation::Global(bits_of(&global.get(&mut store))));
        } else if let Extern::Memory(memory) = export {
            let mut hasher = DefaultHasher::new();
            memory.data(&store).hash(&mut hasher);
            seen.push(Observation::MemoryHash(hasher.finish()));
        }
    }
    if has_fuel {
        seen.push(Observation::FuelLeft(store.get_fuel().expect("it has fuel")));
    }
    seen
}

/// Returns `None` if a parameter is a reference that cannot be null.
fn call(
    store: &mut Store<StoreLimits>,
    function: wasmtime::Func,
    arguments: [i64; 8],
) -> Option<Observation> {
    let signature = function.ty(&*store);
    let argument = |(ty, &bits): (ValType, &i64)| match ty {
        ValType::I32 => Some(Val::I32(bits as i32)),
        ValType::I64 => Some(Val::I64(bits)),
        ValType::F32 => Some(Val::F32(bits as u32)),
        ValType::F64 => Some(Val::F64(bits as u64)),
        _ => Val::default_for_ty(&ty),
    };
    let arguments: Option<Vec<_>> =
        signature.params().zip(arguments.iter().cycle()).map(argument).collect();
    let mut results = vec![Val::I32(0); signature.results().len()];
    let outcome = function.call(&mut *store, &arguments?, &mut results);
    store.take_pending_exception();
    Some(match outcome {
        Ok(()) => Observation::Results(results.iter().map(bits_of).collect()),
        Err(error) => failure(&error),
    })
}

fn failure(error: &wasmtime::Error) -> Observation {
    let frames = error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames);
    let frames = frames.iter().map(|frame| (frame.func_index(), frame.module_offset()));
    Observation::Failure(error.downcast_ref::<Trap>().copied(), frames.collect())
}

/// Of a reference, only whether it is null.
fn bits_of(value: &Val) -> Option<u128> {
    match *value {
        Val::I32(bits) => Some(bits as u128),
        Val::I64(bits) => Some(bits as u128),
        Val::F32(bits) => Some(bits.into()),
        Val::F64(bits) => Some(bits.into()),
        Val::V128(bits) => Some(bits.as_u128()),
        _ => value.ref_().is_some_and(|it| it.is_non_null()).then_some(1),
    }
}
