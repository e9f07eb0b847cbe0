"""Running one of this package's programs with a cell's own Python."""

from __future__ import annotations

from functools import cache
from importlib.resources import files


@cache
def probe_arguments(file_name: str) -> tuple[str, ...]:
    program = files("matrixkit.run").joinpath(file_name).read_text(encoding="utf-8")
    # With -S, so that the probe sets its time limit before any .pth file can run.
    return ("-S", "-B", "-c", "import sys; exec(sys.argv[1])", program)
