"""The directories or files that a suite turns into cells."""

from __future__ import annotations

import os
import posixpath
import shlex

from msgspec import Struct
from msgspec.structs import replace

from matrixkit.config.suite import Discovery
from matrixkit.config.values import gitignore
from matrixkit.model.cell import Cell
from matrixkit.model.defect import HEAD_BYTES, Defect, DefectKind, defect_in
from matrixkit.model.errors import suggest
from matrixkit.source.listing import Listing, PatternError, glob_filter, joined

_INTERPRETERS = {".sh": "bash", ".bash": "bash", ".py": "python"}


class Discovered(Struct, frozen=True):
    # Its part of the id.
    name: str
    path: str
    workdir: str
    # From the project root. None where discovery cannot tell how to run it.
    script: str | None
    defect: Defect | None

    def run_from(self, workdir: str) -> str | None:
        """Return the default `run`. A name alone could be another folder's script."""
        if self.script is None:
            return None
        path = posixpath.relpath(f"/{self.script}", f"/{workdir}")
        interpreter = _INTERPRETERS.get(posixpath.splitext(path)[1], "bash")
        if path.startswith(("-", "+")):
            path = f"./{path}"
        return f"{interpreter} {shlex.quote(path)}"


def discover(discovery: Discovery, source: Listing) -> list[Discovered]:
    if discovery.root not in source.folders:
        on_disk = (source.root / discovery.root).is_dir()
        raise discovery.node.error(
            f"discover finds nothing: the source has no folder {discovery.root!r}",
            "it is empty, a link, or ignored by git"
            if on_disk
            else suggest(discovery.root, sorted(source.folders, key=len)[:30]),
        )
    if discovery.dirs:
        names = _candidates(discovery, sorted(source.folders - {"."}), suffix="/")
    else:
        names = _candidates(discovery, source.files, suffix="")
    found: dict[str, Discovered] = {}
    # One by one, so that a misspelt pattern cannot hide behind one that finds something.
    for pattern in discovery.dirs or discovery.files:
        try:
            matched = glob_filter(names, [pattern], hidden=False)
        except PatternError as error:
            raise discovery.node.error(error.problem, error.fix) from None
        if discovery.dirs and discovery.script and "**" in pattern:
            script = discovery.script
            matched = [n for n in matched if joined(discovery.root, n, script) in source.file_set]
        if not matched:
            raise discovery.node.error(
                f"discover finds nothing for {pattern} under {discovery.root}",
                "check the pattern and exclude: * stays inside one folder, ** crosses them, "
                "and files that git ignores are not seen",
            )
        describe = _directory if discovery.dirs else _file
        found |= {name: describe(discovery, name, source) for name in matched}
    return [found[name] for name in sorted(found)]


def link_warnings(discovery: Discovery, source: Listing) -> list[str]:
    """Name the links to folders that `dirs` would have found, had they been folders."""
    if not discovery.dirs:
        return []
    # To the source, a link is a file.
    names = _candidates(discovery, source.files, suffix="/")
    root = source.root / discovery.root
    links = []
    for pattern in discovery.dirs:
        script = discovery.script if "**" in pattern else None
        for name in glob_filter(names, [pattern], hidden=False):
            if os.path.isdir(root / name) and (not script or os.path.exists(root / name / script)):
                links.append(joined(discovery.root, name))
    return [
        f"discover makes no cell for {link}, as it is a link to a folder; "
        "add it to exclude and, to test it, give it a suite of its own"
        for link in dict.fromkeys(links)
    ]


def discovered_in_record(cell: Cell, source: Listing) -> Discovered | None:
    """Work out what discovery found for a recorded cell.

    It has a script only if the cell's `run` is the default for that script.
    """
    if cell.path is None:
        return None
    workdir = "." if cell.path in source.file_set else cell.path
    found = Discovered(cell.id, cell.path, workdir, None, None)
    defect = cell.script_defect
    scripts = [defect.script] if defect else source.under(cell.path)
    for script in scripts:
        with_script = replace(found, script=script)
        if cell.settings.run == (with_script.run_from(cell.settings.workdir),):
            return with_script
    return found


def _directory(discovery: Discovery, name: str, source: Listing) -> Discovered:
    path = joined(discovery.root, name)
    if discovery.script is None:
        return Discovered(name, path, path, None, None)
    script = joined(path, discovery.script)
    return Discovered(name, path, path, script, _defect(script, source))


def _file(discovery: Discovery, name: str, source: Listing) -> Discovered:
    path = joined(discovery.root, name)
    stem, extension = posixpath.splitext(name)
    script = path if extension in _INTERPRETERS else None
    return Discovered(stem, path, ".", script, _defect(path, source))


def _candidates(discovery: Discovery, paths: list[str] | tuple[str, ...], suffix: str) -> list[str]:
    """List the paths under the root that are not excluded, from the root."""
    prefix = "" if discovery.root == "." else discovery.root + "/"
    inside = [path[len(prefix) :] for path in paths if path.startswith(prefix)]
    if not discovery.exclude:
        return inside
    excluded = gitignore(*discovery.exclude)
    return [path for path in inside if not excluded.match_file(path + suffix)]


def _defect(script: str, source: Listing) -> Defect | None:
    path = source.root / script
    if script not in source.file_set:
        if path.is_dir():
            return Defect(script, DefectKind.FOLDER)
        return Defect(script, DefectKind.IGNORED if path.exists() else DefectKind.ABSENT)
    try:
        with path.open("rb") as file:
            return defect_in(script, file.read(HEAD_BYTES))
    except OSError as error:
        return Defect(script, DefectKind.UNREADABLE, str(error.strerror))
