//! The analysis on seeded synthetic samples, whose truth is known.

use codealign::Totals;
use codealign_bench::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use statrs::distribution::{Binomial, DiscreteCDF};

/// Samples of a baseline, one policy and the control. `effect` gives the policy's true ratio in
/// one placement. Each process has a bias of its own for each arm, and some rounds are hit by
/// an interrupt.
fn samples(
    seed: u64,
    kernels: usize,
    units: u64,
    effect: impl Fn(&mut ChaCha8Rng) -> f64,
) -> Samples {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut unit = |seed| {
        let biases = [(); 3].map(|()| rng.random_range(0.98..1.02));
        let mut placement = |_| {
            let truths = [1.0, effect(&mut rng), 1.0];
            let mut round = |arm: usize| {
                let interrupt = if rng.random_bool(0.1) { 3.0 } else { 1.0 };
                (1e5f64 * truths[arm] * biases[arm] * interrupt * rng.random_range(0.99..1.01))
                    .round()
            };
            (0..3)
                .map(|arm| Timing {
                    nanoseconds: (0..5).map(|_| round(arm)).collect(),
                    identical: arm != 1,
                    peak_bytes: None,
                })
                .collect()
        };
        Unit { seed, repeats: None, placements: (0..3).map(&mut placement).collect() }
    };
    let kernel = |index: usize| KernelSamples {
        name: index.to_string(),
        checksum: 0,
        metric: Metric::Wall,
        unit: None,
        sizes: vec![Totals::default(); 2],
        units: (0..units).map(&mut unit).collect(),
        extremes: Vec::new(),
    };
    let policies = vec!["a".into(), "b".into()];
    let setup = Setup {
        version: String::new(),
        cpu: String::new(),
        target: String::new(),
        policies,
        handicap: 0.0,
    };
    Samples {
        setup,
        seeds: vec![seed],
        kernels: (0..kernels).map(kernel).collect(),
        unjudged: Vec::new(),
    }
}

/// The most failures in so many `trials` that the promised 1% allows: an honest method has more once in a hundred seeds.
fn most_failures(trials: u64) -> usize {
    Binomial::new(0.01, trials).unwrap().inverse_cdf(0.99) as usize
}

#[test]
fn equal_arms_seldom_get_a_verdict() {
    let has_alarm = |seed: &u64| {
        let analysis = Analysis::new(&samples(*seed, 8, 8, |_| 1.0), false);
        let is_alarm = |verdict| matches!(verdict, Verdict::Faster | Verdict::Slower);
        analysis.results.iter().any(|row| is_alarm(row.verdict))
            || analysis.summary.iter().any(|it| is_alarm(it.verdict))
    };
    // Counting placements or rounds as independent would give far more.
    assert!((0..300).filter(has_alarm).count() <= most_failures(300));
}

#[test]
fn a_small_slowdown_is_found() {
    let finds = |seed: &u64| {
        Analysis::new(&samples(*seed, 8, 80, |_| 1.02), false).summary[0].verdict == Verdict::Slower
    };
    assert!((0..20).filter(finds).count() >= 18);
}

/// Samples from a machine with two speeds, each of which lasts about `spell` units. The policy's
/// ratio is 0.91 at the slower and 0.98 at the faster, for all kernels at once.
fn drifting(seed: u64, kernels: usize, spell: u32) -> Samples {
    let mut samples = samples(seed, kernels, 160, |_| 1.0);
    let mut rng = ChaCha8Rng::seed_from_u64(!seed);
    let mut is_slow = rng.random();
    for unit in 0..160 {
        is_slow ^= rng.random_ratio(1, spell);
        let (speed, ratio) = if is_slow { (1.45, 0.91) } else { (1.0, 0.98) };
        for arms in samples.kernels.iter_mut().flat_map(|kernel| &mut kernel.units[unit].placements)
        {
            for (arm, factor) in arms.iter_mut().zip([speed, speed * ratio, speed]) {
                arm.nanoseconds.iter_mut().for_each(|time| *time *= factor);
            }
        }
    }
    samples
}

