//! Wasmtime runs aligned code, and reads its metadata rightly.

use crate::support::{POLICIES, Suite, program, text_of};
use codealign::wasmtime::{Recording, precompile};
use codealign::{Detail, Policy};
use wasmtime::{Caller, Config, Engine, Func, Instance, Module, Store, Trap, WasmBacktrace};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        [],
        the_text_is_stock_without_flags,
        traps_exceptions_and_gc_survive,
        output_is_the_same_on_any_number_of_threads
    );
}

fn module() -> Vec<u8> {
    wat::parse_str(program("runtime.wat")).unwrap()
}

fn the_text_is_stock_without_flags() {
    for target in ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"] {
        let mut config = Config::new();
        let module = module();
        config.target(target).unwrap();
        let stock = Engine::new(&config).unwrap().precompile_module(&module).unwrap();
        assert!(precompile(&config, &module, &Policy::default()).unwrap().bytes == stock);
        let lifted = Recording::new(&config, &module)
            .unwrap()
            .finish(&Policy::default(), Detail::Pads)
            .unwrap();
        assert!(lifted.report.totals().loops > 0 && lifted.report.totals().skipped_functions == 0);
        assert!(text_of(&lifted.bytes) == text_of(&stock), "{target}");
    }
}

/// The trap, its frames with their Wasm offsets, and the other exports' results.
type Observed = (Trap, Vec<(String, usize)>, [i32; 2]);

pub fn observe(engine: &Engine, cwasm: &[u8]) -> Observed {
    // SAFETY: the bytes were just compiled under this configuration.
    observe_module(&unsafe { Module::deserialize(engine, cwasm) }.unwrap())
}

fn observe_module(module: &Module) -> Observed {
    let mut store = Store::new(module.engine(), ());
    store.set_epoch_deadline(1);
    store.set_fuel(u64::MAX).ok();
    let collect = Func::wrap(&mut store, |mut caller: Caller<()>| caller.gc(None));
    let instance = Instance::new(&mut store, module, &[collect.into()]).unwrap();
    let mut call = |name, argument| {
        instance.get_typed_func::<i32, i32>(&mut store, name).unwrap().call(&mut store, argument)
    };
    let error = call("trap", 5).unwrap_err();
    let frames = error.downcast_ref::<WasmBacktrace>().unwrap().frames().iter();
    let frames = frames
        .map(|frame| {
            (frame.func_name().unwrap().to_owned(), frame.module_offset().unwrap_or_default())
        })
        .collect();
    (
        *error.downcast_ref().unwrap(),
        frames,
        [call("exceptions", 6).unwrap(), call("gc", 20).unwrap()],
    )
}

fn traps_exceptions_and_gc_survive() {
    let config = Config::new();
    let module = module();
    let mut recording = Recording::new(&config, &module).unwrap();
    let (counting, _) = recording.precompile_counting(&Policy::default(), Detail::Sizes).unwrap();
    assert_eq!(
        observe_module(&counting.module(&Engine::new(&config).unwrap()).unwrap()).2,
        [3009, 140]
    );
    let stock = text_of(&recording.precompile(&Default::default(), Detail::Sizes).unwrap().bytes);
    for flags in POLICIES {
        let compiled = recording.precompile(&flags.parse().unwrap(), Detail::Pads).unwrap();
        assert_eq!(compiled.report.totals().skipped_functions, 0);
        assert_eq!(text_of(&compiled.bytes) == stock, flags.is_empty(), "{flags}");
        let (trap, frames, results) = observe(&Engine::new(&config).unwrap(), &compiled.bytes);
        assert_eq!((trap, results), (Trap::IntegerDivisionByZero, [3009, 140]), "{flags}");
        const I32_DIV_U: u8 = 0x6e;
        const CALL: u8 = 0x10;
        let opcodes: Vec<_> =
            frames.iter().map(|(name, offset)| (name.as_str(), module[*offset])).collect();
        assert_eq!(opcodes, [("divide", I32_DIV_U), ("trap", CALL)], "{flags}");
    }
}

fn output_is_the_same_on_any_number_of_threads() {
    let compile = |is_parallel| {
        precompile(
            Config::new().parallel_compilation(is_parallel),
            &module(),
            &POLICIES[2].parse().unwrap(),
        )
        .unwrap()
        .bytes
    };
    assert!(compile(true) == compile(false));
}
