"""Reading a job's `results` and `stacks` folders, as they stream in from its machine."""

from __future__ import annotations

import os
import posixpath
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import IO

from matrixkit.agent.masking import Secrets
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.judge.cases.collector import CaseCollector
from matrixkit.judge.context import RankNote
from matrixkit.judge.environments import Environment, read_environments
from matrixkit.judge.sequence import ServiceLog
from matrixkit.judge.stacks import Dump
from matrixkit.model.errors import StoppedError
from matrixkit.model.settings import Settings

_OF_WORKER = re.compile(r"(?:worker-(\d{1,6})/)?(.*)", re.S)
_SERVICE_LOG = re.compile(r"((service|ready)-(\d{1,6}))\.log")
_STACK_FILE = re.compile(r"(\d{1,10})(?:-(\d{1,10}))?")
_RANK_FILE = re.compile(r"rank-(\d{1,10})")
_SAVED_AFTER_STEP = re.compile(r"junit-step-(\d{1,6})-")
_BLOCK = 1 << 20
_LONGEST_PATH = 4096
_MOST_RANK_NOTES = 10_000
_MOST_LISTING_BYTES = 4 << 20
_MOST_DUMPS, _MOST_DUMP_BYTES = 256, 64 << 10


class _Reader(ArtifactWriter, ABC):
    """Takes the place of the writer that would store the folder's files."""

    def __init__(self) -> None:
        self.warnings = []

    @abstractmethod
    def _take(self, name: str, content: IO[bytes], worker: int | None) -> None: ...

    def add(self, name: str, content: IO[bytes]) -> None:
        found = _OF_WORKER.fullmatch(name)
        assert found
        self._take(found[2], content, int(found[1]) if found[1] else None)

    def add_copy(self, name: str, of: str) -> None:
        """These folders hold only plain files of ours."""

    def leave_out(self, name: str, why: str = "") -> None:
        """These folders hold only plain files of ours."""


class ResultsReader(_Reader):
    def __init__(
        self,
        settings: Settings,
        cases: CaseCollector,
        service_logs: Mapping[int, ServiceLog],
        cancel: threading.Event,
    ) -> None:
        super().__init__()
        self._settings = settings
        self._cases = cases
        self._service_logs = service_logs
        self._stop = cancel
        self.ranks: list[RankNote] = []
        self.environments: list[Environment] = []

    def _take(self, name: str, content: IO[bytes], worker: int | None) -> None:
        if name.startswith("pytest-"):
            self._cases.add_pytest(content, worker or 0)
        elif name.startswith("python-"):
            lines = content.read(_MOST_LISTING_BYTES).decode(errors="replace").splitlines()
            self.environments += read_environments(lines)
        elif name.startswith("junit-"):
            from wcmatch import glob

            line = os.fsdecode(content.readline(_LONGEST_PATH).removesuffix(b"\n"))
            path, step = posixpath.normpath(line), _SAVED_AFTER_STEP.match(name)
            if glob.globmatch(path, self._settings.junit, flags=glob.GLOBSTAR):
                self._cases.add_junit(path, content, worker or 0, int(step[1]) if step else None)
        elif (found := _RANK_FILE.fullmatch(name)) and len(self.ranks) < _MOST_RANK_NOTES:
            rank, _, error = content.read(1000).decode(errors="replace").partition("\n")
            if rank.isdecimal():
                self.ranks.append(RankNote(int(found[1]), int(rank), error, worker or 0))
        elif (found := _SERVICE_LOG.fullmatch(name)) and int(found[3]) in self._service_logs:
            self._copy_output(found, content, worker)

    def _copy_output(self, name: re.Match[str], content: IO[bytes], worker: int | None) -> None:
        key, kind, number = name.groups()
        own = self._service_logs[int(number)]
        title = "the last try of ready" if kind == "ready" else "the service"
        own.log.note(f"--- {title} ---" if worker is None else f"--- {title}, worker {worker} ---")
        start = own.log.position
        while block := content.read(_BLOCK):
            own.log.write(block)
            # A short log is worth the wait, as its cell then keeps its verdict.
            if len(block) == _BLOCK and self._stop.is_set():
                raise StoppedError
        own.log.flush()
        own.ranges[key, worker or 0] = (start, own.log.position)


class StacksReader(_Reader):
    def __init__(self, secrets: Secrets, ranks: Iterable[RankNote]) -> None:
        super().__init__()
        self._later_ranks = {(note.worker, note.pid): str(note.rank) for note in ranks}
        self._secrets = secrets
        # By worker and process id: the rank, and what it wrote.
        self._found: dict[tuple[int | None, int], tuple[str | None, str]] = {}

    def _take(self, name: str, content: IO[bytes], worker: int | None) -> None:
        found = _STACK_FILE.fullmatch(name)
        if not found or len(self._found) >= _MOST_DUMPS:
            return
        # Each Python that ever ran has a file. Only those that were asked wrote to it.
        if text := content.read(_MOST_DUMP_BYTES).decode(errors="replace"):
            pid = int(found[1])
            rank = found[2] or self._later_ranks.get((worker or 0, pid))
            self._found[worker, pid] = (rank, self._secrets.mask_text(text))

    def dumps(self) -> list[Dump]:
        ranks: dict[int, Dump] = {}
        others = []
        for (worker, pid), (rank, text) in sorted(self._found.items()):
            # A rank's children, such as data loaders, have its variables too.
            if rank is not None and int(rank) not in ranks:
                ranks[int(rank)] = Dump(f"rank {rank}", text, worker)
            else:
                others.append(Dump.of_process(pid, text, worker))
        return [*(ranks[rank] for rank in sorted(ranks)), *others]
