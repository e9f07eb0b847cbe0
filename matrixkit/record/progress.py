"""What a run is doing now, in a file of its record that other processes can follow.

The file only grows, by a line for each thing that happens. It never decides a verdict.

Lines are not the events of `model/events.py`. Their class names and fields are a stored format,
and their paths start at the record. `run/progress.py` makes lines of events.
"""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from matrixkit.agent.locks import open_folder_lock, try_lock
from matrixkit.record.format import SOURCE_FOLDER

PROGRESS_FILE = f"{SOURCE_FOLDER}/progress.log"
# `matrixkit cancel` writes its user's name here, and the run stops when it sees the file.
CANCEL_FILE = f"{SOURCE_FOLDER}/cancel.log"


class _Line(msgspec.Struct, frozen=True, omit_defaults=True, tag=True):
    pass


class Owner(_Line, frozen=True):
    user: str
    # From `agent.identity`.
    identity: str


class Task(_Line, frozen=True):
    """Work with a log, such as a pull or a set-up step, has begun."""

    title: str
    log: str
    # The cells that need it. None stands for all.
    cells: tuple[str, ...] | None = None


class TaskEnded(_Line, frozen=True):
    log: str


class Waiting(_Line, frozen=True):
    cell: str
    # Empty once the wait that was last named is over.
    reason: str


class Running(_Line, frozen=True):
    cell: str
    attempt: int
    since: float
    devices: str = ""


class StepOutput(_Line, frozen=True):
    """Where a step's output lies in the log of its attempt."""

    cell: str
    attempt: int
    name: str
    start: int
    end: int | None = None
    # If given, it lies in this worker's log.
    worker: int | None = None


Line = Owner | Task | TaskEnded | Waiting | Running | StepOutput
_DECODER: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)


def is_held(folder: Path) -> bool:
    """Tell whether a run is still writing there. It holds a lock on its folder until it ends."""
    try:
        descriptor = open_folder_lock(folder, create=False)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, shared=True)
    finally:
        os.close(descriptor)


class ProgressWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / PROGRESS_FILE
        self._path.parent.mkdir(exist_ok=True)
        self._lock = threading.Lock()

    def add(self, line: Line) -> None:
        """From any thread."""
        with self._lock, suppress(OSError, UnicodeError), self._path.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")


@dataclass
class Progress:
    """The lines so far. A record from before this file existed has none."""

    folder: Path
    owner: Owner | None = None
    tasks: list[Task] = field(default_factory=list)
    # By their logs.
    ended_tasks: set[str] = field(default_factory=set)
    # The last that was said of each cell.
    cells: dict[str, Waiting | Running] = field(default_factory=dict)
    # By cell, attempt, name and worker.
    steps: dict[tuple[str, int, str, int | None], StepOutput] = field(default_factory=dict)
    _bytes_read: int = 0

    def refresh(self) -> Progress:
        with suppress(OSError), (self.folder / PROGRESS_FILE).open("rb") as file:
            file.seek(self._bytes_read)
            for text in file:
                if not text.endswith(b"\n"):
                    break
                self._bytes_read += len(text)
                with suppress(msgspec.MsgspecError, UnicodeError):
                    self._take(_DECODER.decode(text))
        return self

    def tasks_for(self, cell_id: str) -> list[Task]:
        return [task for task in self.tasks if task.cells is None or cell_id in task.cells]

    def _take(self, line: Line) -> None:
        match line:
            case Owner():
                self.owner = line
            case Task():
                self.tasks.append(line)
            case TaskEnded():
                self.ended_tasks.add(line.log)
            case Waiting() | Running():
                self.cells[line.cell] = line
            case StepOutput():
                self.steps[line.cell, line.attempt, line.name, line.worker] = line
