"""Which changed files a cell uses by name, beyond its own folder.

Scripts are read, not run. This errs towards finding too much: a word counts if the source has
such a path.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, filterfalse
from pathlib import PurePosixPath

from matrixkit.model.cell import Cell
from matrixkit.model.settings import Settings
from matrixkit.model.shell import step_arguments
from matrixkit.source.listing import Listing, follow_links

# With no path to go by, these look through the whole folder that they run in.
_SEARCHING = re.compile(r"(?<![\w./-])(pytest|py\.test|unittest|make|tox|nox|ctest)(?![\w./-])(.*)")
# Anything larger is data.
_MAX_SCRIPT_BYTES = 256 << 10
_PROSE = (".md", ".rst", ".gitignore", ".dockerignore")
_URL = re.compile(r"(?<!file)://\S+")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
# A variable, a command's output, or a field of a format string.
_UNKNOWN = re.compile(r"\$\{[^{}\n]*\}|\$\([^()\n]*\)|\$[\w@]+|(?<=/)\{[^{}\s]*\}|\{\w*\}(?=/)")
# The default in `${X:-a}`, or the command in `$(a)`. Each may hold another.
_IN_EXPANSION = re.compile(
    r"\$\{\w+:?[-=+]((?:[^{}\n]|\{[^{}\n]*\})*)\}|\$\(((?:[^()\n]|\([^()\n]*\))*)\)"
)
_WORD = re.compile(r"[\w.+@*?/-]+")
_QUOTED = re.compile(r"\"([^\"\n]*)\"|'([^'\n]*)'")
_IMPORT = re.compile(
    r"\bfrom[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^()]*\)|.*)|\bimport[ \t]+([\w., \t]+)"
)
_CHANGE_OF_FOLDER = re.compile(r"\b(?:cd|pushd)[ \t]+([^;&|\n]+)")
_COMMENT = re.compile(r"^[ \t]*# .*", re.MULTILINE)
_HANDLES_PATHS = re.compile(r"Path\(|join\(|listdir|walk\(|glob|chdir|cwd|sys\.path|/ *[\"']")
_LOOKS_UPWARD = re.compile(r"sys\.path|\.parents?\b|dirname")
_ALL_ARGUMENTS = re.compile(r'"?\$\{?[@*]\}?"?|@args')
_MODULE = re.compile(r"(?<!\S)-m[ \t]+([\w.]+)")
# The parts of `os.path.join(here, "..", "a")` and `here / "examples" / "a"`.
_PATH_JOIN = re.compile(r"[\"'][ \t]*[,/][ \t]*[\"']")


class Uses:
    def __init__(self, source: Listing, links: Mapping[str, str], changed: frozenset[str]) -> None:
        """`source` has the deleted files too."""
        self._source = source
        self._changed = changed
        self._references = References(source, links)
        self._in_file = cache(self._references.in_file)
        # For each working folder, the paths from which no change can be reached.
        self._unaffected: dict[str, set[str]] = defaultdict(set)
        self._first_reached = cache(self._search)

    def named(self, cell: Cell, settings: Settings) -> list[str]:
        """List the paths that the cell's settings name."""
        variables = {**settings.env, **cell.variables}
        workdir = settings.workdir
        # A bare `*` or `$X` names no more than `.` does, and the user has said what counts.
        in_command = partial(self._references.in_command, vague=not settings.only_if_changed)
        found = set(self._references.path(workdir)) - {"."}
        for text in (*chain(*settings.scripts), *settings.args):
            found |= in_command(text, workdir, variables)
        # Only a script without a folder of its own means all of the project by `.`.
        if cell.path or workdir != "." or settings.only_if_changed:
            found -= {"."}
        elif any(map(self._searches_all, _commands(settings))):
            found.add(".")
        steps = [text for step in settings.setup for text in (*step.run, *step.env.values())]
        for text in (*steps, *settings.preflight, *variables.values()):
            # `pip install .` and `PYTHONPATH=.` are about the package, not the examples.
            found |= in_command(text, workdir, variables) - {"."}
        for path in self._mounted(settings):
            found.update(self._references.path(path))
        return sorted(found)

    def changed_golden(self, settings: Settings) -> str | None:
        """Find a change to the golden file, or to a link on the way to it."""
        paths = self._references.path(settings.golden) if settings.golden else ()
        return next(self.changed_in(paths), None)

    def changed_in(self, paths: Iterable[str]) -> Iterator[str]:
        for path in paths:
            yield from (file for file in self._source.under(path) if file in self._changed)

    def changed_behind(self, paths: Iterable[str], workdir: str) -> str | None:
        """Find a changed file among these paths, those that their files name, and so on."""
        for path in paths:
            if changed := self._first_reached(path, workdir):
                return changed
        return None

    def _search(self, start: str, workdir: str) -> str | None:
        unaffected = self._unaffected[workdir]
        seen, waiting = {start}, [start]
        while waiting:
            path = waiting.pop()
            if path in self._changed:
                return path
            if path in self._source.file_set:
                # A library is read once, and not again for each folder that a cell runs in.
                is_library = not path.endswith(".sh") and not path.startswith(f"{workdir}/")
                following = self._in_file(path, "." if is_library else workdir)
            else:
                following = set(self._source.under(path))
            new = following - seen - unaffected
            seen |= new
            waiting += sorted(new)
        unaffected |= seen
        return None

    def _searches_all(self, script: str) -> bool:
        for tool, rest in _SEARCHING.findall(script):
            is_given_paths = self._references.in_command(rest, ".", {}) - {"."}
            if not is_given_paths or tool not in ("pytest", "py.test"):
                return True
        return False

    def _mounted(self, settings: Settings) -> Iterator[str]:
        root = self._source.root
        mounts = [*settings.mounts, *(mount for step in settings.setup for mount in step.mounts)]
        sources = [mount.source for mount in mounts]
        sources += [str(volume).split(":")[0] for volume in settings.docker.get("volumes") or ()]
        for source in sources:
            path = (root / os.path.expanduser(source)).resolve()
            if root.is_relative_to(path):
                yield "."
            elif path.is_relative_to(root):
                yield path.relative_to(root).as_posix()


