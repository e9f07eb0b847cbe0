"""From matrices to their combinations."""

from __future__ import annotations

import itertools

from matrixkit.config.suite import AxisValue, Exclusion, Matrix

Combination = dict[str, AxisValue]


def combinations(matrices: tuple[Matrix, ...]) -> list[Combination]:
    """The union of the matrices; without any, the one empty combination."""
    if not matrices:
        return [{}]
    return [combination for matrix in matrices for combination in _expand(matrix)]


def _expand(matrix: Matrix) -> list[Combination]:
    product = (
        dict(zip(matrix.axes, chosen, strict=True))
        for chosen in itertools.product(*matrix.axes.values())
    )
    kept = [each for each in product if not any(_drops(rule, each) for rule in matrix.exclude)]
    if not kept:
        raise matrix.node.error("exclude drops every cell of this matrix", "narrow it, or use skip")
    return kept


def _drops(exclusion: Exclusion, combination: Combination) -> bool:
    return all(combination[axis].text in values for axis, values in exclusion.values.items())
