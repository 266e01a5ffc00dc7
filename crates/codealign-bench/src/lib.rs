//! A/B benchmarks of alignment policies whose verdicts hold on a noisy machine.
//!
//! One binary is one sample of layout, however often it runs. So each policy is timed in many
//! *placements*, and the placements in many fresh processes. A process is the *unit* of the
//! statistics. Within a placement every *arm* runs in turn for a few *rounds*: one arm for each
//! policy, and a last one, the control, that repeats the first.

mod analysis;
mod comparison;
mod experiment;
mod gate;
mod job;
mod kernel;
mod lab;
mod metric;
mod native;
mod process;
mod protocol;
mod samples;
mod scatter;
mod schedule;
mod scratch;
mod speeds;
mod statistics;
mod sweep;
mod tune;
mod worker;

pub use analysis::{Analysis, BenchmarkResult, CONTROL, Row, Summary, Verdict};
pub use comparison::{Comparison, ComparisonSamples, Finding};
pub use experiment::{Experiment, Progress};
pub use gate::Gate;
pub use kernel::{Code, Kernel};
pub use lab::{Lab, Messages};
pub use metric::{Harness, Metric};
pub use native::{Mobility, Project, Side};
pub use process::RunCommand;
pub use protocol::{OutputCheck, Protocol};
pub use samples::{KernelSamples, Samples, Setup, Timing, Unit};
pub use scatter::Scatter;
pub use scratch::Scratch;
pub use speeds::Speed;
pub use sweep::{Series, Sweep};
pub use tune::{Trial, Tuning};
pub use worker::serve;