class References:
    """Finds the files and folders that a command or script names, from the project root."""

    def __init__(self, source: Listing, links: Mapping[str, str]) -> None:
        self._source = source
        self._links = links
        self._children: dict[str, set[str]] = {}
        for path in (*source.files, *(source.folders - {"."})):
            folder, name = posixpath.split(path)
            self._children.setdefault(folder or ".", set()).add(name)
        self._cached_path = cache(self.path)

    def in_command(
        self, text: str, workdir: str, variables: Mapping[str, str], *, vague: bool = True
    ) -> set[str]:
        """Find what a setting's text names, from the project root or the folder that it runs in.

        With `vague`, a word that has no part of a name, such as `$X`, names all that it may be.
        """
        text = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)
        words = _words(text)
        if not vague:
            words = set(filterfalse(_is_vague, chain(words, _words_in_expansions(text))))
        return self._in_text(text, words, (workdir, "."))

    def in_file(self, path: str, workdir: str) -> set[str]:
        """Find what a file names or, for a link, what it leads to."""
        if path in self._links:
            return set(self.path(path))
        folder = posixpath.dirname(path) or "."
        text = _COMMENT.sub("", self._read(path))
        words = set(filter(_is_specific, _words(text)))
        # A plain word is the name of a folder mostly by chance, unless it is used as a path.
        paths = {word for word in words if "/" in word or "." in word}
        paths.update(_strings_used_as_paths(text))
        # A program that climbs from its own folder may look in any folder above it.
        above = map(str, PurePosixPath(folder).parents) if _LOOKS_UPWARD.search(text) else []
        named = self._in_text(text, paths, (folder, workdir, ".", *above))
        if not path.endswith(".py"):
            named |= self._in_text(text, words - paths, (folder, workdir))
        # Such as in `cd ../..`, which says where to look and not what to use.
        return {each for each in named if each != "." and not path.startswith(f"{each}/")}

    def path(self, path: str) -> list[str]:
        """List the links on the way to a path, and where it ends if that is in the source."""
        *passed, end = follow_links(path, self._links)
        exists = end in self._source.file_set or end in self._source.folders
        return [*passed, end] if exists else passed

    def _read(self, path: str) -> str:
        if path.endswith(_PROSE):
            return ""
        try:
            with (self._source.root / path).open("rb") as file:
                data = file.read(_MAX_SCRIPT_BYTES + 1)
        except OSError:
            return ""
        is_script = len(data) <= _MAX_SCRIPT_BYTES and b"\0" not in data
        return data.decode(errors="replace") if is_script else ""

    def _in_text(self, text: str, words: set[str], starts: Sequence[str]) -> set[str]:
        found: set[str] = set()
        entered = {end for start in starts for end in self._entered(text, start)}
        for start in {*starts, *entered}:
            for word in words:
                found.update(self._find(start, word))
        for module in _modules(text):
            found.update(self._module(module, starts))
        return found

    def _entered(self, text: str, start: str) -> Iterator[str]:
        """Yield the folders that a script changes to."""
        for target in _CHANGE_OF_FOLDER.findall(text):
            for word in filter(_is_specific, _words(target)):
                yield from (end for end in self._find(start, word) if end in self._source.folders)

    def _find(self, start: str, word: str) -> list[str]:
        parts = word.split("/")
        if len(parts) == 1 or parts[0] not in ("", "*"):
            return self._expand(start, parts)
        # It starts at `/workspace`, `$ROOT` or the like, so any end of it may be a path here.
        found = []
        for first in range(1, len(parts)):
            if parts[first].strip("*?") and parts[first:] != ["."]:
                found += self._expand(start, parts[first:])
        return found

    def _expand(self, start: str, parts: Sequence[str]) -> list[str]:
        found, here = [], [start]
        for part in parts:
            if "**" in part:
                break
            steps = [f"{folder}/{name}" for folder in here for name in self._names(folder, part)]
            ways = [self._cached_path(step) for step in steps]
            found += [link for way in ways for link in way if link in self._links]
            here = [way[-1] for way in ways if way and way[-1] not in self._links]
        return [*found, *here]

    def _names(self, folder: str, part: str) -> list[str]:
        if "*" in part or "?" in part:
            return fnmatch.filter(self._children.get(folder, ()), part)
        is_there = part in ("", ".", "..") or part in self._children.get(folder, ())
        return [part or "."] if is_there else []

    def _module(self, name: str, starts: Sequence[str]) -> Iterator[str]:
        """Yield the files that Python runs to import a module."""
        levels = len(name) - len(name.lstrip("."))
        roots = [starts[0] + "/.." * (levels - 1)] if levels else [*starts, "src"]
        for root in roots:
            stem = root
            for part in name.lstrip(".").split("."):
                stem += f"/{part}"
                yield from self._cached_path(f"{stem}.py")
                yield from self._cached_path(f"{stem}/__init__.py")
            yield from self._cached_path(f"{stem}/__main__.py")


