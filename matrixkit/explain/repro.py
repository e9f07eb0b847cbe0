"""Setting a recorded cell up to run again, and saying what is not as it was."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from matrixkit.backends.registry import open_backends
from matrixkit.explain.failure_matching import is_same_failure
from matrixkit.explain.recorded_cell import DEVICE_FACTS, RecordedCell, describe_devices
from matrixkit.explain.restore import Restored, package_gaps
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.result import Outcome
from matrixkit.model.settings import Settings
from matrixkit.model.text import some
from matrixkit.plan.alter import altered
from matrixkit.plan.needs import assignments_for_needs
from matrixkit.plan.project import ProjectContext
from matrixkit.plan.resolve import Validator
from matrixkit.plan.selection import Criteria, Selection
from matrixkit.prepare import hub
from matrixkit.run.options import Replay, RunOptions
from matrixkit.source.listing import Listing


def run_arguments(
    original: RecordedCell,
    restored: Restored,
    notes: Sequence[str],
    assignments: Sequence[str] = (),
    outputs: Mapping[str, Path] | None = None,
) -> tuple[Selection, RunOptions]:
    cells = (*restored.needs, restored.cell)
    only_needed = frozenset(cell.id for cell in restored.needs)
    criteria = Criteria(assignments=tuple(assignments))
    selection = Selection(criteria, cells, cells, {}, only_needed=only_needed)
    replay = Replay(original.run_id, restored.tree, restored.pins, tuple(notes), outputs or {})
    # A cell that is skipped for want of hardware would explain nothing.
    return selection, RunOptions(require_hardware=True, replay=replay)


def prepare_repro(
    project: ProjectContext,
    original: RecordedCell,
    restored: Restored,
    assignments: Sequence[str],
    outputs: Mapping[str, Path] | None,
) -> tuple[Selection, RunOptions]:
    """`outputs` are those that the cell's needs left in that run, if they are still here."""
    notes = [f"this is a repro of run {original.run_id}"]
    needed = some(original.cell.needs, 3)
    if outputs:
        notes.append(f"it gets the inputs that it had, from {needed}")
    elif restored.needs:
        notes.append(f"not restored: its inputs, which are not here; {needed} will run as recorded")
    elif original.cell.needs and not original.cell.never_starts:
        raise UsageError(
            f"the record has neither {needed} nor the outputs that {original.cell.id} needs",
            f"repeat the run that this one was a repro of: --from {original.record.plan.replay_of}",
        )
    if arguments := original.record.plan.arguments:
        notes.append(f"that run added the arguments {shlex.join(arguments)}, and so does this one")
    settings = restored.cell.settings
    if moved := moved_models(original):
        notes.append(f"altered: offline, to hold {', '.join(moved)} to the recorded revision")
        settings = structs.replace(settings, offline=True)
    source = Listing(project.root, tuple(file.path for file in restored.tree.files.files))
    validator = Validator(project.pools, source)
    cell = altered(structs.replace(restored.cell, settings=settings), assignments, validator)
    if name := original.masked_command(cell.settings):
        raise UsageError(
            f"the cell's {name} held a secret, so the record has *** in its place",
            f"give the command with --set {name}=..., and pass the secret through secrets",
        )
    if cell.settings.needs != cell.needs:
        raise UsageError("--set needs: a repro has the needs that were recorded", "use 'run'")
    needs = tuple(_altered_need(original, need, assignments, validator) for need in restored.needs)
    notes += [f"altered: --set {assignment}" for assignment in assignments]
    for difference in _host_differences(project, original, cell.settings):
        notes.append(f"differs here: {difference}")
    notes += [f"not restored: {gap}" for gap in restored.gaps]
    failed_in_setup = original.result.outcome.cause == "setup"
    if failed_in_setup:
        notes.append("not restored: package versions, as set-up failed before they were listed")
    restored = replace(restored, cell=cell, needs=needs)
    selection, options = run_arguments(original, restored, notes, assignments, outputs)
    # A snapshot from when the step still worked would pass over it.
    return selection, replace(options, fresh=failed_in_setup)


def _altered_need(
    original: RecordedCell, need: Cell, assignments: Sequence[str], validator: Validator
) -> Cell:
    if name := original.needs[need.id].masked_command(need.settings):
        raise UsageError(
            f"the {name} of {need.id} held a secret, so the record has *** in its place",
            "pass the secret through secrets, and run the cells again",
        )
    return altered(need, assignments_for_needs(assignments), validator)


def compared_with_record(recorded: RecordedCell, outcome: Outcome, folder: Path) -> Iterator[str]:
    """Yield notes that compare a repro, whose own record is in `folder`, with the original."""
    if not outcome.status.judges_code:
        return
    found = RecordedCell.read(folder, recorded.cell.id).packages
    yield from (f"not restored: {gap}" for gap in package_gaps(recorded.packages or {}, found))
    before = recorded.result.outcome
    was = before.status.value + (f" ({before.cause})" if before.cause else "")
    if (before.status.is_pass and outcome.status.is_pass) or is_same_failure(before, outcome):
        yield f"it ended as recorded: {was}"
    else:
        reason = f": {before.reason}" if before.reason else ""
        yield f"it ended otherwise than recorded, which was {was}{reason}"


def moved_models(original: RecordedCell) -> list[str]:
    """Name the models that the cell, if online, might get in another revision than recorded."""
    if original.settings.offline:
        return []
    moved = []
    for model in original.settings.models:
        recorded = original.provenance.models.get(model.name)
        try:
            if recorded and hub.resolve(model) != recorded:
                moved.append(model.name)
        except MachineError:
            moved.append(model.name)
    return moved


def _host_differences(
    project: ProjectContext, original: RecordedCell, settings: Settings
) -> Iterator[str]:
    if settings.tpu_vm:
        # The same type and version are requested again. There is no machine to ask before that.
        return
    recorded = original.host
    try:
        with open_backends(project, note=lambda _: None) as backends:
            machine = backends.machine(settings)
            needs, facts = machine.resolve(settings), machine.facts(settings)
    except MachineError as error:
        # Without devices, the run itself will say what is wrong with the machine.
        if count := recorded.get("device count"):
            yield (
                f"it ran on {count} × {recorded['device model']}; here it {error.problem}. "
                "To run it on less, use --set devices=N or --set accelerator=none"
            )
        return
    here = {
        **describe_devices(needs.choices),
        **facts,
        "device count": str(needs.leased_count or ""),
    }
    # A cluster picks the devices only once the job starts.
    unknown = {"machine", *(DEVICE_FACTS if settings.slurm or settings.kubernetes else ())}
    for name, value in recorded.items():
        if name not in unknown and here.get(name) != value:
            yield f"{name} was {value}, and is {here.get(name) or 'none'}"
