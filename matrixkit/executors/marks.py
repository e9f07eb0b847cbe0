"""The marks that `model/sequence.sh` and the workers' start gate print among a job's output."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

_FIELDS = rb" (-|\d{1,12}\.\d{1,9}) (begin|end) ([\w-]{1,20}) (\d{1,3})\n"
_LONGEST = 120


class Mark(NamedTuple):
    # In seconds, by the worker's own clock. Only Linux gives it.
    clock: float | None
    is_end: bool
    key: str
    exit_code: int


def new_token() -> str:
    """Make the start of a job's marks, which no output can hold by chance."""
    return secrets.token_hex(8)


class MarkReader:
    """Reads the output of one worker."""

    def __init__(self, token: str) -> None:
        self._start = b"\x1e" + token.encode()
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
    clock, event, key, code = (field.decode() for field in found.groups())
    seconds = None if clock == "-" else float(clock)
    return Mark(seconds, event == "end", key, int(code))
