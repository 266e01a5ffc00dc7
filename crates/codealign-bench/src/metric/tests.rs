//! Output in each harness's format.

use super::{Harness, Metric, Outcome};

fn read(metric: &str, output: &str) -> (Metric, Vec<String>) {
    let outcome = Outcome { output: output.into(), ..Outcome::default() };
    let reading = metric.parse::<Metric>().unwrap().read(&outcome).unwrap();
    let describe = |(benchmark, value): (super::Benchmark, f64)| {
        format!("{}={value:.2}{}", benchmark.name, benchmark.unit.unwrap_or("ns".into()))
    };
    (reading.metric, reading.values.into_iter().map(describe).collect())
}

#[track_caller]
fn assert_reads(harness: Harness, output: &str, expected: &[&str]) {
    let (metric, figures) = read("auto", output);
    assert_eq!(figures, expected);
    assert_eq!(metric, Metric::Harness(harness));
}

#[test]
fn google_benchmark() {
    let console = "\
Benchmark                 Time             CPU   Iterations UserCounters...
BM_Copy<int, 3>/8      1.50 us         1.40 us       467000 bytes_per_second=5G/s label
\x1b[0;32mBM_Twice     \x1b[m\x1b[0;33m  10.0 ns   10.0 ns   \x1b[m\x1b[0;36m    70000\x1b[m
BM_Twice               40.0 ns         40.0 ns        70000
BM_Twice_mean          25.0 ns         25.0 ns            2
BM_Twice_median        25.0 ns         25.0 ns            2
BM_Twice_stddev        21.2 ns         21.2 ns            2
BM_Twice_cv           84.85 %         84.85 %             2
BM_Only_mean              8 ms            8 ms            3
BM_Only_median            7 ms            7 ms            3
BM_Only_stddev            1 ms            1 ms            3
BM_Sort_BigO           0.83 NlgN       0.83 NlgN
BM_running_mean         3 ns            3 ns            900
BM_Broken         ERROR OCCURRED: 'no input'
";
    let expected = [
        "BM_Copy<int, 3>/8=1500.00ns",
        "BM_Only=7000000.00ns",
        "BM_Twice=20.00ns",
        "BM_running_mean=3.00ns",
    ];
    assert_reads(Harness::GoogleBenchmark, console, &expected);
    let json = r#"{"context": {}, "benchmarks": [{"name": "a", "real_time": 2.5e0, "time_unit": "us"}, {"name": "a_RMS", "rms": 1}]}"#;
    assert_reads(Harness::GoogleBenchmark, json, &["a=2500.00ns"]);
    let csv = "name,iterations,real_time,cpu_time,time_unit,bytes_per_second\n\"a/1\",65,1.2e+03,11,ns,,\n";
    assert_reads(Harness::GoogleBenchmark, csv, &["a/1=1200.00ns"]);
}

#[test]
fn criterion() {
    let output = "\
fib 20                  time:   [26.029 µs 26.251 µs 26.505 µs]
                        thrpt:  [1.0 GiB/s 1.1 GiB/s 1.2 GiB/s]
                 change:
                        time:   [-1.2% +0.1% +1.5%] (p = 0.87 > 0.05)
Found 2 outliers among 100 measurements (2.00%)
a group/with a rather long name
                        time:   [998.00 ps 1.2500 ns 1.3000 ns]
";
    let expected = ["a group/with a rather long name=1.25ns", "fib 20=26251.00ns"];
    assert_reads(Harness::Criterion, output, &expected);
}

#[test]
fn libtest() {
    let output = "\
test tests::plain  ... ignored
test tests::parse  ... bench:       1,234.56 ns/iter (+/- 12.30) = 80 MB/s
test old           ... bench:   1,000,000 ns/iter (+/- 0)
";
    assert_reads(Harness::Libtest, output, &["old=1000000.00ns", "tests::parse=1234.56ns"]);
}

#[test]
fn go() {
    let output = "\
goos: linux
BenchmarkSum
BenchmarkSum/small-2   \t1000000000\t         0.2500 ns/op\t       0 B/op
BenchmarkTalks-2       \tsomething of its own
more of it
    5000\t      2100 ns/op
PASS
";
    assert_reads(
        Harness::Go,
        output,
        &["BenchmarkSum/small-2=0.25ns", "BenchmarkTalks-2=2100.00ns"],
    );
}

#[test]
fn other_output_is_timed() {
    assert_eq!(read("auto", "Iterations: 5\nit took 3 ns/op\n").0, Metric::Wall);
}

#[test]
fn a_pattern_converts_times_and_keeps_other_units_apart() {
    let pattern = r"^(?<name>\w+) took (?<value>[\d.,]+) ?(?<unit>\w*)$";
    let (_, figures) = read(pattern, "a took 1,500.5 us\r\nb took 2 MB\nb took 900 kB\nc took 7\n");
    assert_eq!(figures, ["a=1500500.00ns", "b=2.00MB", "b=900.00kB", "c=7.00"]);
    let metric: Metric = pattern.parse().unwrap();
    for output in ["a took 1,5 ms", "nothing"] {
        assert!(metric.read(&Outcome { output: output.into(), ..Outcome::default() }).is_err());
    }
    assert!("took (.*)".parse::<Metric>().is_err());
}
