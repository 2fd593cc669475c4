#!/usr/bin/env bash
# Pins what the images install. Needs uv. Pins that still fit stay, unless --upgrade is given.
set -euo pipefail
cd "$(dirname "$0")/../.."
folder=deploy/requirements

pin() {
    uv pip compile --quiet --no-annotate --custom-compile-command "bash $folder/pin.sh" \
        --python-version 3.11 --python-platform x86_64-manylinux_2_36 \
        --output-file "$folder/$1.txt" "${@:2}"
}

pin build "$@" - <<<$'scikit-build-core\ncmake\nninja'
pin serve "$@" pyproject.toml --extra grpc --extra traces
pin cuda "$@" pyproject.toml --extra grpc --extra traces --group gpu --no-emit-package onnxruntime
# PyPI's torch brings gigabytes of CUDA. The Dockerfile takes the CPU build, which needs only these.
pin train "$@" pyproject.toml --extra train --excludes <(echo torch) - \
    <<<$'filelock\nfsspec\njinja2\nnetworkx\nsetuptools\nsympy'
