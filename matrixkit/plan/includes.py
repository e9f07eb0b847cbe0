"""Finding and reading all that a config includes, in an order that is the same on any machine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from matrixkit.config.generator import Output
from matrixkit.config.include import (
    MAX_FILES,
    MAX_INCLUDED_BYTES,
    FilePattern,
    Generator,
    Include,
    Included,
)
from matrixkit.config.included import read_file, read_output
from matrixkit.source.listing import Listing, PatternError, glob_filter

_WILDCARD = re.compile(r"[*?[{]")


def read_included(
    includes: Sequence[Include], outputs: Mapping[str, Output], source: Listing, config: Path
) -> list[Included]:
    """`outputs` has each command's, by its script. Limits apply before anything is parsed."""
    contents: list[tuple[str | Generator, bytes]] = []
    seen = {os.path.realpath(config)}
    room = MAX_INCLUDED_BYTES
    for include in includes:
        origins: Iterator[str | Generator]
        if isinstance(include, Generator):
            _check_inputs(include, source)
            origins = iter([include])
        else:
            origins = _new_files(include, source, config, seen)
        for origin in origins:
            if isinstance(origin, Generator):
                data = outputs[origin.script].data
            else:
                data = _read(origin, include, source.root, room)
            room -= len(data)
            if room < 0:
                name = origin.title if isinstance(origin, Generator) else origin
                raise include.node.error(
                    f"{name} takes what is included over the limit of "
                    f"{MAX_INCLUDED_BYTES >> 20} MiB",
                    "use discover and matrix in place of long lists, and move scripts into files",
                )
            contents.append((origin, data))
    return [
        read_output(outputs[origin.script], origin)
        if isinstance(origin, Generator)
        else read_file(data, origin)
        for origin, data in contents
    ]


def matched_by(pattern: FilePattern, source: Listing) -> list[str]:
    """List the files that a path or glob names. As in `discover`, `*` finds no hidden one."""
    if pattern.text in source.file_set:
        return [pattern.text]
    if not _WILDCARD.search(pattern.text):
        return []
    fixed = takewhile(lambda part: not _WILDCARD.search(part), pattern.text.split("/"))
    try:
        return glob_filter(source.under("/".join(fixed) or "."), [pattern.text], hidden=False)
    except PatternError as error:
        raise pattern.node.error(error.problem, error.fix) from None


def _new_files(
    pattern: FilePattern, source: Listing, config: Path, seen: set[str]
) -> Iterator[str]:
    """Yield the pattern's files, less those whose real paths have been seen."""
    # Named by its path, a file may be one that git ignores.
    is_path = os.path.isfile(source.root / pattern.text)
    paths = [pattern.text] if is_path else matched_by(pattern, source)
    real_paths = {path: os.path.realpath(source.root / path) for path in paths}
    if not paths:
        raise _nothing_found(pattern, source)
    if set(real_paths.values()) == {os.path.realpath(config)}:
        raise pattern.node.error(f"{pattern.text!r} names only this config itself", "remove it")
    if len(seen.union(real_paths.values())) > MAX_FILES + 1:
        raise pattern.node.error(
            f"{pattern.text!r} takes the config over the limit of {MAX_FILES:,} included files",
            "narrow the glob, or put several suites in one file",
        )
    for path, real_path in real_paths.items():
        if real_path not in seen:
            seen.add(real_path)
            yield path


def _read(path: str, include: Include, root: Path, room: int) -> bytes:
    """Read at most one byte more than there is room for."""
    if not os.path.isfile(root / path):
        raise include.node.error(f"{path} is a link to no file", "repair or remove it")
    try:
        with (root / path).open("rb") as file:
            return file.read(room + 1)
    except OSError as error:
        problem = f"cannot read {path}: {error.strerror}"
        raise include.node.error(problem, "make it readable") from None


def _nothing_found(pattern: FilePattern, source: Listing) -> Exception:
    text = pattern.text
    problem = f"there is no file {text!r} to include"
    fix = "give a path from the project root"
    if os.path.isdir(source.root / text):
        problem, fix = f"{text!r} is a folder", f"name its files, as in {text}/*.yaml"
    elif " " in text:
        fix += "; write several paths as a list, and a command as {run: COMMAND}"
    elif _WILDCARD.search(text):
        problem = f"{text!r} matches no file to include"
        fix = (
            "give a glob from the project root: * stays inside one folder, ** crosses them, "
            "and neither finds hidden files, links' targets or files that git ignores"
        )
    return pattern.node.error(problem, fix)


def _check_inputs(generator: Generator, source: Listing) -> None:
    """Refuse a misspelt input, with which `--changed` would miss the real one."""
    for pattern in generator.command.inputs or ():
        try:
            found = source.matching([pattern])
        except PatternError as error:
            raise generator.node.error(error.problem, error.fix) from None
        if not found:
            raise generator.node.error(
                f"the input {pattern!r} matches no source file",
                "give a path or glob from the project root that git does not ignore",
            )
