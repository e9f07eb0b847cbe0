#!/usr/bin/env bash
# Train on gradients that are summed over micro-batches.
set -euo pipefail

python "$(dirname "$0")/../finetune.py" --micro-batches 2 "$@"
