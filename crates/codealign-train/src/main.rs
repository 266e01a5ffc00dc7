//! Fits the model in `codealign-core/src/odds/model.txt`, and writes that table to standard output.

mod boost;

use anyhow::{Context, Result, ensure};
use boost::Branch;
use clap::Parser;
use codealign_core::odds::{MOST_RULES, Model};
use codealign_core::{Detail, Policy};
use codealign_driver::{Input, compile};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Fit the model of branch odds, and write its table to standard output.
#[derive(Parser)]
struct Options {
    /// A Wasm or CLIF program, and a profile of it; may be repeated
    #[arg(long, num_args = 2, value_names = ["FILE", "PROFILE"], required = true)]
    program: Vec<PathBuf>,
    /// The number of rules
    #[arg(long, default_value_t = MOST_RULES as u16, value_parser = clap::value_parser!(u16).range(1..=MOST_RULES as i64))]
    rules: u16,
    /// Also judge each program by a model fitted without the N-th of them that it is in
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(2..))]
    folds: Option<u16>,
}

/// The branches of a program that ran, for both targets. Their weights add up to 1.
fn branches_of(program: &Path, profile: &Path) -> Result<Vec<Branch>> {
    let input = Input::load(program)?;
    let policy = "-freorder-blocks".parse::<Policy>()?.weighed_by(profile).keeping_branches();
    let mut by_facts = BTreeMap::<_, [f64; 2]>::new();
    for target in ["x86_64", "aarch64"] {
        let target = target.parse().map_err(anyhow::Error::msg)?;
        let report = compile(&input, &target, &policy, Detail::Pads)?.report;
        for &(facts, counts) in report.functions.iter().flat_map(|function| &function.branches) {
            // By its count a few loops would be all that is learnt, and by one each, code that ran once.
            let scale = (counts[0] + counts[1]).max(1.0).sqrt().recip();
            let weights = by_facts.entry(facts).or_default();
            *weights = [0, 1].map(|way| weights[way] + counts[way] * scale);
        }
    }
    let total: f64 = by_facts.values().flatten().sum();
    ensure!(total > 0.0, "{} has no counts for its branches", profile.display());
    Ok(by_facts
        .into_iter()
        .map(|(facts, weights)| Branch { facts, weights: weights.map(|it| (it / total) as f32) })
        .collect())
}

/// The weight of the ways that `model` takes for the rarer.
fn missed(model: &Model, branches: &[Branch]) -> f32 {
    branches.iter().map(|it| it.weights[usize::from(model.probability(&it.facts) > 0.5)]).sum()
}

fn main() -> Result<()> {
    let Options { program, rules, folds } = Options::parse();
    let mut names = Vec::new();
    let mut programs = Vec::new();
    for [program, profile] in program.as_chunks().0 {
        programs
            .push(branches_of(program, profile).with_context(|| program.display().to_string())?);
        names.push(program.file_stem().unwrap_or_default().to_string_lossy());
    }
    let folds = folds.map_or(0, usize::from).min(programs.len());
    for fold in 0..folds {
        let others = programs.iter().enumerate().filter(|(index, _)| index % folds != fold);
        let model = Model::new(&boost::fit(
            &Vec::from_iter(others.flat_map(|it| it.1).copied()),
            rules.into(),
        ));
        for (name, branches) in names.iter().zip(&programs).skip(fold).step_by(folds) {
            eprintln!("{:.3} of the weight is missed in {name}", missed(&model, branches));
        }
    }
    println!(
        "# Written by codealign-train. A way of a branch gets the points of each line whose conditions all hold."
    );
    println!("# It was fitted on {} programs, compiled for x86-64 and aarch64:", names.len());
    names.chunks(8).for_each(|names| println!("#   {}", names.join(" ").escape_debug()));
    boost::fit(&programs.concat(), rules.into()).iter().for_each(|rule| println!("{rule}"));
    Ok(())
}
