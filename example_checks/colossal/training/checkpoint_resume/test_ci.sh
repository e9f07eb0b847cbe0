#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"

folder=${MATRIXKIT_ARTIFACTS:-}
if [[ -z $folder ]]; then
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
fi

# Two processes, so that only the file can carry the state across.
python train.py save "$folder/checkpoint.safetensors"
python train.py resume "$folder/checkpoint.safetensors"
