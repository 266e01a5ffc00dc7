//! The policy language: what each flag resolves to, and what is refused.

use codealign_core::Arch::{Aarch64, Alpha, X86_64};
use codealign_core::{Arch, Host, OptLevel, Policy, PolicyError, Rules, Setting};

fn resolve(arch: Arch, flags: &str) -> Result<Rules, PolicyError> {
    flags.parse::<Policy>()?.resolve(arch, OptLevel::Speed)
}

/// Functions, jumps and loops, each as `boundary[,skip]` joined by `+`.
fn summary(arch: Arch, flags: &str) -> String {
    let rules = resolve(arch, flags).unwrap();
    let describe = |setting| {
        let own = rules.requests().iter().filter(|request| request.setting == setting);
        let own: Vec<_> = own
            .map(|request| {
                format!(
                    "{}{}",
                    request.boundary,
                    request.max_skip.map_or(String::new(), |most| format!(",{most}"))
                )
            })
            .collect();
        if own.is_empty() { "-".to_owned() } else { own.join("+") }
    };
    [Setting::Functions, Setting::Jumps, Setting::Loops].map(describe).join(" ")
}

#[test]
fn a_presets_fitting_obeys_the_exceptions() {
    let fitting = |flags| {
        let rules = resolve(X86_64, flags).unwrap();
        let line = rules.explanations().iter().find(|line| line.name == "loop fitting");
        line.map_or("none".into(), |line| line.value.clone())
    };
    for flags in [
        "--preset=fit -O0",
        "--preset=fit -Os",
        "--preset=ryujit -gcoff",
        "--preset=fit -fno-fit-loops",
        "--preset=ryujit -malign-loops=4",
    ] {
        assert_eq!(fitting(flags), "none", "{flags}");
    }
    assert!(fitting("-ffit-loops=32 -O0 --preset=fit").contains("32-byte"));
    assert!(!resolve(X86_64, "--preset=fit -O0").unwrap().changes_nothing());
    assert!(resolve(Alpha, "--preset=ryujit").is_err());
    assert!(
        resolve(X86_64, "-ffit-loops=6")
            .unwrap_err()
            .to_string()
            .ends_with("2^6 is -ffit-loops=64")
    );
}

#[test]
fn flags_resolve_as_documented() {
    for (arch, flags, expected) in [
        (X86_64, "", "- - -"),
        (Alpha, "", "32 16 16"),
        (X86_64, "--preset=gcc", "16 16,10+8 16,10+8"),
        (Aarch64, "--preset gcc", "16,11 - 8"),
        (Alpha, "--preset=gcc", "16 16 16"),
        (X86_64, "--preset=llvm", "16 - 16"),
        (Aarch64, "--preset=llvm", "- - -"),
        (Aarch64, "--preset=gcc-2.95", "32 16 16"),
        // The exceptions, and explicit flags beating them in either order.
        (Alpha, "-O0", "32 - -"),
        (Alpha, "-gcoff -g", "32 - -"),
        (Alpha, "-gecoff -gdwarf", "32 16 16"),
        (X86_64, "--preset=gcc -gcoff", "16 - -"),
        (Alpha, "-Os", "- - -"),
        (Alpha, "-malign-loops=3 -O0 -gcoff -malign-jumps=5", "32 32 8"),
        (X86_64, "-falign-functions=64 -Os --preset=llvm", "64 - -"),
        // One setting, many spellings: the last wins.
        (X86_64, "-malign-functions=6 -falign-functions=8", "8 - -"),
        (X86_64, "-falign-functions=8 -mllvm --align-all-functions=7", "128 - -"),
        (X86_64, "--preset=gcc -falign-loops=32 -fno-align-loops", "16 16,10+8 -"),
        // GCC's fields.
        (X86_64, "-falign-functions=24", "32,23+8 - -"),
        (X86_64, "-falign-functions=32:5", "32,4 - -"),
        (X86_64, "-falign-loops=64:7:32:3", "- - 64,6+32,2"),
        (X86_64, "-falign-loops=32:1 -falign-jumps=32:40", "- 32 32"),
        (X86_64, "-falign-loops -falign-jumps=0 -falign-functions=1", "- 16,10+8 16,10+8"),
        (Aarch64, "-falign-loops=32:16", "- - 32,15"),
        (Alpha, "-falign-loops=24 -falign-jumps=32:8", "32 32 32"),
        // LLVM's.
        (X86_64, "--preset=llvm -max-bytes-for-alignment=6", "16 - 16,6"),
        (X86_64, "--preset=llvm -prefalign=5", "- - 16"),
    ] {
        assert_eq!(summary(arch, flags), expected, "{arch} {flags}");
    }
}

