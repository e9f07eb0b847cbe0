#!/usr/bin/env bash
# Train every weight.
set -euo pipefail

python "$(dirname "$0")/../finetune.py" "$@"
