"""The file that holds each test of an attempt. It is read and written a line at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from matrixkit.model.testcases import Case


def write_cases(path: Path, cases: Iterable[Case]) -> None:
    """Store cases whose text is masked already."""
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        file.writelines(encoder.encode(case) + b"\n" for case in cases)


def read_cases(path: Path | None) -> Iterator[Case]:
    """Yield the cases, as far as the file is there and whole."""
    if path is None:
        return
    decoder = msgspec.json.Decoder(Case)
    with suppress(OSError, msgspec.MsgspecError), path.open("rb") as file:
        yield from map(decoder.decode, file)
