"""Small files of ours in a container. The engine reads and writes them, also before it starts."""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
from contextlib import suppress
from pathlib import Path

from docker.errors import NotFound

from matrixkit.agent.files import write_atomically
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.images import timestamp
from matrixkit.executors.docker.payload import NOTES
from matrixkit.executors.file_times import StepOutput, await_next_second, inside
from matrixkit.model.text import digest
from matrixkit.source.frozen import Files

_COPIES_KEPT = 16
_STEP_OUTPUT = f"{NOTES}/step-output.json"
# A kind of change in the engine's answer to `diff`.
_DELETED = 2


def read(engine: Engine, container: str, path: str) -> bytes:
    """Read a file in a container. Empty if there is no such file."""
    with engine.doing(f"read {path} in a container"):
        try:
            packed = b"".join(engine.api.get_archive(container, path)[0])
        except NotFound:
            return b""
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        content = archive.extractfile(archive.getmembers()[0])
        return content.read() if content else b""


def write(engine: Engine, container: str, path: str, content: bytes, folder: str = "/") -> None:
    """Write a file in a container. `folder` is one above the file that exists."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        entry = tarfile.TarInfo(posixpath.relpath(path, folder))
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    with engine.doing(f"write {path} in a container"):
        engine.api.put_archive(container, folder, packed.getvalue())


def engine_time(engine: Engine) -> float:
    """Read the engine's clock, which stamps the files in containers and may not be ours."""
    with engine.doing("tell the time"):
        return timestamp(engine.api.info()["SystemTime"])


def add_warning(engine: Engine, container: str, text: str) -> None:
    """Leave a warning, for this container and all that start from its snapshot to report."""
    write(engine, container, f"{NOTES}/{digest(text)}.warning", f"warning {text}\n".encode())


def save_step_output(engine: Engine, container: str, workspace: str) -> None:
    with engine.doing("list what a set-up step wrote"):
        changes = engine.api.diff(container) or ()
    written = inside(workspace, (each["Path"] for each in changes if each["Kind"] != _DELETED))
    deleted = inside(workspace, (each["Path"] for each in changes if each["Kind"] == _DELETED))
    stored = read(engine, container, _STEP_OUTPUT)
    earlier = StepOutput.parse(stored).paths if stored else []
    paths = sorted({*earlier, *written}.difference(deleted))
    output = StepOutput(await_next_second(engine_time(engine)), paths)
    write(engine, container, _STEP_OUTPUT, output.to_bytes())


def source_after_step(engine: Engine, container: str, files: Files, copy: Path) -> Files:
    """Make the files newer than a step's output. Warns of any that replace the step's own."""
    if not (stored := _step_output(engine, container, copy)):
        return files
    output = StepOutput.parse(stored)
    if warning := output.warning(files):
        add_warning(engine, container, warning)
    return output.newer(files)


def _step_output(engine: Engine, container: str, copy: Path) -> bytes:
    """Read the snapshot's step output. A container is slow to read, so `copy` keeps it too."""
    with suppress(OSError):
        return copy.read_bytes()
    stored = read(engine, container, _STEP_OUTPUT)
    with suppress(OSError):
        copy.parent.mkdir(exist_ok=True)
        write_atomically(copy, stored)
        newest_first = sorted(copy.parent.iterdir(), key=os.path.getmtime, reverse=True)
        for outdated in newest_first[_COPIES_KEPT:]:
            outdated.unlink()
    return stored
