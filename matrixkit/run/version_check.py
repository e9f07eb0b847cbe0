"""Having a cell with `packages` list its environments as it ends."""

from __future__ import annotations

from matrixkit.executors.python_hooks import PTH_NAME, hook_files
from matrixkit.model.package_notes import PYTHONS
from matrixkit.model.settings import Settings
from matrixkit.run.probes import probe_arguments


def with_version_check(settings: Settings, epilogue: tuple[str, ...]) -> tuple[str, ...]:
    """Return the job's epilogue, which goes on to run the given one."""
    if not any(settings.packages):
        return epilogue
    describing = hook_files("environments")["matrixkit_environment.py"]
    return (*probe_arguments("environment_probe.py"), describing, PYTHONS, PTH_NAME, *epilogue)