def _commands(settings: Settings) -> Iterator[str]:
    """Yield the cell's commands with their `args`, which may name what to use."""
    given = step_arguments(settings.steps, settings.shell, settings.args)
    steps = zip((step.run for step in settings.steps), given, strict=True)
    for commands, args in ((settings.run, settings.args), *steps):
        for command in commands:
            yield _with_arguments(command, args) if args else command
    for service in settings.services.values():
        yield from service.run


def _with_arguments(command: str, args: Sequence[str]) -> str:
    words = shlex.join(args)
    if _ALL_ARGUMENTS.search(command):
        return _ALL_ARGUMENTS.sub(lambda _: words, command)
    return f"{command.rstrip()} {words}"


def _words(text: str) -> set[str]:
    text = _UNKNOWN.sub("*", _UNKNOWN.sub("*", _URL.sub(" ", text)))
    # A path with a space in it.
    words = {"".join(match) for match in _QUOTED.findall(text)}
    unquoted = text.replace('"/', "/").replace('/"', "/")
    for version in {text, unquoted, _PATH_JOIN.sub("/", text)}:
        words.update(_WORD.findall(version))
    # As in `-Iexamples/a`, and hydra's or curl's `@file`.
    words |= {word[2:] for word in words if word.startswith("-") and "/" in word}
    words |= {word[1:] for word in words if word.startswith("@")}
    return {word for word in words if word.strip("/") and len(word) < 1000}


def _words_in_expansions(text: str) -> Iterator[str]:
    """Yield the words that `_words` hides behind a `*`."""
    for match in _IN_EXPANSION.findall(text):
        inner = "".join(match)
        yield from _words(inner)
        yield from _words_in_expansions(inner)


def _is_vague(word: str) -> bool:
    """Whether it has only wildcards and punctuation, as from `$X`, `./$X` or `$NAME.$TYPE`."""
    return "*" in word and ".." not in word.split("/") and not any(map(str.isalnum, word))


def _strings_used_as_paths(text: str) -> Iterator[str]:
    for line in filter(_HANDLES_PATHS.search, text.splitlines()):
        strings = ("".join(match) for match in _QUOTED.findall(line))
        yield from (each for each in strings if each.strip("/") and _is_specific(each))


def _is_specific(word: str) -> bool:
    """Whether a word may be a path. Mostly wildcards is a product, comment or format string."""
    if "*" not in word and "?" not in word:
        return True
    if word.startswith("../") and word.strip("./*?"):
        return True
    folders = word.split("/")[:-1]
    if any(folder.strip(".") and not {"*", "?"} & set(folder) for folder in folders):
        return True
    return word.startswith("*/") and "*" not in word.rpartition("/")[2]


def _modules(text: str) -> Iterable[str]:
    found = set(_MODULE.findall(text))
    for package, members, plain in _IMPORT.findall(text):
        found.update(re.findall(r"[\w.]+", plain))
        if package:
            joint = "" if package.endswith(".") else "."
            found.add(package)
            found.update(package + joint + member for member in re.findall(r"\w+", members))
    return found
