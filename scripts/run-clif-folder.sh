#!/usr/bin/env bash
# Runs every .clif file under a folder that has `test run` and a matching `target` line.
# Prints each file that fails, is refused or has a skipped function, then the totals. Any of
# those fails the script, but for the files that docs/results.md explains.
#
# usage: run-clif-folder.sh FOLDER x86_64|aarch64|alpha [POLICY FLAGS...]
set -euo pipefail

folder=$1 target=$2
shift 2
export CODEALIGN=${CODEALIGN:-target/release/codealign}

run_one() {
    local file=$1 output status=0
    shift
    output=$("$CODEALIGN" run "$file" "$@" 2>&1) || status=$?
    case $status in
        0) echo "passed $(tail -n 1 <<<"$output" | cut -d ' ' -f 1)" ;;
        1) echo "failed $file: $(grep -m 1 FAILED <<<"$output"); $(tail -n 1 <<<"$output")" ;;
        *) echo "refused $(tail -n 1 <<<"$output")" ;;
    esac
    if grep -q 'left unaligned' <<<"$output"; then
        echo "skipped $file: $(grep -m 1 'left unaligned' <<<"$output")"
    fi
}
export -f run_one

# Cranelift has no Alpha, so no file names it; there, try all that some 64-bit target runs.
wanted=$target
[[ $target == alpha ]] && wanted='(x86_64|aarch64)'

grep -rlZ --include='*.clif' '^test run' "$folder" |
    xargs -0 grep -lZE "^target $wanted" |
    xargs -0 -P "$(nproc)" -I {} bash -c 'run_one "$@"' _ {} --target "$target" "$@" |
    sort |
    awk '{ count[$1]++ }
         $1 == "passed" { lines += $2; next }
         $1 != "failed" && !/(bb-padding|long-jump|throw|issue-12696)\.clif|lacks a feature/ { unexpected++ }
         { print }
         END {
             printf "%d files passed (%d lines), %d failed, %d refused, %d with a skipped function\n",
                 count["passed"], lines, count["failed"], count["refused"], count["skipped"]
             exit count["failed"] > 0 || count["passed"] == 0 || unexpected > 0
         }'
