#!/usr/bin/env bash
# Train low-rank adapters on a frozen model.
set -euo pipefail

python "$(dirname "$0")/../finetune.py" --lora-rank 8 "$@"
