"""The file that holds each point of an attempt's metrics, and the golden values that they met."""

from __future__ import annotations

from pathlib import Path

from matrixkit.agent.masking import Secrets
from matrixkit.model.settings import Value
from matrixkit.model.tolerance import Tolerance
from matrixkit.record.format import FORMAT, Versioned, cell_folder, load, scrubbed, store


class Curve(Value, frozen=True, kw_only=True):
    """No field has a default, so users' programs find each in the file."""

    # How many matches there were. Past a limit, `values` has only the first.
    points: int
    # None for one that is no finite number, or holds a secret.
    values: list[float | None]
    holds_secret: bool
    # Empty if there was nothing to compare with.
    golden: list[float]
    tolerance: str | None
    # The bounds that each point was held to.
    min: float | None
    max: float | None
    # The first point that is off, from 1. It is past the last one if the curve ends early.
    first_off: int | None

    def __post_init__(self) -> None:
        # Raises for a damaged file, which then reads as an absent one.
        Tolerance.parse(self.tolerance or "0")

    @property
    def limit(self) -> Tolerance:
        return Tolerance.parse(self.tolerance or "0")


class StoredCurves(Versioned, frozen=True, kw_only=True):
    curves: dict[str, Curve]
    # Whether the attempt passed every check, but perhaps the comparison with the golden file.
    acceptable: bool


def curves_file(cell_id: str, attempt: int) -> str:
    return f"{cell_folder(cell_id)}/attempt-{attempt}-curves.json"


def write_curves(
    path: Path, curves: dict[str, Curve], hidden: Secrets, *, acceptable: bool
) -> None:
    # Only the names can hold a secret, and `scrubbed` would visit every number.
    named = {}
    for name, curve in curves.items():
        (masked,) = scrubbed({name: None}, hidden)
        named[masked] = curve
    store(path, StoredCurves(format=FORMAT, curves=named, acceptable=acceptable))


def read_curves(path: Path | None) -> StoredCurves | None:
    return load(path, StoredCurves) if path else None
