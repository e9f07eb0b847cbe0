"""A file of cells' durations, for the jobs that cannot be given a whole record."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import msgspec

from matrixkit.model.errors import UsageError

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def read_timings(path: Path) -> dict[str, float]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, _Seconds])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(
            f"--timings: cannot read {path.name}: {error}",
            'name a run, or a JSON file of ids and seconds, such as {"train/small": 90}',
        ) from None
