"""Making recorded values the golden ones: which can be taken, and what each file then holds."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matrixkit.agent.files import write_atomically
from matrixkit.agent.masking import MASK
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.judge.golden_file import GoldenError, GoldenFile, check_size
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.result import Status
from matrixkit.model.text import one_line
from matrixkit.model.tolerance import Tolerance, exact
from matrixkit.record.curves import Curve, read_curves

_RUN_AGAIN = "run it again, or name another run with --from"


@dataclass(frozen=True)
class Offer:
    """One cell's values for one metric."""

    recorded: RecordedCell
    name: str
    values: list[float]
    tolerance: Tolerance
    # The golden values as its run found them.
    compared_with: list[float]


@dataclass(frozen=True)
class Change:
    offer: Offer
    # Empty if the file had none that could be used.
    before: list[float]


@dataclass(frozen=True)
class Update:
    # From the project root, with links followed.
    path: str
    changes: list[Change]
    content: bytes

    def write(self, root: Path) -> None:
        try:
            (root / self.path).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(root / self.path, self.content)
        except OSError as error:
            problem = f"cannot write {self.path}: {error.strerror}"
            raise MatrixkitError(problem, "make its folder writable, or free some space") from None


@dataclass
class Acceptance:
    updates: list[Update] = field(default_factory=list)
    # The files that hold the recorded values already.
    unchanged: list[str] = field(default_factory=list)
    refusals: list[MatrixkitError] = field(default_factory=list)


def plan_acceptance(cells: Iterable[RecordedCell], root: Path, latest: str | None) -> Acceptance:
    """The cells have golden metrics. No run but `latest`, if given, may undo an edit to a file."""
    plan = Acceptance()
    by_file: dict[str, list[RecordedCell]] = defaultdict(list)
    for recorded in cells:
        try:
            _require_result(recorded)
            by_file[_target(recorded, root)].append(recorded)
        except MatrixkitError as error:
            plan.refusals.append(error)
    for path, sharing in by_file.items():
        offers = []
        for recorded in sharing:
            try:
                offers += _offers(recorded)
            except MatrixkitError as error:
                plan.refusals.append(error)
        try:
            if offers and (update := _update(path, offers, root, latest)):
                plan.updates.append(update)
            elif offers:
                plan.unchanged.append(path)
        except MatrixkitError as error:
            plan.refusals.append(error)
    return plan


def run_of(recorded: RecordedCell) -> str:
    """Among merged shards, each cell has the id of its own."""
    return recorded.result.run_id or recorded.run_id


def _refusal(recorded: RecordedCell, why: str, fix: str) -> MatrixkitError:
    return MatrixkitError(one_line(f"{recorded.cell.id} is not accepted: {why}", 800), fix)


def _failure(recorded: RecordedCell) -> MatrixkitError:
    outcome = recorded.result.outcome
    cause = f", with the cause {outcome.cause}" if outcome.cause else ""
    why = f"its status in run {run_of(recorded)} is {outcome.status.value}{cause}"
    if outcome.cause == "needs":
        return _refusal(recorded, f"{why}: {outcome.reason}", "mend that cell, and run both again")
    if not outcome.status.is_red:
        return _refusal(recorded, why, _RUN_AGAIN)
    fix = "only golden values may be off; mend what else is wrong, and run it again"
    return _refusal(recorded, f"{why}: {outcome.reason}", fix)


def _require_result(recorded: RecordedCell) -> None:
    """The curve of a cell that crashed or was stopped is cut short."""
    outcome = recorded.result.outcome
    is_off = outcome.status is Status.FAILED and outcome.cause == "metric"
    if not (outcome.status.is_pass or is_off):
        raise _failure(recorded)


def _target(recorded: RecordedCell, root: Path) -> str:
    """Find the file to write. A record can come from anywhere, so it may name any path."""
    named = recorded.settings.golden or ""
    if recorded.settings.repo:
        why = f"its golden file {named} is in another repository"
        raise _refusal(recorded, why, "write the values there; the JSON report has them, as curves")
    if MASK.decode() in " ".join([named, *recorded.settings.golden_metrics]):
        why = "the name of its golden file or of a metric holds a secret, which the record masks"
        raise _refusal(recorded, why, "rename it")
    if named.isprintable():
        target = Path(os.path.realpath(root / named))
        if target != root and target.is_relative_to(root):
            inside = target.relative_to(root).as_posix()
            if ".git" not in inside.lower().split("/"):
                return inside
    why = f"its golden file {named} is outside the project's source"
    raise _refusal(recorded, why, "keep the file itself in the project, not a link to it")


