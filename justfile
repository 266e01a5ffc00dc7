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

# The presets and the GCC and LLVM flags on the built-in kernels
bench-kernels: release
    target/release/codealign bench --time 150 -p --preset=stock -p --preset=fit -p --preset=size \
        -p --preset=gcc -p --preset=gcc-2.95 -p --preset=llvm -p --preset=ryujit -p -ffit-loops \
        -p -malign-loops=6 -p -falign-loops=32 -p -falign-functions=64 \
        -p -align-all-nofallthru-blocks=5 -p -align-all-blocks=4 -p -mbranches-within-32B-boundaries

# The fit preset against its peers, each with and without short branches, on Wasm files
bench-peers +files: release
    target/release/codealign bench {{ files }} --time 900 -p --preset=stock -p --preset=fit -p --preset=size \
        -p --preset=gcc -p '--preset=gcc -mshort-branches' -p --preset=llvm -p '--preset=llvm -mshort-branches' \
        -p --preset=ryujit -p '--preset=ryujit -mshort-branches' \
        -p -malign-loops=6 -p '-malign-loops=6 -mshort-branches'

# How often bench raises a false alarm here, and how often it finds a 2% slowdown
calibrate: release
    scripts/calibrate.sh

# Run a folder of Cranelift's run tests: just runtests FOLDER aarch64 --preset=fit
runtests folder target *flags: release
    scripts/run-clif-folder.sh '{{ folder }}' {{ target }} {{ flags }}

# Fuzz flags, lifters, pass, binaries or samples with coverage; needs cargo-fuzz
fuzz target seconds='60':
    cargo fuzz run {{ target }} --sanitizer none --debug-assertions --no-default-features \
        --features libfuzzer{{ if target =~ 'binaries|samples' { ',files' } else { '' } }} -- -max_total_time={{ seconds }} -timeout=10
