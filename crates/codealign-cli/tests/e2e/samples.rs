//! `--perf` agrees with `perf report`, whatever was recorded.

use crate::audit::audit;
use crate::support::{Folder, Suite, number, succeed};

pub fn add(suite: &mut Suite) {
    crate::tests!(
        suite,
        ["gcc", "perf"],
        samples_weigh_what_their_periods_do,
        any_recording_finds_the_long_hot_loop,
        damage_is_refused,
    );
}

/// Nearly all its time goes to one loop of over 256 bytes.
fn long_loop() -> Folder {
    let folder = Folder::new();
    let body: String = (0..40).map(|it| format!("v = v * 3 + {it};")).collect();
    folder.write("m.c", format!("volatile unsigned v; int main(void) {{ for (long n = 0; n < 3000000; n++) {{ {body} }} }}"));
    folder.run("gcc -O2 m.c");
    folder
}

fn samples_weigh_what_their_periods_do() {
    let folder = Folder::new();
    let program = "#include <sys/mman.h>
        volatile long sink;
        static char *fresh(long pages) { char *it = mmap(0, pages << 12, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); madvise(it, pages << 12, MADV_NOHUGEPAGE); return it; }
        void seldom(void) { char *it = fresh(300); for (long i = 0; i < 300; i++) { it[i << 12] = 1; for (int j = 0; j < 500000; j++) sink += j; } }
        void often(void) { char *it = fresh(30000); for (long i = 0; i < 30000; i++) it[i << 12] = 1; }
        int main(void) { seldom(); often(); }";
    folder.write("m.c", program);
    folder.run("gcc m.c");
    folder.run("perf record -N -q -e page-faults:u -F 1000 -o perf.data ./a.out");
    let report = folder.run("perf report -i perf.data --stdio -q -F overhead,sym");
    let found = audit(&folder, "a.out --perf perf.data");
    let hot = found["hot_functions"].as_array().unwrap();
    assert!(!hot.is_empty());
    for function in hot {
        let line =
            report.lines().find(|it| it.split_whitespace().last() == function["function"].as_str());
        let percent: f64 = line.unwrap().split('%').next().unwrap().trim().parse().unwrap();
        assert!((percent - number(&function["percent"])).abs() < 0.01, "{function}: {report}");
    }
}

fn any_recording_finds_the_long_hot_loop() {
    let folder = long_loop();
    for record in [
        "-e cpu-clock:u -o - ./a.out > perf.data",
        "-e cpu-clock/period=1000000/u,page-faults/period=1/u -o perf.data ./a.out",
    ] {
        succeed(&mut folder.shell(&format!("perf record -N -q {record}")));
        let hottest = &audit(&folder, "a.out --perf perf.data")["hot_loops"][0];
        assert!(
            hottest["function"] == "main" && number(&hottest["bytes"]) > 256.0,
            "{record}: {hottest}"
        );
    }
}

fn damage_is_refused() {
    let folder = long_loop();
    folder.run("perf record -N -q -e cpu-clock:u -o perf.data ./a.out");
    let good = folder.read("perf.data");
    let word = |at: usize| u64::from_le_bytes(good[at..at + 8].try_into().unwrap()) as usize;
    let features = word(40) + word(48);
    let earlier_features = (word(72) & 0xfff).count_ones() as usize;
    let event_descriptions = word(features + 16 * earlier_features);
    let header = (8..104).step_by(8);
    let feature_table = (features..features + 16 * earlier_features).step_by(8);
    let mut refused = 0;
    for at in header.chain(feature_table).chain([event_descriptions]) {
        for value in [0, 1 << 31, 1 << 48, u64::MAX] {
            let mut damaged = good.clone();
            damaged[at..at + 8].copy_from_slice(&u64::to_le_bytes(value));
            folder.write("damaged.data", damaged);
            let ended =
                folder.command("codealign audit a.out --perf damaged.data").output().unwrap();
            let said = String::from_utf8_lossy(&ended.stderr);
            assert!(
                matches!(ended.status.code(), Some(0 | 2)) && !said.contains("internal"),
                "{at}, {value}: {said}"
            );
            refused += u32::from(said.contains("damaged.data"));
        }
    }
    assert!(refused > 50);
}
