"""The marks that `model/sequence.sh` prints among a job's output."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

_FIELDS = rb" (\d{1,6}) (\d{1,6}) (-|\d{1,12}\.\d{1,9}) (begin|end) ([\w-]{1,20}) (\d{1,3})\n"
_LONGEST = 120


class Mark(NamedTuple):
    worker: int
    workers: int
    # In seconds, by the worker's own clock. Only Linux gives it.
    clock: float | None
    is_end: bool
    key: str
    exit_code: int


class MarkReader:
    def __init__(self) -> None:
        # No output can hold it by chance.
        self.token = secrets.token_hex(8)
        self._start = b"\x1e" + self.token.encode()
        self._pattern = re.compile(self._start + _FIELDS)
        # What may be the beginning of a mark.
        self._pending = b""

    def split(self, data: bytes) -> Iterator[bytes | Mark]:
        """Yield the output and the marks, in their order."""
        data = self._pending + data
        at = 0
        for found in self._pattern.finditer(data):
            yield data[at : found.start()]
            yield _mark(found)
            at = found.end()
        last = data.rfind(self._start[:1], max(at, len(data) - _LONGEST))
        is_pending = last >= 0 and self._start.startswith(data[last : last + len(self._start)])
        end = last if is_pending else len(data)
        self._pending = data[end:]
        yield data[at:end]

    def flush(self) -> bytes:
        rest, self._pending = self._pending, b""
        return rest


def _mark(found: re.Match[bytes]) -> Mark:
    worker, workers, clock, event, key, code = (field.decode() for field in found.groups())
    seconds = None if clock == "-" else float(clock)
    return Mark(int(worker), int(workers), seconds, event == "end", key, int(code))
