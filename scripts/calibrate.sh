#!/usr/bin/env bash
# Shows how far `bench` can be trusted on this machine: how often it gives a verdict on equal
# code, how often it finds a 2% slowdown, and whether repeated runs of a real effect agree within
# their intervals. Every other run has a busy process beside it.
#
# usage: calibrate.sh [RUNS [SECONDS]]
set -euo pipefail

runs=${1:-40} seconds=${2:-5}
codealign=${CODEALIGN:-target/release/codealign}

# Prints the CSV rows of one run, each with the run's number in front.
run_once() (
    local number=$1
    shift
    if ((number % 2)); then
        yes >/dev/null &
        trap 'kill $!' EXIT
    fi
    "$codealign" bench --time "$seconds" --format csv "$@" | sed "1d; s/^/$number,/"
)
equal=(-p '' -p '' --time-identical)

for ((number = 0; number < runs; number++)); do run_once "$number" "${equal[@]}"; done |
    awk -F, -v runs="$runs" '
        $7 == "faster" || $7 == "slower" { alarmed[$1] }
        END { printf "equal code: %d of %d runs gave a faster or slower verdict\n", length(alarmed), runs }'

for ((number = 0; number < runs / 2; number++)); do run_once "$number" "${equal[@]}" --handicap 2; done |
    awk -F, '
        $3 == "control" { next }
        { kind = ($2 == "[geomean]"); all[kind]++; found[kind] += ($7 == "slower") }
        END {
            printf "2%% slower: found in %d of %d geomeans, and %d of %d single kernels\n",
                found[1], all[1], found[0], all[0]
        }'

for ((number = 0; number < runs / 2; number++)); do run_once "$number" --kernel sieve --kernel interpreter; done |
    awk -F, '
        $3 == "control" { next }
        { kernel[NR] = $2; low[NR] = $5; high[NR] = $6; sum[$2] += log($4); count[$2]++ }
        END {
            for (row in kernel) {
                mean = exp(sum[kernel[row]] / count[kernel[row]])
                held += (low[row] <= mean && mean <= high[row])
            }
            printf "a real effect: %d of %d intervals held the mean of all runs\n", held, length(kernel)
        }'
