"""What the judge must know of a job, apart from its ending."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from matrixkit.agent.supervise import Limits
from matrixkit.model.settings import Settings


class RankNote(NamedTuple):
    """What a process with a rank said of itself, through the Python hooks."""

    pid: int
    rank: int
    # The start of the error that ended it, unmasked. Never show it.
    error: str = ""
    worker: int = 0


@dataclass(frozen=True)
class JobContext:
    settings: Settings
    limits: Limits
    has_devices: bool = False
    shares_network: bool = False
    ranks: tuple[RankNote, ...] = ()

    def of_worker(self, worker: int) -> JobContext:
        own = tuple(note for note in self.ranks if note.worker == worker)
        return dataclasses.replace(self, ranks=own)
