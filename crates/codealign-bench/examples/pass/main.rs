//! What the pass costs at compile time, through each interface: `just bench-pass [FLAGS] [FILE...]`.
//!
//! Each input is compiled three ways in turn: by stock Cranelift, with the pass, and with the
//! pass and its checker. The fastest of several tries counts, and
//! the median of their shares. With no flags the policy is `fit`.

mod core_api;
mod memory;

use anyhow::Result;
use codealign::{AlignedModule, Policy, Report};
use codealign_bench::Kernel;
use codealign_driver::clif::{Linking, Program};
use codealign_driver::{Input, Source, Target};
use cranelift_jit::{JITBuilder, JITModule};
use std::time::{Duration, Instant};

const TIME_FOR_EACH: Duration = Duration::from_secs(3);
const FEWEST_TRIES: usize = 3;

fn main() -> Result<()> {
    let (mut policy, paths) = Policy::from_args(std::env::args().skip(1))?;
    if policy == Policy::default() {
        policy = "--preset=fit".parse()?;
    }
    let mut unchecked = policy.clone();
    unchecked.take_flags(["--no-check"])?;
    let ways = [Policy::default(), unchecked, policy];

    let inputs = if paths.is_empty() {
        built_in()?
    } else {
        paths.iter().map(|path| Input::load(path.as_ref())).collect::<Result<_>>()?
    };
    println!(
        "Shares of Cranelift's time; then whole time and peak heap over stock's, without and with the checker."
    );
    println!(
        "{:44} {:>9} {:>7} {:>7} {:>11} {:>10} {:>11}",
        "input, interface", "stock ms", "pass", "checker", "time", "stock KiB", "heap"
    );
    for input in &inputs {
        let name = input.path.display().to_string();
        let name: Vec<_> = name.rsplit('/').take(2).collect();
        let name = name.into_iter().rev().collect::<Vec<_>>().join("/");
        match &input.source {
            Source::Clif(text) => {
                // The verifier would flatter us: production hosts turn it off.
                let program = Program::parse(
                    &format!("set enable_verifier=false\n{text}"),
                    &Target::host()?,
                )?;
                for (interface, reads_code) in
                    [("JIT", true), ("JIT, without_compiled_code", false)]
                {
                    compare(&format!("{name}, {interface}"), &ways, |policy| {
                        in_jit(&program, policy, reads_code)
                    })?;
                }
            }
            Source::Cwasm(_) => {
                anyhow::bail!("{name}: give the Wasm, so that there is a stock time")
            }
            Source::Wasm(module) => {
                for (threads, is_parallel) in [("one thread", false), ("all cores", true)] {
                    let mut config = wasmtime::Config::new();
                    config.parallel_compilation(is_parallel);
                    compare(&format!("{name}, {threads}"), &ways, |policy| {
                        Ok(codealign::wasmtime::precompile(&config, module, policy)?.report)
                    })?;
                }
            }
        }
    }
    if paths.is_empty() { core_api::time(&ways[1..]) } else { Ok(()) }
}

/// A small module, one huge function, a module of thousands, and a small Wasm module.
fn built_in() -> Result<Vec<Input>> {
    let suite = Kernel::suite(&[])?;
    let (huge, ordinary): (Vec<_>, Vec<_>) =
        suite.iter().partition(|kernel| kernel.name == "big-code");
    let texts = ordinary.iter().filter_map(|kernel| match &kernel.inputs()[0].source {
        Source::Clif(text) => Some(text),
        Source::Wasm(_) | Source::Cwasm(_) => None,
    });
    let copies = texts
        .cycle()
        .take(2000)
        .enumerate()
        .map(|(copy, text)| text.replace('%', &format!("%c{copy}_")));
    let many = Input::from_bytes("2000 kernels".as_ref(), copies.collect::<String>().into())?;
    let named = |name| {
        ordinary
            .iter()
            .filter(move |kernel| kernel.name == name)
            .map(|kernel| kernel.inputs()[0].clone())
    };
    Ok(named("sort").chain([huge[0].inputs()[0].clone(), many]).chain(named("sieve")).collect())
}

fn in_jit(program: &Program, policy: &Policy, reads_code: bool) -> Result<Report> {
    let isa = program.settings[0].isa(&Target::host()?, policy, Linking::Jit)?;
    let jit = JITModule::new(JITBuilder::with_isa(isa, cranelift_module::default_libcall_names()));
    let mut module = AlignedModule::new(jit, policy.clone())?;
    if !reads_code {
        module = module.without_compiled_code();
    }
    program.define(&mut module)?;
    module.finalize_definitions()?;
    let report = module.report().clone();
    // SAFETY: none of its code has been run, or will be.
    unsafe { module.free_memory() };
    Ok(report)
}

fn compare(
    name: &str,
    ways: &[Policy; 3],
    compile: impl Fn(&Policy) -> Result<Report>,
) -> Result<()> {
    let mut times = [f64::INFINITY; 3];
    let mut pass = Vec::new();
    let mut checker = Vec::new();
    let began = Instant::now();
    while pass.len() < FEWEST_TRIES || began.elapsed() < TIME_FOR_EACH {
        for (way, (policy, least)) in ways.iter().zip(&mut times).enumerate() {
            let began = Instant::now();
            let report = compile(policy)?;
            *least = least.min(began.elapsed().as_secs_f64());
            if way == 2 {
                let codegen = report.codegen_time.max(Duration::from_nanos(1));
                pass.push(report.pass_time.div_duration_f64(codegen));
                checker.push(report.check_time.div_duration_f64(codegen));
            }
        }
    }
    let percent = |shares: Vec<f64>| {
        100.0
            * statrs::statistics::OrderStatistics::median(&mut statrs::statistics::Data::new(
                shares,
            ))
    };
    let heaps = ways.each_ref().map(|policy| memory::peak_of(|| compile(policy)));
    let ratios =
        |[stock, pass, checked]: [f64; 3]| format!("{:.2} {:.2}", pass / stock, checked / stock);
    println!(
        "{name:44} {:9.2} {:6.1}% {:6.1}% {:>11} {:10.0} {:>11}",
        times[0] * 1e3,
        percent(pass),
        percent(checker),
        ratios(times),
        heaps[0] / 1024.0,
        ratios(heaps)
    );
    Ok(())
}
