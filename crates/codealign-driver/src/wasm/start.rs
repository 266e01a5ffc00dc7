//! Links a module or a component with WASI, and calls it.

use super::{Sandbox, WasmtimeOptions};
use anyhow::{Context, Result, anyhow, ensure};
use codealign::wasmtime::CountingCode;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use wasmtime::component::types::ComponentItem;
use wasmtime::component::wasm_wave::untyped::UntypedFuncCall;
use wasmtime::component::wasm_wave::wasm::{WasmFunc, WasmValue};
use wasmtime::component::{self, Component, ComponentExportIndex, wasm_wave};
use wasmtime::{Engine, Linker, Module, Precompiled, Store, StoreContextMut, Val};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::p2::pipe::MemoryOutputPipe;
use wasmtime_wasi::{I32Exit, WasiCtxBuilder, WasiCtxView, WasiView};

/// A program that prints more than this gets a write error.
const MAX_CAPTURED_BYTES: usize = 1 << 30;

/// The time that running Wasm has to notice its timeout.
const GRACE: Duration = Duration::from_millis(500);

/// How a program ended.
#[derive(Debug)]
pub struct Exit {
    /// Its exit status, or the trap that stopped it.
    pub status: Result<i32>,
    /// What an invoked function returned, as text.
    pub results: Vec<String>,
    /// The time between `bench.start` and `bench.end`, or if it calls neither, all of it.
    pub time: Duration,
}

/// A run, with what it wrote.
#[derive(Debug)]
pub struct Captured {
    /// How it ended.
    pub exit: Exit,
    /// Its standard output.
    pub output: Vec<u8>,
    /// Its standard error.
    pub errors: Vec<u8>,
}

/// A module or a component, ready to run any number of times.
pub struct Loaded {
    options: WasmtimeOptions,
    engine: Engine,
    code: Code,
}

enum Code {
    Module(Module),
    Component(Component),
}

struct State {
    wasi: WasiP1Ctx,
    limits: wasmtime::StoreLimits,
    began: Option<Instant>,
    timed: Option<Duration>,
    /// The time in the function that was called.
    whole: Duration,
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        self.wasi.ctx()
    }
}

impl State {
    fn start_timing(&mut self) {
        self.began = Some(Instant::now());
    }

    fn end_timing(&mut self) {
        if let Some(began) = self.began.take() {
            *self.timed.get_or_insert_default() += began.elapsed();
        }
    }
}

/// An exit status and the results of a call, unless the program trapped or exited. The outer
/// error around one of these is for a program that could not be started.
type Ending = wasmtime::Result<(i32, Vec<String>)>;

impl Loaded {
    /// Loads a `.cwasm` that was just compiled under `options`.
    ///
    /// # Safety
    ///
    /// `cwasm` must be Wasmtime's own output, as it becomes executable unchecked.
    pub unsafe fn new(options: WasmtimeOptions, cwasm: &[u8]) -> Result<Self> {
        let engine = Engine::new(&options.config)?;
        // SAFETY: the caller vouches for the bytes.
        let code = unsafe {
            match Engine::detect_precompiled(cwasm) {
                Some(Precompiled::Component) => {
                    Code::Component(Component::deserialize(&engine, cwasm)?)
                }
                _ => Code::Module(Module::deserialize(&engine, cwasm)?),
            }
        };
        Ok(Self { options, engine, code })
    }

    /// Loads code that was just compiled with counters under `options`.
    pub(super) fn counting(options: WasmtimeOptions, code: &CountingCode) -> Result<Self> {
        let engine = Engine::new(&options.config)?;
        let code = if code.is_component() {
            Code::Component(code.component(&engine)?)
        } else {
            Code::Module(code.module(&engine)?)
        };
        Ok(Self { options, engine, code })
    }

    /// Runs it on this process's standard streams. If it outlasts `limit`, or `-W timeout` while it
    /// waits in the host where no epoch is checked, its thread is left behind.
    pub(super) fn run(self, sandbox: Sandbox, limit: Option<Duration>) -> Result<Exit> {
        let limit = self.options.timeout.map(|it| it + GRACE).into_iter().chain(limit).min();
        let (sender, ended) = channel();
        self.options.thread()?.spawn(move || {
            let run = || self.start(WasiCtxBuilder::new().inherit_stdio(), &sandbox);
            sender.send(crate::without_panics(run))
        })?;
        ended.recv_timeout(limit.unwrap_or(Duration::MAX)).unwrap_or_else(|_| {
            let status = Err(wasmtime::Trap::Interrupt.into());
            let time = limit.unwrap_or_default();
            Ok(Exit { status, results: Vec::new(), time })
        })
    }

