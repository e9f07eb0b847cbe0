"""The source files that a command or a script names, found by reading it and not by running it.

This errs towards finding too much: a word counts if the source has such a path.
"""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from matrixkit.source.listing import Listing, way_to

_LARGEST_SCRIPT = 1 << 20
_PROSE = (".md", ".rst")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
# A variable, a command's output, or a field of a format string.
_UNKNOWN = re.compile(r"\$\{[^{}\n]*\}|\$\([^()\n]*\)|\$[\w@]+|(?<=/)\{[^{}\s]*\}|\{\w*\}(?=/)")
_WORD = re.compile(r"[\w.+@*?/-]+")
_QUOTED = re.compile(r"\"([^\"\n]* [^\"\n]*)\"|'([^'\n]* [^'\n]*)'")
_IMPORT = re.compile(
    r"\bfrom[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^()]*\)|.*)|\bimport[ \t]+([\w., \t]+)"
)
_MODULE = re.compile(r"(?<!\S)-m[ \t]+([\w.]+)")
# The parts of `os.path.join(here, "..", "a")` and `here / "examples" / "a"`.
_JOINT = re.compile(r"[\"'][ \t]*[,/][ \t]*[\"']")


class References:
    """Paths are from the project root, and may be of files or of folders."""

    def __init__(self, source: Listing, links: Mapping[str, str]) -> None:
        self._source = source
        self._links = links
        self._children: dict[str, list[str]] = {}
        for path in (*source.files, *(source.folders - {"."})):
            folder, name = posixpath.split(path)
            self._children.setdefault(folder or ".", []).append(name)
        self._resolve = cache(self._find)

    def in_command(self, text: str, workdir: str, variables: Mapping[str, str]) -> set[str]:
        """What a setting's text names, from the project root or the folder that it runs in."""
        text = _VARIABLE.sub(lambda match: variables.get(match[1] or match[2], match[0]), text)
        return self._in_text(text, (workdir, "."), is_command=True)

    def in_file(self, path: str, workdir: str) -> set[str]:
        """What a file names, or for a link, what it leads to."""
        if path in self._links:
            return set(self.path(path))
        folder = posixpath.dirname(path) or "."
        named = self._in_text(self._read(path), (folder, workdir, "."), is_command=False)
        # Such as in `cd ../..`, which says where to look and not what to use.
        return {each for each in named if each != "." and not path.startswith(f"{each}/")}

    def path(self, path: str) -> list[str]:
        """The links on the way to it, and where it ends if that is in the source."""
        *passed, end = way_to(path, self._links)
        exists = end in self._source.file_set or end in self._source.folders
        return [*passed, end] if exists else passed

    def _read(self, path: str) -> str:
        if path.endswith(_PROSE):
            return ""
        try:
            with (self._source.root / path).open("rb") as file:
                return file.read(_LARGEST_SCRIPT).decode(errors="replace")
        except OSError:
            return ""

    def _in_text(self, text: str, starts: Sequence[str], *, is_command: bool) -> set[str]:
        found: set[str] = set()
        for word in _words(text):
            # In a script, a bare `*` is more often a product than all the files.
            if is_command or not word.startswith(("*", "?")) or "/" in word:
                for start in starts:
                    found.update(self._resolve(start, word))
        for module in _modules(text):
            found.update(self._module(module, starts))
        # After `cd examples`, or with it on PYTHONPATH, a script may name what is in there.
        entered = [each for each in found if each in self._source.folders and each != "."]
        for word in _words(text) if entered and "cd " in text else ():
            for folder in entered if "/" in word else ():
                found.update(self._resolve(folder, word))
        return found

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
            ways = [self.path(step) for step in steps]
            found += [link for way in ways for link in way if link in self._links]
            here = [way[-1] for way in ways if way and way[-1] not in self._links]
        return [*found, *here]

    def _names(self, folder: str, part: str) -> list[str]:
        if "*" in part or "?" in part:
            return fnmatch.filter(self._children.get(folder, ()), part)
        return [part or "."]

    def _module(self, name: str, starts: Sequence[str]) -> Iterator[str]:
        """The files that Python runs to import it."""
        levels = len(name) - len(name.lstrip("."))
        roots = [starts[0] + "/.." * (levels - 1)] if levels else [*starts, "src"]
        for root in roots:
            stem = root
            for part in name.lstrip(".").split("."):
                stem += f"/{part}"
                yield from self.path(f"{stem}.py")
                yield from self.path(f"{stem}/__init__.py")
            yield from self.path(f"{stem}/__main__.py")


def _words(text: str) -> set[str]:
    text = _UNKNOWN.sub("*", _UNKNOWN.sub("*", text))
    words = {"".join(match) for match in _QUOTED.findall(text)}
    for version in (text, text.replace('"', ""), _JOINT.sub("/", text)):
        words.update(_WORD.findall(version))
    # As in `-Iexamples/a`, and hydra's or curl's `@file`.
    words |= {word[2:] for word in words if word.startswith("-") and "/" in word}
    words |= {word[1:] for word in words if word.startswith("@")}
    return {word for word in words if word.strip("/") and len(word) < 1000}


def _modules(text: str) -> Iterable[str]:
    found = set(_MODULE.findall(text))
    for package, members, plain in _IMPORT.findall(text):
        found.update(re.findall(r"[\w.]+", plain))
        if package:
            joint = "" if package.endswith(".") else "."
            found.add(package)
            found.update(package + joint + member for member in re.findall(r"\w+", members))
    return found