#[test]
fn intervals_hold_while_the_speed_drifts() {
    let truth = (0.91f64 * 0.98).sqrt();
    let misses = |seed: &u64| {
        let analysis = Analysis::new(&drifting(*seed, 4, 16), false);
        let intervals = [analysis.results[0].ci, analysis.summary[0].ci];
        intervals.iter().any(|ci| !(ci.unwrap()[0]..ci.unwrap()[1]).contains(&truth))
    };
    // Units taken as independent miss in more than half of these runs.
    let missed = (0..100).filter(misses).count();
    assert!(missed <= most_failures(100), "{missed}");
}

#[test]
fn a_ratio_that_moves_with_the_speed_is_given_at_each() {
    let results = Analysis::new(&drifting(1, 1, 16), false).results;
    let ratios: Vec<_> = results[0].by_speed.iter().map(|it| (it.ratio * 100.0).round()).collect();
    assert_eq!((ratios, results[1].by_speed.len()), (vec![98.0, 91.0], 0));
    assert!(Analysis::new(&samples(1, 1, 160, |_| 0.9), false).results[0].by_speed.is_empty());
}

#[test]
fn a_rare_cliff_counts() {
    let cliff = |rng: &mut ChaCha8Rng| if rng.random_bool(0.2) { 0.5 } else { 1.0 };
    let row = &Analysis::new(&samples(1, 1, 200, cliff), false).results[0];
    let [low, high] = row.ci.unwrap();
    let truth = 0.5f64.powf(0.2);
    assert!(low < truth && truth < high && row.verdict == Verdict::Faster, "{row:?}");
}

#[test]
fn an_interval_matches_the_t_table() {
    // Two units, 1% either way; the policy and the control share the 1% risk.
    let mut samples = samples(0, 1, 2, |_| 1.0);
    for (unit, time) in samples.kernels[0].units.iter_mut().zip([1_010_000.0, 990_099.0]) {
        let timing = |time| Timing { nanoseconds: vec![time], identical: false, peak_bytes: None };
        unit.placements = vec![[1e6, time, 1e6].map(timing).to_vec()];
    }
    let analysis = Analysis::new(&samples, false);
    // Student's t for one degree of freedom is tan(pi (p - 1/2)).
    let t = (std::f64::consts::PI * (0.5 - 0.005 / 2.0)).tan();
    assert!((analysis.results[0].ci.unwrap()[1].ln() / (t * 1.01f64.ln()) - 1.0).abs() < 1e-3);
    assert_eq!(
        [analysis.results[0].verdict, analysis.results[1].verdict],
        [Verdict::Inconclusive, Verdict::Equivalent]
    );
}

#[test]
fn the_gate_fails_a_loss_over_its_threshold_and_passes_only_what_rules_one_out() {
    let gate = |units, ratio: f64, threshold| {
        Gate::of(&Analysis::new(&samples(5, 2, units, |_| ratio), false), threshold)
    };
    assert_eq!(gate(200, 1.0, 0.0), Gate::Passed);
    assert_eq!(gate(200, 1.03, 0.0), Gate::Regressed);
    assert_eq!(gate(200, 1.03, 0.05), Gate::Passed);
    assert_eq!(gate(200, 1.2, 0.05), Gate::Regressed);
    assert!(matches!(
        gate(2, 1.0, 0.0),
        Gate::Unsettled { worst_ratio: 1.05.., times_longer: 1.0.., .. }
    ));
}

#[test]
fn saved_samples_come_back_whole() {
    let samples = samples(3, 2, 3, |_| 1.0);
    let text = String::from_utf8(samples.save().unwrap()).unwrap();
    assert_eq!(Samples::load(&text).unwrap(), samples);
    let later = Samples::load(&text.replace("\"format_version\":2", "\"format_version\":3"));
    assert!(later.unwrap_err().to_string().contains("its format is 3"));
}
