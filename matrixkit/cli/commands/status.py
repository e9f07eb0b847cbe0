"""`matrixkit status`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping

from matrixkit.backends.occupancy import occupancy
from matrixkit.cli.process import print_warning
from matrixkit.config.file import load_config
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.settings import Pool
from matrixkit.plan.project import config_path
from matrixkit.report import data, machine_status
from matrixkit.report.terminal import show


def status(args: Namespace) -> int:
    found = occupancy(_pools(args.config))
    for warning in dict.fromkeys(found.warnings):
        print_warning(warning)
    if args.json:
        print(data.as_json(machine_status.as_data(found)))
    else:
        show(machine_status.lines(found))
    return ExitCode.GREEN


def _pools(config: str | None) -> Mapping[str, Pool]:
    """The machine can be asked outside a project, and beside a config that is being edited."""
    try:
        path = config_path(config)
    except UsageError:
        return {}
    try:
        return load_config(path).accelerators
    except UsageError as error:
        if config:
            raise
        print_warning(f"this project's accelerators are left out: {error.problem}")
        return {}
