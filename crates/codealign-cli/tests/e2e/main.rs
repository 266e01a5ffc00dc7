//! End-to-end tests: the command and the libraries, against real tools and real execution.
//!
//! A test whose tools are missing is ignored, and names them. With `CODEALIGN_REQUIRE_TOOLS`
//! set it runs, and fails.

mod advice;
mod alpha;
mod assembly;
mod audit;
mod bench;
mod chain;
mod command;
mod compare;
mod counting;
mod coverage;
mod cwasm;
mod execution;
mod filetests;
mod growth;
mod harnesses;
mod hosts;
mod hot_cases;
mod import;
mod lasting;
mod moves;
mod mutations;
mod names;
mod order;
mod outputs;
mod peers;
mod placements;
mod plugin;
mod pressure;
mod profiles;
mod random;
mod realign;
mod samples;
mod shipped;
mod support;
mod unwinding;
mod wasm;
mod wheels;
mod wrong_moves;

fn main() -> std::process::ExitCode {
    let mut suite = support::Suite::default();
    for add in [
        alpha::add,
        advice::add,
        assembly::add,
        audit::add,
        compare::add,
        bench::add,
        chain::add,
        realign::add,
        command::add,
        counting::add,
        coverage::add,
        cwasm::add,
        hot_cases::add,
        import::add,
        lasting::add,
        execution::add,
        filetests::add,
        growth::add,
        harnesses::add,
        hosts::add,
        moves::add,
        mutations::add,
        names::add,
        order::add,
        outputs::add,
        profiles::add,
        peers::add,
        placements::add,
        plugin::add,
        samples::add,
        shipped::add,
        unwinding::add,
        wasm::add,
        wheels::add,
        wrong_moves::add,
    ] {
        add(&mut suite);
    }
    suite.run()
}
