"""Showing the config's warnings, for commands that start no run. A run notes them itself."""

from __future__ import annotations

import sys

from matrixkit.model.text import one_line
from matrixkit.plan.project import Project


def print_warnings(project: Project) -> None:
    for warning in project.warnings:
        print(f"warning: {one_line(warning, 1000)}", file=sys.stderr)
