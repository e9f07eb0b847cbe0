"""Settings that are valid, but let a result drift or a cell go unrun."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import cache

from matrixkit.check.findings import Location, Problem, Rule, SettingRef
from matrixkit.check.source_reader import SourceReader
from matrixkit.config.lock import LOCK_FILE, read_lock
from matrixkit.config.values import gitignore
from matrixkit.executors.docker import dockerfile
from matrixkit.model.cell import Cell
from matrixkit.model.errors import suggest
from matrixkit.model.settings import Build, Settings
from matrixkit.plan.changes import Changes
from matrixkit.plan.project import Project

_MOVING_TAGS = {"latest", "nightly", "main", "master", "dev", "edge", "stable", "rolling", "head"}
_DATE_OR_COMMIT = re.compile(r"\d{4}[-_.]?\d\d[-_.]?\d\d|\b[0-9a-f]{7,}\b")
_REQUIREMENTS = re.compile(r"(?:\s-[rc]|--requirement|--constraint)[\s=]+[\"']?([\w./-]+)")


def is_floating(image: str) -> bool:
    """Whether the tag is one that its publisher moves: it names no version, date or commit."""
    tag = image.rpartition("/")[2].partition(":")[2]
    if "@" in image or _DATE_OR_COMMIT.search(tag):
        return False
    return not re.search(r"\d", tag) or bool(_MOVING_TAGS & set(re.split(r"[-_.]", tag.lower())))


class SettingsCheck:
    def __init__(self, project: Project, reader: SourceReader, today: str) -> None:
        self._reader = reader
        self._lock = read_lock(project.root)
        self._today = today
        self._matches_a_file = cache(self._find_match)
        self._change_to = cache(lambda path: Changes(project, [path]))

    def problems(self, cell: Cell, settings: Settings) -> Iterator[Problem]:
        yield from self._images(settings)
        if build := settings.image_build:
            yield from self._absent_from_dockerfile(build)
        if settings.quarantine and not settings.quarantine.holds_on(self._today):
            yield Problem(
                Rule.EXPIRED_QUARANTINE,
                SettingRef("quarantine"),
                f"the quarantine ended on {settings.quarantine.until}",
                "the cell's failures turn the run red again",
                "remove it if the cell is fixed, or set a later date",
            )
        for pattern in settings.only_if_changed:
            if not self._matches_a_file(pattern):
                excludes = pattern.startswith("!")
                yield Problem(
                    Rule.UNMATCHED_PATTERN,
                    SettingRef("only_if_changed", pattern),
                    f"the only_if_changed pattern {pattern!r} matches no file",
                    "it leaves nothing out" if excludes else "no change selects the cell by it",
                    "correct it, as a .gitignore line from the project root, or remove it",
                )
        yield from self._unwatched(cell, settings)

    def _find_match(self, pattern: str) -> bool:
        spec = gitignore(pattern.removeprefix("!"))
        return any(map(spec.match_file, self._reader.files.files))

    def _images(self, settings: Settings) -> Iterator[Problem]:
        used: list[tuple[str, Location | SettingRef]] = []
        if settings.image:
            used.append((settings.image, SettingRef("image")))
        elif build := settings.image_build:
            text = self._reader.read(build.dockerfile) or ""
            for base in dockerfile.bases_to_pin(text, build):
                used.append((base, Location(build.dockerfile, _line_with(base, text))))
        for image, where in used:
            if is_floating(image) and not self._lock.covers(image):
                yield Problem(
                    Rule.FLOATING_IMAGE,
                    where,
                    f"the tag of {image} floats",
                    "a cell can turn red with no change of yours, and cannot be rerun as it was",
                    f"name a version, add its digest as @sha256:..., or pin it in {LOCK_FILE}",
                )

    def _absent_from_dockerfile(self, build: Build) -> Iterator[Problem]:
        text = self._reader.read(build.dockerfile)
        if text is None or dockerfile.other_syntax(text):
            return
        for name in dockerfile.undeclared_args(text, build):
            yield Problem(
                Rule.NOT_IN_DOCKERFILE,
                SettingRef("build"),
                f"{build.dockerfile} has no ARG {name}",
                "the image is the same whatever that arg's value",
                "correct the arg's name, or declare it in the Dockerfile",
            )
        names = [stage.name for stage in dockerfile.stages(text) if stage.name]
        if build.target and build.target.lower() not in names:
            yield Problem(
                Rule.NOT_IN_DOCKERFILE,
                SettingRef("build"),
                f"{build.dockerfile} has no stage {build.target}",
                "the image cannot be built",
                suggest(build.target, names),
            )

    def _unwatched(self, cell: Cell, settings: Settings) -> Iterator[Problem]:
        if not settings.only_if_changed or settings.ref or settings.repo:
            return
        scripts = [(".", text) for step in settings.setup for text in step.run]
        scripts += [(settings.workdir, text) for script in settings.scripts for text in script]
        for folder, text in scripts:
            for name in _REQUIREMENTS.findall(text) if "install" in text else ():
                path = posixpath.normpath(f"{folder}/{name}")
                if path in self._reader.files.file_set and not self._change_to(path).reason(cell):
                    yield Problem(
                        Rule.UNWATCHED_REQUIREMENTS,
                        SettingRef("only_if_changed"),
                        f"only_if_changed leaves out {path}, which the cell installs",
                        "a pull request that changes only that file does not run the cell",
                        "add it to only_if_changed, or to the inputs of the set-up step",
                    )


def _line_with(image: str, text: str) -> int | None:
    """Find the line that names an image. None if variables make up the name."""
    written = re.compile(rf"^[^#\n]*?(?<=[\s=\"']){re.escape(image)}(?![^\s\"'])", re.MULTILINE)
    found = written.search(text)
    return text.count("\n", 0, found.end()) + 1 if found else None
