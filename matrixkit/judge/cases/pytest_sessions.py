"""Reading the file that `python_hooks/matrixkit_pytest.py` writes for a session of pytest."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from matrixkit.judge import frames
from matrixkit.judge.cases.runs import CaseRun, Cleaner, RunStatus, junit_key
from matrixkit.model.settings import Settings

KILLED = "pytest was killed while this test ran"

_BLOCK, _LONGEST_LINE = 32 << 10, 16 << 20
_PHASES = {"setup": "in set-up: ", "teardown": "in teardown: "}
_STATUSES: dict[str, RunStatus] = {
    "passed": "passed",
    "xfailed": "xfailed",
    "skipped": "skipped",
    "uncollected": "skipped",
}
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class _Header(msgspec.Struct):
    started: float = 0.0
    root: str = ""
    # The working directory, from which pytest gives the paths of frames.
    directory: str = ""
    rank: int | None = None
    junit_prefix: str = ""


@dataclass
class _Running:
    file: str = ""
    failure: CaseRun | None = None


class PytestSession:
    def __init__(self, cleaner: Cleaner, settings: Settings, worker: int) -> None:
        self._clean = cleaner
        self._workspace = settings.workspace
        self._may_be_in_junit = bool(settings.junit)
        self._may_have_secret = True
        self._worker = worker
        self._header = _Header()
        self._root = ""
        self._running: dict[str, _Running] = {}
        self._last_time = 0.0
        # None if it was killed.
        self.exit_status: int | None = None
        self.is_damaged = False

    def read(self, content: IO[bytes]) -> Iterator[CaseRun]:
        for line in self._lines(content):
            try:
                # Only the standard library takes the lone surrogates that a test's text may have.
                event = json.loads(line) if b"\\ud" in line else msgspec.json.decode(line)
                run = self._take(event)
            except (ValueError, TypeError, LookupError, msgspec.MsgspecError):
                # A kill may cut the last line short.
                self.is_damaged = self.is_damaged or line.endswith(b"\n")
                continue
            if run:
                yield run
        self._may_have_secret = True
        for name, test in self._running.items():
            yield test.failure or self._killed(name)

    def _lines(self, content: IO[bytes]) -> Iterator[bytes]:
        while block := content.read(_BLOCK) + content.readline(_LONGEST_LINE):
            # One search of many lines is far quicker than one of each name.
            self._may_have_secret = b"\\" in block or self._clean.has_secret(block)
            yield from block.splitlines(keepends=True)

    def _take(self, event: Any) -> CaseRun | None:
        match event:
            case ["start", name, file]:
                self._running.setdefault(name, _Running(file))
            case ["end", name, status, seconds, reason]:
                return self._ended(name, status, seconds, reason)
            case ["failure", str(name), dict(failure)]:
                test = self._running.setdefault(name, _Running())
                test.failure = test.failure or self._failed(name, "failed", failure)
            case ["retry", str(name), dict(failure)]:
                # With it go the subtests that failed on this try.
                self._running.setdefault(name, _Running()).failure = None
                return self._failed(name, "retried", failure)
            case ["session", dict(header)]:
                self._header = msgspec.convert(header, _Header)
                self._last_time = self._header.started
                self._root = self._clean.name(self._from_workspace(self._header.root))
            case ["exit", int(status)]:
                self.exit_status = status
            case _:
                raise ValueError(event)
        return None

    def _ended(self, name: str, status: str, seconds: float, reason: str) -> CaseRun | None:
        test = self._running.get(name)
        run = test.failure if test else None
        if run is None and status:
            run = self._run(name, _STATUSES[status])
            run.message = self._clean.message(reason)
        self._running.pop(name, None)
        if run:
            run.seconds = seconds
            run.is_module = status == "uncollected"
        return run

    def _run(self, name: str, status: RunStatus) -> CaseRun:
        test = self._running.get(name)
        return CaseRun(
            name=self._clean.name(name or ".", may_have_secret=self._may_have_secret),
            status=status,
            root=self._root,
            file=self._clean.name(self._file(test.file)) if test and test.file else "",
            worker=self._worker,
            rank=self._header.rank,
            session=self._header.started,
            junit_key=self._junit_key(name) if self._may_be_in_junit else "",
        )

    def _failed(self, name: str, status: RunStatus, failure: dict[str, Any]) -> CaseRun:
        run = self._run(name, status)
        error = str(failure["error"])
        run.failed_at = self._last_time = float(failure["at"])
        run.message = _PHASES.get(failure.get("phase", ""), "") + self._clean.message(error)
        run.error = self._clean.head(f"{error}\n{failure.get('cause', '')}")
        run.details = self._clean.tail(str(failure.get("details", "")))
        run.frame = self._own_frame(failure.get("frames", []))
        return run

    def _killed(self, name: str) -> CaseRun:
        run = self._run(name, "killed")
        run.message = KILLED
        run.failed_at = self._last_time
        return run

    def _own_frame(self, listed: list[Any]) -> str | None:
        for path, line, function in reversed(listed):
            whole = path if path.startswith("<") else _joined(self._header.directory, path)
            if frames.is_users(whole):
                return self._clean.name(frames.describe(whole, line, function, self._workspace))
        return None

    def _file(self, from_root: str) -> str:
        return self._from_workspace(_joined(self._header.root, from_root))

    def _from_workspace(self, path: str) -> str:
        """Workers on hosts have the workspace in different places."""
        folder = path.replace("\\", "/") + "/"
        return frames.relative(folder, self._workspace).rstrip("/")

    def _junit_key(self, name: str) -> str:
        """Spell a node id as pytest does in a JUnit file."""
        address, bracket, parameters = name.partition("[")
        path, *inside = address.split("::")
        names = [self._header.junit_prefix, path.replace("/", ".").removesuffix(".py"), *inside]
        return junit_key(".".join(filter(None, names)) + bracket + parameters)


def _joined(folder: str, path: str) -> str:
    folder, path = folder.replace("\\", "/"), path.replace("\\", "/")
    return posixpath.normpath(path if _ABSOLUTE.match(path) else f"{folder}/{path}")