def _offers(recorded: RecordedCell) -> list[Offer]:
    attempt = recorded.result.deciding_attempt
    stored = read_curves(recorded.record.file(attempt.curves)) if attempt else None
    if stored and not stored.acceptable:
        raise _failure(recorded)
    curves = stored.curves if stored else {}
    return [_offer(recorded, name, curves.get(name)) for name in recorded.settings.golden_metrics]


def _offer(recorded: RecordedCell, name: str, curve: Curve | None) -> Offer:
    if curve is None or not curve.tolerance or not 0 < curve.points == len(curve.values):
        why = f"this copy of run {run_of(recorded)} lacks the points of the metric {name}"
        raise _refusal(recorded, why, "name the run's whole record with --from, or run it again")
    values = [value for value in curve.values if value is not None]
    if len(values) < curve.points:
        point = curve.values.index(None) + 1
        why = f"point {point} of the metric {name} holds a secret, and was not recorded"
        raise _refusal(recorded, why, "give the cell no secret that is part of a number")
    return Offer(recorded, name, values, curve.limit, curve.golden)


def _update(path: str, offers: Sequence[Offer], root: Path, latest: str | None) -> Update | None:
    file = _read(path, root)
    by_name: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers:
        by_name[offer.name].append(offer)
    changes = []
    for name, rivals in by_name.items():
        file.check_replaceable(name)
        try:
            before = file.values(name)
        except GoldenError:
            before = []
        offer = _agreed(path, rivals, before)
        if offer.values == before:
            continue
        run_id = run_of(offer.recorded)
        if latest not in (None, run_id) and offer.compared_with != before:
            why = f"{path} has changed since its last run, whose values would undo that"
            raise _refusal(offer.recorded, why, f"run it again, or insist with --from {run_id}")
        changes.append(Change(offer, before))
    if not changes:
        return None
    entries = file.entries | {each.offer.name: each.offer.values for each in changes}
    return Update(path, changes, GoldenFile(path, entries).encode())


def _read(path: str, root: Path) -> GoldenFile:
    file = root / path
    if not os.path.lexists(file):
        return GoldenFile(path, {})
    if not os.path.isfile(file):
        raise MatrixkitError(f"{path} is not a file", "remove it, or name a JSON file in golden")
    try:
        check_size(path, file.stat().st_size)
        return GoldenFile.parse(path, file.read_bytes())
    except OSError as error:
        raise MatrixkitError(f"cannot read {path}: {error.strerror}", "make it readable") from None


def _agreed(path: str, rivals: Sequence[Offer], before: list[float]) -> Offer:
    """Pick values that all of these cells would pass with. Those in the file come first."""
    for offer in sorted(rivals, key=lambda each: each.values != before):
        if not any(_disagreement(each, offer) for each in rivals if each is not offer):
            return offer
    first = rivals[0]
    for rival in rivals:
        if evidence := _disagreement(rival, first):
            break
    raise MatrixkitError(
        f"{path} is not written, as the cells that share it disagree on {first.name}: {evidence}",
        "accept one of them by its id, or give each a file of its own",
    )


def _disagreement(offer: Offer, golden: Offer) -> str | None:
    ours, theirs = offer.recorded.cell.id, golden.recorded.cell.id
    if len(offer.values) != len(golden.values):
        return f"{theirs} ends at point {len(golden.values)}, and {ours} at {len(offer.values)}"
    for point, (value, wanted) in enumerate(zip(offer.values, golden.values, strict=True), 1):
        if not offer.tolerance.allows(value, wanted):
            return (
                f"point {point} is {exact(value)} in {ours}, "
                f"not within {offer.tolerance} of {exact(wanted)} in {theirs}"
            )
    return None
