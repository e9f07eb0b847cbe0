"""`matrixkit cancel`. `cli/cancel_request.py` has the run's side."""

from __future__ import annotations

import os
import sys
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from matrixkit.agent import identity
from matrixkit.agent.files import write_atomically
from matrixkit.backends.lock_folder import machine_entries
from matrixkit.cli.process import print_error
from matrixkit.cli.runs import Runs
from matrixkit.model.errors import ExitCode, MatrixkitError, UsageError
from matrixkit.model.text import counted, plain, some
from matrixkit.plan.project import config_path
from matrixkit.record.progress import CANCEL_FILE, Owner, Progress, is_held
from matrixkit.record.record import read_plan, read_record
from matrixkit.record.store import LATEST, ids_matching
from matrixkit.report import wording

_STOP_SECONDS = 60.0
# Once its record is finished, a run still gives up its leases, connections and rented machines.
_EXIT_SECONDS = 15.0
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class _LiveRun:
    id: str
    folder: Path
    # From the ledger, for a record that only its owner can read.
    who: str = "another user"


def cancel(args: Namespace) -> int:
    if args.all and args.run is not None:
        raise UsageError("--all and RUN both say what to cancel", "keep one")
    if args.run in (None, LATEST):
        Runs(Path.cwd(), args.config).wait_for_starting_run()
    runs = _of_project(args) if args.run is None else _named(args)
    if not runs and not args.all:
        raise UsageError("no run of this project is live", "'matrixkit status' shows all others")
    if len(runs) > 1 and args.run is None and not args.all:
        raise UsageError(
            f"{counted(len(runs), 'run')} are live: {some([run.id for run in runs], 8)}",
            f"name one, as in 'matrixkit cancel {runs[-1].id[-6:]}', or add --all",
        )
    statuses = [int(ExitCode.GREEN)]
    # All are asked first, or one would start a cell on the devices that another gives up.
    asked = {}
    for run in runs:
        try:
            asked[run] = _ask_to_stop(run)
        except MatrixkitError as error:
            statuses.append(print_error(error))
    for run, owner in asked.items():
        try:
            _wait_until_gone(run, owner)
        except MatrixkitError as error:
            statuses.append(print_error(error))
        else:
            if not args.quiet:
                print(plain(_ending(run)))
    return max(statuses)


def _of_project(args: Namespace) -> list[_LiveRun]:
    """Find its live runs. Those of `blame` are not among its records, but in the ledger."""
    root = str(config_path(args.config).parent)
    found = _live_among(Runs(Path.cwd(), args.config).all_folders())
    found += _on_this_machine(root)
    return sorted({run.id: run for run in found}.values(), key=lambda run: run.id)


def _named(args: Namespace) -> list[_LiveRun]:
    try:
        folders = Runs(Path.cwd(), args.config).newest_first(args.run)
    except UsageError:
        # `status` also shows the runs of other checkouts.
        others = {run.id: run for run in _on_this_machine(None)}
        matches = ids_matching(args.run, others) if args.run not in ("", LATEST) else []
        if len(matches) != 1:
            raise
        return [others[matches[0]]]
    if live := _live_among(folders):
        return live
    run = "the latest run" if args.run == LATEST else f"the run {args.run}"
    raise UsageError(f"{run} has ended already", "'matrixkit runs' shows what is live")


def _live_among(folders: list[Path]) -> list[_LiveRun]:
    plans = {folder: read_plan(folder) for folder in folders if is_held(folder)}
    return [_LiveRun(plan.run_id, folder) for folder, plan in plans.items() if plan]


def _on_this_machine(checkout: str | None) -> list[_LiveRun]:
    found = []
    with suppress(MatrixkitError):
        for entry in machine_entries():
            if not entry.record or checkout not in (None, entry.checkout) or entry.has_ended:
                continue
            if is_held(Path(entry.record)) or not os.access(entry.record, os.R_OK):
                found.append(_LiveRun(entry.run, Path(entry.record), entry.who))
    return found


def _ask_to_stop(run: _LiveRun) -> Owner | None:
    owner = Progress(run.folder).refresh().owner
    if owner is None and is_held(run.folder):
        raise MatrixkitError(
            f"the run {run.id} takes no request: an earlier release of matrixkit started it",
            "press Ctrl-C in its terminal",
        )
    try:
        write_atomically(run.folder / CANCEL_FILE, identity.user_name().encode(errors="replace"))
    except PermissionError:
        raise MatrixkitError(
            f"you may not stop the run {run.id}: it belongs to {owner.user if owner else run.who}",
            "ask that user to cancel it, or use sudo",
        ) from None
    except OSError as error:
        # On a full disk, only the signal is left.
        if not (owner and identity.interrupt(owner.identity)):
            raise MatrixkitError(
                f"cannot ask the run {run.id} to stop: {error.strerror}",
                "press Ctrl-C in its terminal",
            ) from None
    return owner


def _wait_until_gone(run: _LiveRun, owner: Owner | None) -> None:
    if sys.stderr.isatty():
        print(f"stopping run {run.id}…", file=sys.stderr)
    deadline = time.monotonic() + _STOP_SECONDS
    while is_held(run.folder):
        if time.monotonic() > deadline:
            raise MatrixkitError(
                f"the run {run.id} was asked to stop, but is still live after a minute",
                "if it is suspended, resume it with fg in its terminal, and it will stop",
            )
        if owner:
            identity.resume(owner.identity)
        time.sleep(_POLL_SECONDS)
    deadline = time.monotonic() + _EXIT_SECONDS
    while owner and identity.live_pid(owner.identity) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _ending(run: _LiveRun) -> str:
    try:
        record = read_record(run.folder)
    except UsageError:
        # As after --shell, which leaves no record.
        return f"cancelled run {run.id}"
    if record.end and not record.end.interrupted:
        return f"run {run.id} ended by itself first  {wording.totals(record)}"
    return f"cancelled run {run.id}  {wording.totals(record)}"
