"""`matrixkit lock` and `clean`."""

from __future__ import annotations

import sys
from argparse import Namespace

from matrixkit.cli.process import print_error
from matrixkit.model.errors import ExitCode
from matrixkit.model.text import counted, plain, some
from matrixkit.plan.project import load_project
from matrixkit.prepare.locking import LOCAL, Locker
from matrixkit.run.clean import clean as clean_project

_MOST_NAMED = 20


def lock(args: Namespace) -> int:
    pins = Locker(load_project(args.config), _note).lock(args.update)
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


def clean(args: Namespace) -> int:
    project = load_project(args.config)
    found = False
    for thing in clean_project(project, _note, everything=args.all, dry_run=args.dry_run):
        found = True
        print(f"{'would remove' if args.dry_run else 'removed'} {thing}")
    if not found:
        print("nothing to remove")
    return ExitCode.GREEN


def _note(text: str) -> None:
    print(text, file=sys.stderr)
