"""The files that a build can see, and those of them that it reads."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from matrixkit.executors.docker import dockerfile
from matrixkit.executors.docker.dockerfile import Instruction
from matrixkit.model.settings import Build
from matrixkit.model.text import digest
from matrixkit.source.dockerignore import Dockerignore
from matrixkit.source.frozen import Files

_EVERYTHING = "."
# Variables, quoting and climbing, of which only the builder knows the result.
_UNCERTAIN = re.compile(r"""[$"'\\`]|(?:^|/)\.\.(?:/|$)""")
_QUOTING = re.compile(r"""["'\\]""")
_REMOTE = re.compile(r"\w+://|git@")
# The Dockerfile's reader takes the two halves for two words.
_SPLIT_WORD = re.compile(r"\S[\\`][ \t\r]*\n(?:[ \t]*(?:#.*)?\r?\n)*\S")
_OTHER_MOUNTS = ("cache", "tmpfs", "secret", "ssh")


def ignore_file(source: Files, build: Build) -> str | None:
    present = {file.path for file in source.only(build.ignore_files).files}
    return next((path for path in build.ignore_files if path in present), None)


def visible(source: Files, build: Build, kept: Iterable[str] = ()) -> Files:
    """Return the context, with paths from its folder. Those in `kept` are never ignored."""
    context = source.under(build.dir)
    if (name := ignore_file(source, build)) is None:
        return context
    rules = Dockerignore(dockerfile.read(source, name), name)
    paths = (file.path for file in context.files if not rules.ignores(file.path))
    return context.only([*paths, *kept])


def used(source: Files, build: Build) -> Files:
    """Return the part of the context that the Dockerfile names or, in any doubt, all of it.

    A base image's ONBUILD instructions may read more.
    """
    context = visible(source, build)
    patterns = paths_read(dockerfile.read(source, build.dockerfile), build)
    if _EVERYTHING in patterns:
        return context
    wanted = [pattern.split("/") for pattern in patterns]
    named = [file for file in context.files if _is_named(file.path.split("/"), wanted)]
    # A link may lead the builder to any other file.
    if any(file.link is not None for file in named):
        return context
    return context.only(file.path for file in named)


def inputs_digest(source: Files, build: Build) -> str:
    text = dockerfile.read(source, build.dockerfile)
    context = sorted(used(source, build).entries)
    return digest(text, build.target, sorted(build.args.items()), context)


def paths_read(text: str, build: Build) -> set[str]:
    """List the paths and globs that the needed stages copy or mount. `.` stands for any doubt."""
    if dockerfile.other_syntax(text) or _SPLIT_WORD.search(text):
        return {_EVERYTHING}
    stages = dockerfile.stages_for(text, build)
    instructions = [each for stage in stages for each in stage.instructions]
    return {_as_glob(path) for each in instructions for path in _sources(each)}


def _sources(instruction: Instruction) -> list[str]:
    if instruction.name == "RUN":
        # A flag with a quoted space in it is read only in part, and hides those after it.
        fields = (key + value for mount in instruction.mounts for key, value in mount.items())
        if "--mount" in instruction.rest or any(map(_QUOTING.search, fields)):
            return [_EVERYTHING]
        return [_mounted(mount) for mount in instruction.mounts if _is_of_context(mount)]
    if instruction.name not in ("COPY", "ADD") or instruction.flags.get("from"):
        return []
    try:
        words = json.loads(instruction.rest)
    except ValueError:
        words = None
    if not isinstance(words, list):
        words = instruction.rest.split()
    sources = (str(word) for word in words[:-1])
    return [each for each in sources if not each.startswith("<<") and not _REMOTE.match(each)]


def _is_of_context(mount: dict[str, str]) -> bool:
    return mount.get("type") not in _OTHER_MOUNTS and not mount.get("from")


def _mounted(mount: dict[str, str]) -> str:
    return mount.get("source") or mount.get("src") or _EVERYTHING


def _as_glob(written: str) -> str:
    if _UNCERTAIN.search(written):
        return _EVERYTHING
    parts = []
    for part in posixpath.normpath(written.lstrip("/")).split("/"):
        if "**" in part:
            break
        # Go's character classes are not quite Python's.
        parts.append(re.sub(r"\[.*", "*", part))
    return "/".join(parts) or _EVERYTHING


def _is_named(path: list[str], patterns: list[list[str]]) -> bool:
    """Whether the file is at or below a match of some pattern, or on the way to one."""
    return any(all(map(fnmatchcase, path, pattern)) for pattern in patterns)
