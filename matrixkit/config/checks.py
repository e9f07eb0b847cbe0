"""`metrics` and `quarantine`. Layers may each give a part, so they are completed for each cell."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar, is_empty
from matrixkit.model.settings import Metric, Quarantine

_METRIC = r"{loss: {pattern: 'loss: (\S+)', max: 2.5}}"
_QUARANTINE = "{reason: hangs on H100, until: 2030-01-31}"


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


def _date(node: Node) -> str:
    written = values.text(node).strip()
    # Only forms in which the day cannot be mistaken for the month.
    for form in ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"):
        with suppress(ValueError):
            return datetime.strptime(written, form).date().isoformat()
    raise node.error(
        f"{written!r} is not a date in a known order", "write it as year-month-day: 2030-01-31"
    )


def metrics(node: Node) -> dict[str, dict[str, Any] | None]:
    found = values.table(node, _METRIC)
    readers: dict[str, values.Reader[Any]] = {"pattern": _capturing, "min": _number, "max": _number}

    def one(written: Node) -> dict[str, Any] | None:
        if is_empty(written):
            return None
        if isinstance(written, Scalar):
            return {"pattern": _capturing(written)}
        return values.parts(written, readers, _METRIC)

    return {values.label(found.keys[name]): one(each) for name, each in found.entries.items()}


def quarantine(node: Node) -> dict[str, Any]:
    return values.parts(node, {"reason": values.text, "until": _date}, _QUARANTINE)


def whole_metrics(written: dict[str, dict[str, Any]], origin: Node) -> dict[str, Metric]:
    for name, parts in written.items():
        if not parts.get("pattern"):
            raise origin.error(f"the metric {name!r} has no pattern", f"write it like {_METRIC}")
        if None not in (parts.get("min"), parts.get("max")) and parts["min"] > parts["max"]:
            raise origin.error(f"the metric {name!r} has its min above its max", "swap them")
    return {name: Metric(**parts) for name, parts in written.items()}


def whole_quarantine(written: dict[str, Any], origin: Node) -> Quarantine:
    for name in ("reason", "until"):
        if name not in written:
            raise origin.error(f"a quarantine needs {name!r}", f"write it like {_QUARANTINE}")
    return Quarantine(**written)
