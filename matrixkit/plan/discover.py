"""The directories or files that a suite turns into cells."""

from __future__ import annotations

import posixpath
import shlex
from dataclasses import dataclass

from matrixkit.config.suite import Discovery
from matrixkit.model.errors import suggest
from matrixkit.source.listing import Listing, glob_filter

_INTERPRETERS = {".sh": "bash", ".bash": "bash", ".py": "python"}


@dataclass(frozen=True)
class Found:
    # Its part of the id.
    name: str
    path: str
    workdir: str
    default_run: str | None
    defect: str | None


def discover(discovery: Discovery, source: Listing) -> list[Found]:
    if discovery.root not in source.folders:
        on_disk = (source.root / discovery.root).is_dir()
        raise discovery.node.error(
            f"discover finds nothing: the source has no folder {discovery.root!r}",
            "it is empty, a link, or ignored by git"
            if on_disk
            else suggest(discovery.root, sorted(source.folders, key=len)[:30]),
        )
    found = _directories(discovery, source) if discovery.dirs else _files(discovery, source)
    if not found:
        patterns = ", ".join(discovery.dirs or discovery.files)
        raise discovery.node.error(
            f"discover finds nothing for {patterns} under {discovery.root}",
            "check the pattern and exclude: * stays inside one folder, ** crosses them, "
            "and files that git ignores are not seen",
        )
    return found


def _directories(discovery: Discovery, source: Listing) -> list[Found]:
    folders = _candidates(discovery, sorted(source.folders - {"."}), suffix="/")
    fixed_depth = set(
        glob_filter(folders, [p for p in discovery.dirs if "**" not in p], hidden=False)
    )
    found = []
    for name in glob_filter(folders, discovery.dirs, hidden=False):
        path = posixpath.normpath(posixpath.join(discovery.root, name))
        if discovery.script is None:
            found.append(Found(name, path, path, None, None))
            continue
        script = posixpath.join(path, discovery.script)
        if name in fixed_depth or script in source.file_set:
            run = _command(discovery.script) or f"bash {_quoted(discovery.script)}"
            found.append(Found(name, path, path, run, _defect(script, source)))
    return found


def _files(discovery: Discovery, source: Listing) -> list[Found]:
    found = []
    files = _candidates(discovery, source.files, suffix="")
    for name in glob_filter(files, discovery.files, hidden=False):
        path = posixpath.normpath(posixpath.join(discovery.root, name))
        stem = posixpath.splitext(name)[0]
        found.append(Found(stem, path, ".", _command(path), _defect(path, source)))
    return found


def _candidates(discovery: Discovery, paths: list[str] | tuple[str, ...], suffix: str) -> list[str]:
    """The paths under the root that are not excluded, from the root."""
    prefix = "" if discovery.root == "." else discovery.root + "/"
    inside = [path[len(prefix) :] for path in paths if path.startswith(prefix)]
    if not discovery.exclude:
        return inside
    from pathspec import GitIgnoreSpec

    try:
        excluded = GitIgnoreSpec.from_lines(discovery.exclude)
    except ValueError as error:
        raise discovery.node.error(f"exclude: {error}", "write it as in a .gitignore") from None
    return [path for path in inside if not excluded.match_file(path + suffix)]


def _command(script: str) -> str | None:
    interpreter = _INTERPRETERS.get(posixpath.splitext(script)[1])
    return f"{interpreter} {_quoted(script)}" if interpreter else None


def _quoted(script: str) -> str:
    return shlex.quote(f"./{script}" if script.startswith(("-", "+")) else script)


def _defect(script: str, source: Listing) -> str | None:
    path = source.root / script
    if script not in source.file_set:
        return f"{script} is absent from the source" + (": git ignores it" if path.exists() else "")
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        return f"{script} cannot be read: {error.strerror}"
    return f"{script} is empty" if len(start) < 4096 and not start.strip() else None
