"""Having a cell with `packages` list its environments as it ends."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from matrixkit.executors.python_hooks import PTH_NAME, hook_files
from matrixkit.model.package_notes import PYTHONS
from matrixkit.model.settings import Settings


def with_version_check(settings: Settings, epilogue: tuple[str, ...]) -> tuple[str, ...]:
    """Return the job's epilogue, which goes on to run the given one."""
    if not any(settings.packages):
        return epilogue
    describing = hook_files("environments")["matrixkit_environment.py"]
    loader = ("-S", "-B", "-c", "import sys; exec(sys.argv[1])")
    return (*loader, _probe(), describing, PYTHONS, PTH_NAME, *epilogue)


@cache
def _probe() -> str:
    return files("matrixkit.run").joinpath("environment_probe.py").read_text(encoding="utf-8")
