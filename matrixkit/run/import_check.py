"""Having a cell's own Python say, after the script, where the project's packages come from."""

from __future__ import annotations

import json
from dataclasses import asdict
from functools import cache
from importlib.resources import files

from matrixkit.model.settings import Settings
from matrixkit.prepare.recipe import Recipe
from matrixkit.run.project_packages import project_packages
from matrixkit.run.python_starts import python_starts
from matrixkit.run.source_index import source_index


def import_check(settings: Settings, recipe: Recipe) -> tuple[str, ...]:
    """The job's epilogue. Empty unless the source has a package and the cell may start Python."""
    source = source_index(recipe)
    starts = python_starts(settings, source)
    packages = project_packages(source) if starts else []
    if not packages:
        return ()
    request = {
        "packages": list(map(asdict, packages)),
        "starts": list(map(asdict, starts)),
        "has_partial_step": any(step.inputs for step in settings.setup),
    }
    # With -S, so that the probe sets its time limit before any .pth file can run.
    return ("-S", "-B", "-c", "import sys; exec(sys.argv[1])", _probe(), json.dumps(request))


@cache
def _probe() -> str:
    return files("matrixkit.run").joinpath("import_probe.py").read_text(encoding="utf-8")