    /// Runs it, and keeps what it writes. Call it on a [`WasmtimeOptions::thread`].
    pub fn run_captured(&self, sandbox: &Sandbox) -> Result<Captured> {
        let [output, errors] = [(); 2].map(|()| MemoryOutputPipe::new(MAX_CAPTURED_BYTES));
        let exit = self
            .start(WasiCtxBuilder::new().stdout(output.clone()).stderr(errors.clone()), sandbox)?;
        Ok(Captured { exit, output: output.contents().into(), errors: errors.contents().into() })
    }

    fn start(&self, wasi: &mut WasiCtxBuilder, sandbox: &Sandbox) -> Result<Exit> {
        sandbox.grant(wasi)?;
        let WasmtimeOptions { fuel, timeout, ref limits, .. } = self.options;
        let state = State {
            wasi: wasi.build_p1(),
            limits: limits.clone(),
            began: None,
            timed: None,
            whole: Duration::ZERO,
        };
        let mut store = Store::new(&self.engine, state);
        store.limiter(|state| &mut state.limits);
        store.set_epoch_deadline(1);
        fuel.map(|fuel| store.set_fuel(fuel)).transpose()?;
        let (_running, ended) = channel::<()>();
        if let Some(timeout) = timeout {
            let engine = self.engine.clone();
            std::thread::spawn(move || {
                (ended.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout))
                    .then(|| engine.increment_epoch())
            });
        }
        let call = sandbox.invoke.as_deref().map(Call::parse).transpose()?;
        let ending = match &self.code {
            Code::Module(module) => self.start_module(module, call, &mut store)?,
            Code::Component(component) => self.start_component(component, call, &mut store)?,
        };
        let (status, results) = match ending {
            Ok((status, results)) => (Ok(status), results),
            Err(error) => (
                error.downcast_ref::<I32Exit>().map(|exit| exit.0).ok_or_else(|| error.into()),
                Vec::new(),
            ),
        };
        Ok(Exit { status, results, time: store.data().timed.unwrap_or(store.data().whole) })
    }

    fn start_module(
        &self,
        module: &Module,
        call: Option<Call>,
        store: &mut Store<State>,
    ) -> Result<Ending> {
        let mut linker = Linker::<State>::new(&self.engine);
        wasmtime_wasi::p1::add_to_linker_sync(&mut linker, |state| &mut state.wasi)?;
        linker.func_wrap("bench", "start", |mut caller: wasmtime::Caller<State>| {
            caller.data_mut().start_timing()
        })?;
        linker.func_wrap("bench", "end", |mut caller: wasmtime::Caller<State>| {
            caller.data_mut().end_timing()
        })?;
        if self.options.traps_on_unknown_imports {
            linker.define_unknown_imports_as_traps(module)?;
        }
        if self.options.defaults_unknown_imports {
            linker.define_unknown_imports_as_default_values(&mut *store, module)?;
        }
        let linked = linker.instantiate_pre(module).map_err(with_advice_on_imports)?;
        let exported =
            |name: &str| module.get_export(name).and_then(|export| export.func().cloned());
        let call = call.map_or_else(
            || exported("_start").context(NO_COMMAND).and_then(|_| Call::parse("_start")),
            Ok,
        )?;
        let signature =
            exported(call.name).with_context(|| format!("exports no function {}", call.name))?;
        let arguments = call.arguments::<Val>(&signature)?;
        let mut results = vec![Val::I32(0); signature.results().len()];
        Ok(linked.instantiate(&mut *store).and_then(|instance| {
            // A reactor must be set up before any of its exports is called.
            if call.name != "_initialize"
                && let Some(set_up) = instance.get_func(&mut *store, "_initialize")
            {
                set_up.call(&mut *store, &[], &mut [])?;
            }
            let function = instance.get_func(&mut *store, call.name).expect("it is exported");
            timed(store, |store| function.call(store, &arguments, &mut results))?;
            let show = |value: &Val| {
                if value.ref_().is_some() { "<reference>".into() } else { text_of(value) }
            };
            Ok((0, results.iter().map(show).collect()))
        }))
    }

    fn start_component(
        &self,
        component: &Component,
        call: Option<Call>,
        store: &mut Store<State>,
    ) -> Result<Ending> {
        let mut linker = component::Linker::<State>::new(&self.engine);
        wasmtime_wasi::p2::add_to_linker_sync(&mut linker)?;
        let mut bench = linker.instance("bench")?;
        for (name, hook) in
            [("start", State::start_timing as fn(&mut State)), ("end", State::end_timing)]
        {
            bench.func_wrap(name, move |mut store: StoreContextMut<State>, (): ()| {
                hook(store.data_mut());
                Ok(())
            })?;
        }
        if self.options.traps_on_unknown_imports {
            linker.define_unknown_imports_as_traps(component)?;
        }
        ensure!(
            !self.options.defaults_unknown_imports,
            "Wasmtime has no -W unknown-imports-default for components"
        );
        let linked = linker.instantiate_pre(component).map_err(with_advice_on_imports)?;
        let is_command = call.is_none();
        let call = call.map_or_else(|| Call::parse("wasi:cli/run#run"), Ok)?;
        let missing = || {
            if is_command {
                anyhow!(NO_COMMAND)
            } else {
                anyhow!("exports no function {}", call.name)
            }
        };
        let (signature, index) = find_export(component, call.name)?.ok_or_else(missing)?;
        let arguments = call.arguments::<component::Val>(&signature)?;
        let mut results = vec![component::Val::Bool(false); signature.results().len()];
        Ok(linked.instantiate(&mut *store).and_then(|instance| {
            let function = instance.get_func(&mut *store, index).expect("it is exported");
            timed(store, |store| function.call(store, &arguments, &mut results))?;
            Ok(match &results[..] {
                [component::Val::Result(result)] if is_command => {
                    (i32::from(result.is_err()), Vec::new())
                }
                _ => (0, results.iter().map(text_of).collect()),
            })
        }))
    }
}

