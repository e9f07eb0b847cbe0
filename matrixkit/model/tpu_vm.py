"""What the name of a Cloud TPU type, such as v6e-8, says about its hardware."""

from __future__ import annotations

from typing import NamedTuple

# For each family: its chips' model, what the number counts per chip, and the largest single host.
FAMILIES = {
    **{family: (family, 2, 4) for family in ("v2", "v3", "v4", "v5p")},
    "v5litepod": ("v5e", 1, 8),
    "v6e": ("v6e", 1, 8),
}
_CHIPS_PER_WORKER = 4


class Shape(NamedTuple):
    model: str
    workers: int
    # Of each worker.
    chips: int


def shape_of(tpu_type: str) -> Shape | None:
    """Work out a type's workers and chips. None if no slice can have that size."""
    family, _, size = tpu_type.partition("-")
    model, per_chip, largest_host = FAMILIES[family]
    chips, rest = divmod(int(size), per_chip)
    if rest or (chips % _CHIPS_PER_WORKER and tpu_type != f"{family}-1") or not chips:
        return None
    if chips <= largest_host:
        return Shape(model, 1, chips)
    return Shape(model, chips // _CHIPS_PER_WORKER, _CHIPS_PER_WORKER)
