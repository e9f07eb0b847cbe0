"""`metrics`. Layers may each give a part, so they are completed for each cell."""

from __future__ import annotations

import math
import re
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar, is_empty
from matrixkit.model.settings import Metric

_EXAMPLE = r"{loss: {pattern: 'loss: (\S+)', max: 2.5}}"


def _number(node: Node) -> float:
    written = values.text(node).strip()
    try:
        number = float(written)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise node.error(f"{written!r} is not a finite number", "write one such as 2.5 or 1e-3")
    return number


def _capturing(node: Node) -> str:
    pattern = values.regular_expression(node)
    if re.compile(pattern).groups > 1:
        raise node.error(
            f"{pattern!r} has more than one group, so it is unclear which is the number",
            "write the other groups as (?:...)",
        )
    return pattern


def read_metrics(node: Node) -> dict[str, dict[str, Any] | None]:
    found = values.table(node, _EXAMPLE)
    readers: dict[str, values.Reader[Any]] = {"pattern": _capturing, "min": _number, "max": _number}

    def one(written: Node) -> dict[str, Any] | None:
        if is_empty(written):
            return None
        if isinstance(written, Scalar):
            return {"pattern": _capturing(written)}
        return values.parts(written, readers, _EXAMPLE)

    return {values.label(found.keys[name]): one(each) for name, each in found.entries.items()}


def whole_metrics(written: dict[str, dict[str, Any]], origin: Node) -> dict[str, Metric]:
    for name, parts in written.items():
        if not parts.get("pattern"):
            raise origin.error(f"the metric {name!r} has no pattern", f"write it like {_EXAMPLE}")
        if None not in (parts.get("min"), parts.get("max")) and parts["min"] > parts["max"]:
            raise origin.error(f"the metric {name!r} has its min above its max", "swap them")
    return {name: Metric(**parts) for name, parts in written.items()}
