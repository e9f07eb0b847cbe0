"""Requirements files: which a repository has, and what else pip reads to install them."""

from __future__ import annotations

import posixpath
import re
import shlex
from dataclasses import dataclass, field

from matrixkit.init.repository import Repository
from matrixkit.source.listing import joined

_KIND = r"tests?|testing|dev"
_NAMED = re.compile(
    rf"(?:requirements/|tests?/)?(?:(?:{_KIND})[-_])?requirements(?:[-_.](?:{_KIND}))?\.txt"
    rf"|requirements/(?:base|common|main|runtime|{_KIND})\.txt"
)
_COMMENT = re.compile(r"(?:^|\s)#.*", re.MULTILINE)
_OPTION = re.compile(
    r"(?:(?P<include>-[rc]|--requirement|--constraint)|(?P<editable>-e|--editable)"
    r"|(?P<links>-f|--find-links))[\s=]*"
)
_LOCAL = re.compile(r"(?:[\w.\[\], -]+@\s*)?file:(?://)?(.*)|(\..*|[\w.-]+/.*|[^\s:]+\.whl\b.*)")


@dataclass
class Requirements:
    files: list[str]
    # All that pip reads of the source: the files, those that they include, and local packages.
    inputs: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    # Whether a line names the root project, as `-e .` or as `.`.
    links_project: bool = False
    copies_project: bool = False
    # Whether a line has a path that counts from the folder in which pip runs.
    has_paths: bool = False

    def options(self, folder: str = ".") -> str:
        paths = (posixpath.relpath(f"/{path}", f"/{folder}") for path in self.files)
        return " ".join(f"-r {shlex.quote(path)}" for path in paths)


def project_requirements(repository: Repository) -> tuple[list[str], list[str]]:
    """Find the files for all of the project, and those for its tests alone."""
    files = sorted(filter(_NAMED.fullmatch, repository.visible), key=len)
    for_tests = [path for path in files if "test" in path]
    # Where there is a file for tests, that for development adds only editors' tools.
    if for_tests:
        files = [path for path in files if "dev" not in path]
    return [path for path in files if path not in for_tests], for_tests


def read_requirements(repository: Repository, files: list[str], folder: str = ".") -> Requirements:
    """Follow the files as pip does when it runs in that folder."""
    found = Requirements(files, list(files))
    unread = list(files)
    while unread:
        path = unread.pop(0)
        text = _COMMENT.sub("", repository.text(path).replace("\\\n", ""))
        for line in filter(None, map(str.strip, text.split("\n"))):
            found.lines.append(line)
            option = _OPTION.match(line)
            kind = option.lastgroup if option else None
            value = line[option.end() if option else 0 :].strip("\"'")
            beside = joined(posixpath.dirname(path), value)
            if kind == "include":
                if beside in repository.files and beside not in found.inputs:
                    found.inputs.append(beside)
                    unread.append(beside)
            elif kind == "links" and beside in repository.folders:
                found.inputs.append(beside)
            else:
                _add_local(found, repository, value, folder, kind)
    return found


def _add_local(
    found: Requirements, repository: Repository, value: str, folder: str, kind: str | None
) -> None:
    if local := _LOCAL.fullmatch(value):
        value = local[1] or local[2] or ""
    elif kind is None:
        return
    path = joined(folder, re.split(r"[\[;#\"']|\s+--", value)[0].strip())
    if path not in repository.files and path not in repository.folders:
        return
    found.has_paths = True
    if path != ".":
        found.inputs.append(path)
    elif kind == "editable":
        found.links_project = True
    else:
        found.copies_project = True
