"""Links from the page to the record's logs and artifacts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from matrixkit.model.result import Attempt, Result
from matrixkit.record.format import SETUP_FOLDER
from matrixkit.record.progress import Progress
from matrixkit.record.record import Record

# The attempts share this many links to artifacts, and each has a link to its whole folder.
_MAX_ARTIFACTS = 20_000
_MAX_PER_ATTEMPT = 50
_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))


@dataclass(frozen=True)
class Link:
    name: str
    # None if this copy of the record lacks the file. Its name is then its path in the record.
    address: str | None
    size: str = ""


@dataclass(frozen=True)
class LinkRow:
    label: str
    links: list[Link]
    # Whether its folder has more than are listed.
    has_more: bool = False


class Links:
    def __init__(self, record: Record, page: Path | None) -> None:
        """`page` is the file that the page is written to, if that is known."""
        self._record = record
        self._prefix = _address_of(record.folder, page)
        self._progress = cache(lambda part: Progress(record.folder / part).refresh())
        self._link = cache(self._make_link)
        attempts = [each for result in record.all_results for each in result.attempts]
        share = _MAX_ARTIFACTS // max(1, sum(bool(each.artifacts) for each in attempts))
        self._most_artifacts = min(_MAX_PER_ATTEMPT, share)

    def address(self, path: str | None) -> str | None:
        return self._link("", path).address if path else None

    def rows(self, result: Result) -> list[LinkRow]:
        rows = [LinkRow("set-up", self._setup_logs(result))]
        for number, attempt in enumerate(result.attempts, 1):
            is_alone = len(result.attempts) == 1
            rows.append(LinkRow("logs" if is_alone else f"attempt {number}", self._logs(attempt)))
            if attempt.artifacts:
                rows.append(self._artifacts(attempt.artifacts))
        return [row for row in rows if row.links]

    def _logs(self, attempt: Attempt) -> list[Link]:
        services = (self._link(f"service {s.name}", s.log) for s in attempt.services if s.log)
        curves = [self._link("curves", attempt.curves)] if attempt.curves else []
        return [self._link("whole log", attempt.log), *services, *curves]

    def _setup_logs(self, result: Result) -> list[Link]:
        if not result.log or not self._record.file(result.log):
            return []
        # Among merged shards, this is the folder of the cell's own.
        shard = PurePosixPath(*PurePosixPath(result.log).parts[: -3 if result.attempts else -2])
        progress = self._progress(shard)
        titles = {str(shard / task.log): task.title for task in progress.tasks_for(result.id)}
        if progress.owner is None:
            # An earlier release did not note which cells needed each.
            logs = sorted((self._record.folder / shard / SETUP_FOLDER).glob("*.log"))
            titles = {str(shard / SETUP_FOLDER / log.name): log.name for log in logs}
        if result.setup_log:
            titles.setdefault(result.setup_log, "the step that failed")
        return [self._link(title.removeprefix("set-up: "), log) for log, title in titles.items()]

    def _artifacts(self, folder: str) -> LinkRow:
        whole = self._link("whole folder", folder)
        found = _files_in(self._record.folder / folder) if whole.address else iter(())
        links = [self._link(n, f"{folder}/{n}") for n in islice(found, self._most_artifacts)]
        return LinkRow("artifacts", [*links, whole], has_more=any(found))

    def _make_link(self, name: str, relative: str) -> Link:
        path = self._record.file(relative)
        if path is None or not os.path.exists(path):
            return Link(relative, None)
        address = self._prefix + quote(os.fsencode(relative))
        if path.is_dir():
            return Link(name, f"{address}/")
        return Link(name, address, _size(path.stat().st_size))


def _address_of(folder: Path, page: Path | None) -> str:
    """Return a folder's address, with a slash. A relative one outlasts moving the two together."""
    if page is not None:
        here = page.resolve().parent
        # As it is named first, since the way to it may be through a symbolic link.
        named = Path(os.path.abspath(folder))
        target = named if named.is_relative_to(here) else folder.resolve()
        if target.parts[:2] == here.parts[:2]:
            return quote(os.fsencode(Path(os.path.relpath(target, here)).as_posix())) + "/"
    return folder.resolve().as_uri().removesuffix("/") + "/"


def _files_in(folder: Path) -> Iterator[str]:
    """Yield paths from that folder, with its own files first."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in sorted(names))


def _size(size: int) -> str:
    for unit, name in _UNITS:
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
