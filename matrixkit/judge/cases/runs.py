"""Each time that a test ran in an attempt, and the one result that those runs amount to."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Literal

import msgspec

from matrixkit.agent.masking import Secrets
from matrixkit.model.text import digest, one_line, plain

# `retried` is a failure after which the runner tried again. `killed` is one with no end.
RunStatus = Literal["passed", "xfailed", "skipped", "retried", "failed", "killed"]
FAILURES = ("retried", "failed", "killed")

_LONGEST_NAME, _LONGEST_MESSAGE, _LONGEST_DETAILS = 500, 300, 4000


class CaseRun(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """Its text is masked."""

    name: str
    status: RunStatus
    # Two tests of one name differ in these: pytest's root folder, and the test's or JUnit file.
    root: str = ""
    file: str = ""
    worker: int = 0
    rank: int | None = None
    # When its session began and when it failed, by its worker's clock.
    session: float = 0.0
    failed_at: float = 0.0
    seconds: float = 0.0
    message: str = ""
    # The whole of the error's text, with its causes.
    error: str = ""
    details: str = ""
    frame: str | None = None
    # It stands for a module or folder whose tests pytest did not collect.
    is_module: bool = False
    # A digest of the class name and name that a JUnit file has for it.
    junit_key: str = ""


class Cleaner:
    """Makes a runner's text fit to keep. Secrets are masked before anything is cut."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def has_secret(self, data: bytes) -> bool:
        return bool(self._secrets and self._secrets.spans(data))

    def name(self, text: str, *, may_have_secret: bool = True) -> str:
        name = self._secrets.mask_text(text) if may_have_secret else text
        if not name.isprintable():
            name = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)
        if len(name) > _LONGEST_NAME:
            return f"{name[: _LONGEST_NAME - 10]}…{digest(name):.8}"
        return name

    def head(self, text: str) -> str:
        return self._secrets.mask_part(plain(text), 0, _LONGEST_DETAILS).strip()

    def tail(self, text: str) -> str:
        text = plain(text).rstrip()
        start = max(0, len(text) - _LONGEST_DETAILS)
        kept = self._secrets.mask_part(text, start, len(text))
        return (kept.partition("\n")[2] or kept) if start else kept.lstrip("\n")

    def message(self, text: str) -> str:
        """The first line. If that only announces the rest, as numpy's do, the rest too."""
        if not text:
            return ""
        whole = self.head(text)
        first = whole.partition("\n")[0].rstrip()
        is_heading = first.endswith((":", "!"))
        return one_line(whole if is_heading else first, _LONGEST_MESSAGE)


def junit_key(dotted_name: str) -> str:
    return digest(dotted_name)[:16]


class RunTable:
    """Holds the runs on disk, as a cell may have millions. SQLite deletes its own file."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute(
            "CREATE TABLE runs (name, session, is_failure, is_junit, junit_key, run)"
        )
        self._decode = msgspec.msgpack.Decoder(CaseRun).decode

    def close(self) -> None:
        self._database.close()

    def add(self, runs: Iterable[CaseRun], *, is_junit: bool) -> None:
        encode = msgspec.msgpack.encode
        rows = (
            (run.name, run.session, run.status in FAILURES, is_junit, run.junit_key, encode(run))
            for run in runs
        )
        self._database.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)", rows)

    def drop_repeats_in_junit(self) -> None:
        """Forget what pytest's own JUnit files say again. A failure that only they have stays."""
        self._database.execute(
            """
            DELETE FROM runs WHERE is_junit AND (
                junit_key IN (SELECT junit_key FROM runs WHERE NOT is_junit AND is_failure)
                OR NOT is_failure AND junit_key IN (SELECT junit_key FROM runs WHERE NOT is_junit)
            )
            """
        )

    def by_name(self) -> Iterator[list[list[CaseRun]]]:
        """Yield the tests that share a name, each as its runs, in the order in which they came."""
        self._database.executescript(
            """
            CREATE INDEX by_name ON runs (name);
            CREATE TABLE repeated (name PRIMARY KEY, first);
            INSERT INTO repeated SELECT name, min(rowid) FROM runs GROUP BY name HAVING count() > 1;
            """
        )
        query = """
            SELECT run, first FROM runs LEFT JOIN repeated USING (name)
            WHERE first IS NULL OR first = runs.rowid ORDER BY runs.rowid
        """
        for stored, is_repeated in self._database.execute(query):
            run = self._decode(stored)
            yield self._tests_named(run.name) if is_repeated or run.is_module else [[run]]

    def _tests_named(self, name: str) -> list[list[CaseRun]]:
        rows = self._database.execute("SELECT run FROM runs WHERE name = ? ORDER BY rowid", [name])
        runs = [self._decode(stored) for (stored,) in rows]
        runs = [run for run in runs if not (run.is_module and self._was_collected_later(run))]
        runs.sort(key=attrgetter("root", "file", "session"))
        return [list(each) for _, each in groupby(runs, key=attrgetter("root", "file"))]

    def _was_collected_later(self, module: CaseRun) -> bool:
        query = "SELECT run FROM runs WHERE name BETWEEN ? AND ? AND session > ?"
        since = module.failed_at or module.session
        # The names that begin with the module's and "::", or with the folder's and "/".
        for first, last in (("::", ":;"), ("/", "0")):
            rows = self._database.execute(query, (module.name + first, module.name + last, since))
            later = (self._decode(stored) for (stored,) in rows)
            if any(run.root == module.root and _lane(run) == _lane(module) for run in later):
                return True
        return False


def _lane(run: CaseRun) -> tuple[int, int | None]:
    return run.worker, run.rank


def failure_order(run: CaseRun) -> tuple[bool, float]:
    """A launcher kills the other ranks once one has failed, so the killed come last."""
    return run.status == "killed", run.failed_at


def result_of(runs: list[CaseRun]) -> CaseRun:
    """The run that counts: on each rank the last, and among the ranks a failure."""
    if len(runs) == 1:
        return runs[0]
    last: dict[tuple[int, int | None], CaseRun] = {}
    for run in runs:
        earlier = last.get(_lane(run))
        if earlier is None or _replaces(run, earlier):
            last[_lane(run)] = run
    if failures := [run for run in last.values() if run.status in FAILURES]:
        from matrixkit.judge.logs.phrases import PEER

        # One that only lost its peer may have noticed before that peer had failed.
        own = [run for run in failures if run.status != "killed" and not PEER.search(run.message)]
        return min(own or failures, key=failure_order)
    return min(last.values(), key=lambda run: (run.status != "passed", run.status == "skipped"))


def _replaces(run: CaseRun, earlier: CaseRun) -> bool:
    if earlier.status not in FAILURES:
        return True
    if earlier.status == "retried" and run.session == earlier.session:
        return True
    # A skip says nothing of a failure, and a session that ran alongside was no second try.
    return run.status != "skipped" and run.session > earlier.failed_at
