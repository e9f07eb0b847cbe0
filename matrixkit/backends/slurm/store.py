"""What a cluster's snapshots hold: a few large files each, which suits a shared file system."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any, cast

from matrixkit.model.errors import MachineError
from matrixkit.source.frozen import File, Files

# What a snapshot's folder may hold: the whole working tree as a step left it, what the step changed
# in the image, and source files to lay on the tree.
TREE, LAYER, SOURCE = "tree.tar", "layer.squashfs", "source"


def write_source(files: Files, path: Path) -> None:
    """One line that lists the files, and then their contents."""
    listed, offset = [], 0
    for file in files.files:
        listed.append(asdict(replace(file, offset=offset)))
        offset += file.size
    with path.open("wb") as target:
        target.write(json.dumps([listed, files.empty_folders]).encode() + b"\n")
        for file in files.files:
            target.writelines(files.content(file))


@contextmanager
def read_source(path: Path) -> Iterator[Files]:
    with path.open("rb") as source:
        listed, empty_folders = json.loads(source.readline())
        contents = cast(Any, _Contents(source))
        yield Files(contents, tuple(File(**each) for each in listed), tuple(empty_folders))


class _Contents:
    def __init__(self, source: IO[bytes]) -> None:
        self._source, self._start = source, source.tell()

    def read(self, file: File) -> Iterator[bytes]:
        done = 0
        while done < file.size:
            self._source.seek(self._start + file.offset + done)
            if not (chunk := self._source.read(min(1 << 20, file.size - done))):
                raise MachineError("the cluster's copy of the source is cut short", cause="disk")
            done += len(chunk)
            yield chunk
