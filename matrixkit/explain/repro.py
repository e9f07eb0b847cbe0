"""Setting a recorded cell up to run again, and saying what is not as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from matrixkit.backends.registry import open_backends
from matrixkit.explain.likeness import is_same_failure
from matrixkit.explain.occasion import DEVICE_FACTS, Occasion, about_devices, occasion_in
from matrixkit.explain.restore import Restored, package_gaps
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.result import Outcome
from matrixkit.model.settings import Settings
from matrixkit.plan.alter import altered
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.selection import Criteria, Selection
from matrixkit.plan.validate import Validator
from matrixkit.prepare import hub
from matrixkit.run.options import Replay, RunOptions
from matrixkit.source.listing import Listing


def as_run(
    occasion: Occasion, restored: Restored, notes: Sequence[str], assignments: Sequence[str] = ()
) -> tuple[Selection, RunOptions]:
    cell = restored.cell
    selection = Selection(Criteria(assignments=tuple(assignments)), (cell,), (cell,), {})
    replay = Replay(occasion.run_id, restored.tree, restored.pins, tuple(notes))
    # A cell that is skipped for want of hardware would explain nothing.
    return selection, RunOptions(require_hardware=True, replay=replay)


def prepare_repro(
    project: ProjectContext, occasion: Occasion, restored: Restored, assignments: Sequence[str]
) -> tuple[Selection, RunOptions]:
    notes = [f"this is a repro of run {occasion.run_id}"]
    settings = restored.cell.settings
    if moved := moved_models(occasion):
        notes.append(f"altered: offline, to hold {', '.join(moved)} to the recorded revision")
        settings = structs.replace(settings, offline=True)
    source = Listing(project.root, tuple(file.path for file in restored.tree.files.files))
    validator = Validator(project.pools, source)
    cell = altered(structs.replace(restored.cell, settings=settings), assignments, validator)
    if name := occasion.masked_command(cell.settings):
        raise UsageError(
            f"the cell's {name} held a secret, so the record has *** in its place",
            f"give the command with --set {name}=..., and pass the secret through secrets",
        )
    notes += [f"altered: --set {assignment}" for assignment in assignments]
    notes += [
        f"differs here: {text}" for text in _host_differences(project, occasion, cell.settings)
    ]
    notes += [f"not restored: {gap}" for gap in restored.gaps]
    failed_in_setup = occasion.result.outcome.cause == "setup"
    if failed_in_setup:
        notes.append("not restored: package versions, as set-up failed before they were listed")
    selection, options = as_run(occasion, replace(restored, cell=cell), notes, assignments)
    # A snapshot from when the step still worked would pass over it.
    return selection, replace(options, fresh=failed_in_setup)


def compared_with_record(recorded: Occasion, outcome: Outcome, folder: Path) -> Iterator[str]:
    """Notes on a repro that ended so, and whose own record is in that folder."""
    if not outcome.status.judges_code:
        return
    found = occasion_in(folder, recorded.cell.id).packages
    yield from (f"not restored: {gap}" for gap in package_gaps(recorded.packages or {}, found))
    before = recorded.result.outcome
    was = before.status.value + (f" ({before.cause})" if before.cause else "")
    if (before.status.is_pass and outcome.status.is_pass) or is_same_failure(before, outcome):
        yield f"it ended as recorded: {was}"
    else:
        reason = f": {before.reason}" if before.reason else ""
        yield f"it ended otherwise than recorded, which was {was}{reason}"


def moved_models(occasion: Occasion) -> list[str]:
    """Online, the cell would ask the Hub for `main`, whatever had been fetched for it."""
    settings, moved = occasion.settings, []
    for model in () if settings.offline else settings.models:
        try:
            if (held := occasion.provenance.models.get(model.name)) and hub.resolve(model) != held:
                moved.append(model.name)
        except MachineError:
            moved.append(model.name)
    return moved


def _host_differences(
    project: ProjectContext, occasion: Occasion, settings: Settings
) -> Iterator[str]:
    if settings.tpu_vm:
        # The same type and version are requested again. There is no machine to ask before that.
        return
    recorded = occasion.host
    try:
        with open_backends(project, note=lambda _: None) as backends:
            hardware = backends.machine(settings).hardware
            needs, facts = hardware.resolve(settings), hardware.facts(settings)
    except MachineError as error:
        # Without devices, the run itself will say what is wrong with the machine.
        if count := recorded.get("device count"):
            yield (
                f"it ran on {count} × {recorded['device model']}; here it {error.problem}. "
                "To run it on less, use --set devices=N or --set accelerator=none"
            )
        return
    here = {**about_devices(needs.choices), **facts, "device count": str(needs.leased_count or "")}
    # Slurm picks the devices only once the job starts.
    unknown = {"machine", *(DEVICE_FACTS if settings.slurm else ())}
    for name, value in recorded.items():
        if name not in unknown and here.get(name) != value:
            yield f"{name} was {value}, and is {here.get(name) or 'none'}"