#[test]
fn bad_values_name_the_flag_the_range_and_the_fix() {
    for (arch, flags, expected) in [
        (
            Alpha,
            "-malign-loops=16",
            "-malign-loops=16 is not between 2 and 6: it takes log2, so 16 bytes is -malign-loops=4",
        ),
        (Alpha, "-malign-jumps=7", "-malign-jumps=7 is not between 2 and 6"),
        (Alpha, "-malign-functions=1", "-malign-functions=1 is not between 2 and 6"),
        (Aarch64, "-malign-loops=-1", "-malign-loops=-1 is not between 2 and 12"),
        (X86_64, "-align-all-blocks=13", "-align-all-blocks=13 is not between 0 and 12"),
        (X86_64, "-falign-loops=8192", "-falign-loops=8192 is not between 0 and 4096 bytes"),
        (
            X86_64,
            "-falign-loops=1:2:3:4:5",
            "-falign-loops=1:2:3:4:5 has more than the four fields n:m:n2:m2",
        ),
        (
            X86_64,
            "-malign-loop=4",
            "-malign-loop=4 is not an alignment flag: did you mean -malign-loops?",
        ),
        (
            Alpha,
            "--preset=llvm",
            "--preset=llvm follows a compiler that has no alpha target: try --preset=gcc",
        ),
        (
            Aarch64,
            "--fill=cc",
            "--fill=cc is not whole aarch64 instructions: give 4, 8, 12 or 16 bytes, or --fill=trap",
        ),
    ] {
        assert_eq!(resolve(arch, flags).unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_host_gets_its_own_arguments_back() {
    let args = [
        "in.c",
        "-mllvm",
        "-inline-threshold=5",
        "-mllvm",
        "-align-all-blocks=4",
        "-fPIC",
        "--",
        "-O0",
    ];
    let (policy, rest) = Policy::from_args(args).unwrap();
    assert_eq!(rest, ["in.c", "-mllvm", "-inline-threshold=5", "-fPIC", "--", "-O0"]);
    assert_eq!(policy, "-align-all-blocks=4".parse().unwrap());
}

#[test]
fn the_hosts_level_applies_without_a_flag() {
    let rules =
        |flags: &str| flags.parse::<Policy>().unwrap().resolve(Alpha, OptLevel::None).unwrap();
    assert_eq!(rules("").requests().len(), 1);
    assert_eq!(rules("").notes().len(), 2);
    assert_eq!(rules("-O2").requests().len(), 3);
}

#[test]
fn only_explicit_flags_that_a_host_cannot_honour_warn() {
    let host = Host::named("the JIT");
    let notes = |flags| {
        resolve(X86_64, flags)
            .unwrap()
            .hosted_by(host)
            .map(|rules| rules.notes().iter().map(|note| note.is_unmet_request).collect::<Vec<_>>())
    };
    assert_eq!(notes(""), Ok(vec![]));
    assert_eq!(notes("-malign-functions=6"), Ok(vec![]));
    assert_eq!(notes("--preset=gcc --strict"), Ok(vec![]));
    assert_eq!(notes("-falign-functions=64:9"), Ok(vec![true]));
    assert!(matches!(notes("--fill=trap --strict"), Err(PolicyError::Unmet(_))));
}

#[test]
fn wasmtimes_boundary_is_a_default() {
    let boundary = |flags| {
        resolve(X86_64, flags).unwrap().hosted_by(Host::WASMTIME).unwrap().hosts_boundary().bytes()
    };
    for stands in ["", "--preset=fit", "--preset=gcc", "-fmin-function-alignment=8"] {
        assert_eq!(boundary(stands), 32, "{stands}");
    }
    for lowers in [
        "--preset=none",
        "--preset=size",
        "-malign-functions=4",
        "-prefalign=4",
        "-fno-align-functions",
    ] {
        assert_eq!(boundary(lowers), 1, "{lowers}");
    }
}