const NO_COMMAND: &str = "is not a WASI command: it exports no _start or wasi:cli/run. Name a function with --invoke 'f(1, 2)'";

fn timed<T>(store: &mut Store<State>, work: impl FnOnce(&mut Store<State>) -> T) -> T {
    let began = Instant::now();
    let result = work(store);
    store.data_mut().whole = began.elapsed();
    result
}

fn text_of(value: &impl WasmValue) -> String {
    wasm_wave::to_string(value).unwrap_or_else(|error| format!("<{error}>"))
}

/// The function that `name` stands for: `f`, or where that is not enough, `interface#f`.
fn find_export(
    component: &Component,
    name: &str,
) -> Result<Option<(component::types::ComponentFunc, ComponentExportIndex)>> {
    let (interface, name) =
        name.rsplit_once('#').map_or((None, name), |(interface, name)| (Some(interface), name));
    let is_meant = |own: &str| {
        interface
            .is_none_or(|interface| own == interface || own.split('@').next() == Some(interface))
    };
    let kind = component.component_type();
    let interfaces = kind.exports(component.engine()).filter(|(own, _)| is_meant(own));
    let places = interfaces.filter_map(|(own, _)| component.get_export_index(None, own)).map(Some);
    let function =
        |place: Option<ComponentExportIndex>| match component.get_export(place.as_ref(), name)? {
            (ComponentItem::ComponentFunc(signature), index) => Some((signature, index)),
            _ => None,
        };
    if interface.is_none()
        && let Some(found) = function(None)
    {
        return Ok(Some(found));
    }
    let mut found: Vec<_> = places.filter_map(function).collect();
    ensure!(
        found.len() < 2,
        "several interfaces have a function {name}: write it as INTERFACE#{name}"
    );
    Ok(found.pop())
}

/// `f(1, 2)`, whose arguments are written as in `wasmtime run --invoke`.
struct Call<'a> {
    name: &'a str,
    arguments: UntypedFuncCall<'static>,
}

impl<'a> Call<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (name, rest) = text.split_once('(').unwrap_or((text, ")"));
        // The notation's own names are narrower than a module's.
        let arguments =
            UntypedFuncCall::parse(&format!("f({rest}")).map(UntypedFuncCall::into_owned);
        Ok(Self {
            name: name.trim(),
            arguments: arguments.with_context(|| format!("--invoke '{text}'"))?,
        })
    }

    fn arguments<V: WasmValue + 'static>(
        &self,
        signature: &impl WasmFunc<Type = V::Type>,
    ) -> Result<Vec<V>> {
        let types: Vec<_> = signature.params().collect();
        self.arguments
            .to_wasm_params(&types)
            .with_context(|| format!("the arguments of {}", self.name))
    }
}

fn with_advice_on_imports(error: wasmtime::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "{error:#}. Only WASI is provided: give --wasmtime '-W unknown-imports-trap=y' or, for a module, \
         '-W unknown-imports-default=y'; or time it in its own host with `bench --run`"
    )
}
