"""`matrixkit lock`."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from functools import partial

from matrixkit.cli.messages import print_error
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import counted, plain, some
from matrixkit.plan.project import load_project

SUMMARY = "pin image tags and model revisions in matrixkit.lock"
_MOST_NAMED = 20


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--update",
        nargs="*",
        metavar="NAME",
        help="move these pins to what is current; with no name, all",
    )


def lock(args: Namespace) -> int:
    from matrixkit.prepare.locking import LOCAL, Locker

    pins = Locker(load_project(args.config), partial(print, file=sys.stderr)).lock(args.update)
    for pin in pins:
        if pin.error:
            print_error(pin.error)
        elif pin.after is None:
            print(plain(f"dropped {pin.name}, which no cell uses"))
        elif pin.after == LOCAL:
            print(plain(f"{pin.name} is local only: no registry has it, so it has no pin"))
        elif pin.before == pin.after:
            print(plain(f"kept {pin.name} at {pin.after}"))
        else:
            verb = f"moved {pin.name} from {pin.before}" if pin.before else f"pinned {pin.name}"
            cells = f"{counted(len(pin.cells), 'cell')}: {some(pin.cells, _MOST_NAMED)}"
            print(plain(f"{verb} to {pin.after}\n  {cells}"))
    if not pins:
        print("the config names no image tag or model revision that could move")
    return ExitCode.NO_VERDICT if any(pin.error for pin in pins) else ExitCode.GREEN
