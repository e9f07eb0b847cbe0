"""`matrixkit init`."""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from pathlib import Path

from matrixkit.cli.commands.check import review_today, tally
from matrixkit.cli.process import program
from matrixkit.init.draft import Draft
from matrixkit.init.first_config import config_for, write_config
from matrixkit.init.noxfile import register_in_noxfile
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.text import counted, one_line
from matrixkit.plan.patterns import session_name
from matrixkit.plan.project import Project, config_path, load_project


def init(args: Namespace) -> int:
    path = config_path(args.config or config_for(Path.cwd()))
    shown = os.path.relpath(path)
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}", "create it, or correct --config")
    try:
        is_new = not os.path.lexists(path)
        draft = write_config(path) if is_new else Draft()
        for feature in draft.found:
            print(one_line(f"found {feature}"))
        project = load_project(path)
        cells = counted(len(project.cells), "cell")
        print(one_line(f"{'wrote' if is_new else 'kept'} {shown}, with {cells}"))
        noxfile = register_in_noxfile(path)
    except OSError as error:
        raise UsageError(
            f"cannot write {error.filename or shown}: {error.strerror}",
            "correct that, and run init again",
        ) from None
    print(noxfile.message)
    if draft.left:
        print("\nLeft for you:")
    for edit in draft.left:
        print(f"  - {one_line(edit, 500)}")
    _print_next_steps(project, args.config, noxfile.is_ready and path.parent == Path.cwd())
    return ExitCode.GREEN


def _print_next_steps(project: Project, config: str | None, has_nox: bool) -> None:
    matrixkit = shlex.join(program("matrixkit"))
    option = f" --config {shlex.quote(config)}" if config else ""
    suite = project.config.suites[0].name
    pattern = suite if suite in project.cells else f"{suite}/*"
    run = f"{matrixkit} run{option} {shlex.quote(pattern)}"
    findings = tally(review_today(project, project.cells), len(project.cells))
    steps = {
        f"{matrixkit} list{option}": "the cells",
        f"{matrixkit} check{option}": findings,
        run: "run them, with one summary",
    }
    if has_nox:
        steps[shlex.join([*program("nox"), "-s", session_name(pattern)])] = "the same through Nox"
    first = next(iter(project.cells.values()), None)
    if first and first.settings.accelerator and "host" in project.config.runtimes:
        steps[f"{run} --runtime host"] = "the same on CPUs, with no container"
    width = max(map(len, steps))
    print("\nNext:")
    for command, remark in steps.items():
        print(f"  {command:{width}}  # {remark}")
