#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")"

python mlp.py
