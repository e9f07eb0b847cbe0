"""`matrixkit schema`."""

from __future__ import annotations

import json
from argparse import Namespace

from matrixkit.model.errors import ExitCode

SUMMARY = "print the JSON Schema with which an editor checks and completes matrixkit.yaml"


def print_schema(_: Namespace) -> int:
    from matrixkit.config.schema import schema

    print(json.dumps(schema(), indent=1))
    return ExitCode.GREEN
