"""A golden file: JSON that maps each metric's name to its list of numbers."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from matrixkit.judge.curve_scan import MAX_POINTS
from matrixkit.model.errors import MatrixkitError
from matrixkit.model.settings import Settings
from matrixkit.model.text import one_line
from matrixkit.plan.patterns import as_argument
from matrixkit.source.frozen import Files
from matrixkit.source.git import git_line
from matrixkit.source.index import source_index
from matrixkit.source.listing import follow_links

MAX_BYTES = 32 << 20
_LFS_POINTER = b"version https://git-lfs"
_REPAIR = 'write it like {"loss": [2.5, 2.1]}, or delete it and accept a run'


class GoldenError(MatrixkitError):
    """Golden values cannot be had. It has no fix if accepting a run is all that it takes."""

    def __init__(self, detail: str, evidence: str, fix: str | None = None) -> None:
        super().__init__(f"{detail}: {evidence}", fix)
        # The same for all files that have this fault.
        self.detail = detail
        self.evidence = evidence


class GoldenFile(Struct, frozen=True):
    path: str
    # As they were written. Only those that a cell asks for must be lists of numbers.
    entries: dict[str, Any]

    @classmethod
    def parse(cls, path: str, data: bytes) -> GoldenFile:
        if data.startswith(_LFS_POINTER):
            fix = "run git lfs pull; in GitHub Actions, check out with lfs: true"
            raise GoldenError("the golden file is only a Git LFS pointer", path, fix)
        try:
            entries = json.loads(data, object_pairs_hook=_without_repeats) if data.strip() else {}
        except (ValueError, RecursionError) as error:
            evidence = f"{path}: {one_line(str(error), 150)}"
            raise GoldenError("the golden file is not valid JSON", evidence, _REPAIR) from None
        if not isinstance(entries, dict):
            raise GoldenError("the golden file is not a mapping of metrics", path, _REPAIR)
        return cls(path, entries)

    def values(self, name: str) -> list[float]:
        self.check_replaceable(name)
        listed = self.entries.get(name)
        if not listed:
            raise GoldenError(f"the golden file has no values for the metric {name}", self.path)
        if len(listed) > MAX_POINTS:
            detail = f"the golden values of {name} are over the limit of {MAX_POINTS:,} points"
            raise GoldenError(detail, self.path)
        for point, value in enumerate(listed, 1):
            if not _is_finite_number(value):
                evidence = f"{self.path} has {one_line(json.dumps(value), 50)} at point {point}"
                raise GoldenError(f"a golden value of {name} is not a finite number", evidence)
        return list(map(float, listed))

    def check_replaceable(self, name: str) -> None:
        """Refuse an entry that is not a list, as `accept` would overwrite what it holds."""
        if not isinstance(self.entries.get(name, []), list):
            raise GoldenError(f"the golden values of {name} are not a list", self.path, _REPAIR)

    def encode(self) -> bytes:
        """Write one number to a line, so that a diff shows which points changed."""
        text = json.dumps(self.entries, indent=2, ensure_ascii=False) + "\n"
        data = text.encode(errors="backslashreplace")
        check_size(self.path, len(data))
        return data


class GoldenValues(NamedTuple):
    """What a cell is compared with: the lists that could be read, and why another could not."""

    by_metric: Mapping[str, list[float]]
    error: GoldenError | None = None


NO_GOLDEN = GoldenValues({})


def golden_values(settings: Settings, source: Files, root: Path) -> GoldenValues:
    """Read the cell's values from the source as the run froze it."""
    if settings.golden is None:
        return NO_GOLDEN
    checkout = None if settings.ref or settings.repo else root
    try:
        file = _read_frozen(settings.golden, source, checkout)
    except GoldenError as error:
        return GoldenValues({}, error)
    by_metric, errors = {}, []
    for name in settings.golden_metrics:
        try:
            by_metric[name] = file.values(name)
        except GoldenError as error:
            errors.append(error)
    return GoldenValues(by_metric, next(iter(errors), None))


def check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        detail = f"the golden file is over the limit of {MAX_BYTES >> 20} MiB"
        raise GoldenError(detail, path, "print fewer points, or give each cell a file of its own")


def _read_frozen(path: str, source: Files, checkout: Path | None) -> GoldenFile:
    """`checkout` is the folder that the source came from. It is None for a revision's."""
    index = source_index(source)
    file = index.files.get(path)
    target = path
    if file is None or file.link is not None:
        links = {each.path: each.link for each in source.files if each.link is not None}
        target = follow_links(path, links)[-1]
        file = index.files.get(target)
    if target.partition("/")[0] in ("", ".."):
        fix = "put the file itself in the project"
        raise GoldenError("the golden file is behind a link that leaves the source", path, fix)
    if target in index.folders:
        raise GoldenError("the golden file is a folder", path, "name a JSON file in golden")
    if file is None:
        if checkout and _is_ignored(checkout, target):
            fix = "stop ignoring it, or add it with git add --force"
            raise GoldenError("git ignores the golden file, so no run sees it", target, fix)
        where = path if checkout else f"the revision that the cell runs has no {path}"
        raise GoldenError("the golden file is absent", where)
    check_size(path, file.size)
    return GoldenFile.parse(path, b"".join(source.content(file)))


def accept_command(cell_ids: Iterable[str]) -> str:
    return shlex.join(["matrixkit", "accept", *map(as_argument, cell_ids)])


def _is_ignored(checkout: Path, path: str) -> bool:
    return os.path.isfile(checkout / path) and bool(git_line(checkout, "check-ignore", f"./{path}"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge can leave a name twice, and then it is unclear which list is meant."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has {name!r} more than once")
    return dict(pairs)


def _is_finite_number(value: Any) -> bool:
    try:
        return type(value) in (int, float) and math.isfinite(value)
    except OverflowError:
        return False
