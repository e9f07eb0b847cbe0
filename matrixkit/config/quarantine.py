"""`quarantine`. Layers may each give a part, so it is completed for each cell."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node
from matrixkit.model.settings import Quarantine

_EXAMPLE = "{reason: hangs on H100, until: 2030-01-31}"


def _date(node: Node) -> str:
    written = values.text(node).strip()
    # Only forms in which the day cannot be mistaken for the month.
    for form in ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"):
        with suppress(ValueError):
            return datetime.strptime(written, form).date().isoformat()
    raise node.error(
        f"{written!r} is not a date in a known order", "write it as year-month-day: 2030-01-31"
    )


def read_quarantine(node: Node) -> dict[str, Any]:
    return values.parts(node, {"reason": values.text, "until": _date}, _EXAMPLE)


def whole_quarantine(written: dict[str, Any], origin: Node) -> Quarantine:
    for name in ("reason", "until"):
        if name not in written:
            raise origin.error(f"a quarantine needs {name!r}", f"write it like {_EXAMPLE}")
    return Quarantine(**written)
