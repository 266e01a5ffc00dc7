#!/usr/bin/env bash
# Unpacks PyPI's wheels of Wasmtime, which the tests use as hosts that are not ours.
# Usage: install-wheels.sh [FOLDER]. The tests look in $CODEALIGN_WHEELS, or else in target/wheels.
set -euo pipefail
folder=${1:-${CODEALIGN_WHEELS:-$(dirname "$0")/../target/wheels}}

install() {
    local name=$1 version=$2 platform=$3
    [[ -d $folder/$name/wasmtime ]] ||
        python3 -m pip install --quiet --disable-pip-version-check --root-user-action=ignore --no-deps \
            --only-binary :all: --platform "$platform" --target "$folder/$name" "wasmtime==$version"
}

for release in 36 40 45 51; do
    install "$release" "$release.0.0" manylinux1_x86_64
done
for release in 36 51; do
    install "aarch64-$release" "$release.0.0" manylinux2014_aarch64
done
