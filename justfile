# List the tasks
default:
    @just --list

# Run the tests; those that lack a tool are ignored
test:
    cargo test --workspace

# Install the tools, lint, and run every test
ci:
    .ci/run

# Accept what the commands in tests/filetests print now
bless:
    CODEALIGN_BLESS=1 cargo test --workspace --test e2e filetests

# Build what the timed tasks run, so that none builds while it times
release:
    cargo build --release --workspace --bins --example pass

# Compile time and peak memory of the pass and the checker; takes policy flags and files
bench-pass *arguments: release
    target/release/examples/pass {{ arguments }}

# The presets and two loop flags on the built-in kernels
bench-kernels: release
    target/release/codealign bench --time 90 -p --preset=stock -p --preset=speed -p --preset=fit -p --preset=size \
        -p --preset=gcc -p --preset=llvm -p --preset=ryujit -p -ffit-loops -p -malign-loops=6

# The speed and fit presets, with and without a profile, against their peers on one Wasm program
bench-peers program profile *options: release
    target/release/codealign bench '{{ program }}' --time 60 -p --preset=stock \
        -p '--preset=speed -fprofile-use={{ profile }}' -p --preset=speed \
        -p '--preset=fit -fprofile-use={{ profile }}' -p --preset=fit -p '--preset=fit -fno-reorder-blocks' \
        -p --preset=size -p --preset=gcc -p --preset=llvm -p --preset=ryujit -p -malign-loops=6 {{ options }}

# How often bench raises a false alarm here, and how often it finds a 2% slowdown
calibrate *arguments: release
    scripts/calibrate.sh {{ arguments }}

# Run a folder of Cranelift's run tests: just runtests FOLDER aarch64 --preset=fit
runtests folder target *flags: release
    scripts/run-clif-folder.sh '{{ folder }}' {{ target }} {{ flags }}

# Hold 20,000 random modules and 2,400 random CLIF programs against stock
random scale='400':
    CODEALIGN_FUZZ_SCALE={{ scale }} cargo test --release --workspace --test seeded random_modules -- --nocapture
    CODEALIGN_FUZZ_SCALE={{ scale }} cargo test --release --workspace --test e2e under_pressure

# Fuzz flags, lifters, pass, cwasm, binaries, profiles or samples with coverage; needs cargo-fuzz
fuzz target seconds='60':
    cargo fuzz run {{ target }} --sanitizer none --debug-assertions --no-default-features \
        --features libfuzzer{{ if target =~ 'binaries|profiles|samples' { ',files' } else { '' } }} -- -max_total_time={{ seconds }} -timeout=10
