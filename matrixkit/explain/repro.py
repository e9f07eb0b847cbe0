"""Setting a recorded cell up to run again, and saying what is not as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from matrixkit.explain.occasion import Occasion, about_devices
from matrixkit.explain.restore import Restored
from matrixkit.machines.local import LocalMachine
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.plan.alter import altered
from matrixkit.plan.project import Home
from matrixkit.plan.selection import Criteria, Selection
from matrixkit.prepare import hub
from matrixkit.run.options import Replay, RunOptions


def as_run(
    occasion: Occasion, restored: Restored, notes: Sequence[str], assignments: Sequence[str] = ()
) -> tuple[Selection, RunOptions]:
    cell = restored.cell
    selection = Selection(Criteria(assignments=tuple(assignments)), (cell,), (cell,), {})
    replay = Replay(occasion.run_id, restored.tree, restored.pins, tuple(notes))
    # A cell that is skipped for want of hardware would explain nothing.
    return selection, RunOptions(require_hardware=True, replay=replay)


def prepare_repro(
    home: Home, occasion: Occasion, restored: Restored, assignments: Sequence[str]
) -> tuple[Selection, RunOptions]:
    notes = [f"as in run {occasion.run_id}"]
    settings = restored.cell.settings
    if not settings.offline and (moved := list(_moved_models(occasion.settings, settings))):
        notes.append(f"altered: offline, to hold {', '.join(moved)} to the recorded revision")
        settings = structs.replace(settings, offline=True)
    cell = altered(structs.replace(restored.cell, settings=settings), assignments)
    notes += [f"altered: --set {assignment}" for assignment in assignments]
    notes += [f"differs here: {text}" for text in _host_differences(home, occasion, cell.settings)]
    notes += [f"not restored: {gap}" for gap in restored.gaps]
    return as_run(occasion, replace(restored, cell=cell), notes, assignments)


def _moved_models(written: Settings, restored: Settings) -> Iterator[str]:
    """Online, the cell would ask the Hub for `main`, whatever had been fetched for it."""
    for named, held in zip(written.models, restored.models, strict=True):
        try:
            if hub.resolve(named) != held.revision:
                yield named.name
        except MachineError:
            yield named.name


def _host_differences(home: Home, occasion: Occasion, settings: Settings) -> Iterator[str]:
    machine = LocalMachine(home.pools)
    recorded = occasion.host
    try:
        needs = machine.needs(settings)
    except MachineError as error:
        had = f"{recorded.get('device count', 'some')} × {recorded.get('device model', 'device')}"
        yield (
            f"it ran on {had}; here it {error.problem}. "
            "To run it on less, use --set devices=N or --set accelerator=none"
        )
        return
    here = {**about_devices(needs.choices), **machine.facts(settings)}
    here["device count"] = str(needs.leased_count)
    for name, value in recorded.items():
        if name != "machine" and here.get(name) != value:
            yield f"{name} was {value}, and is {here.get(name) or 'none'}"
