"""The Python environments of an attempt, from what `matrixkit_environment.py` wrote of each."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from matrixkit.model.requirements import canonical

INFO_FOLDER = re.compile(r"([A-Za-z0-9][\w.]*)-(\d[\w.!+]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_IN_SLOT = re.compile(r".*[/\\]live[/\\](?:workspace[/\\])?(.+)")
_OF_PROBE = "environment "


class Installed(Struct, frozen=True):
    version: str
    # The text of its direct_url.json. Empty for one from an index.
    origin: str


@dataclass
class Environment:
    """One environment at one moment."""

    # From the hooks: `script`, `other` or `tool`, for what the process ran. From the probe at the
    # end: `installed` if it got `packages`, `unwatched` if it may have been used, or `unreadable`.
    role: str
    prefix: str = ""
    time: float = 0.0
    markers: dict[str, str] = field(default_factory=dict)
    threads: str = ""
    # As in `Sandbox.report`, in the order of `sys.path`.
    package_lines: list[str] = field(default_factory=list)

    @property
    def python(self) -> str:
        return self.markers.get("python_full_version", "") + self.threads

    @property
    def was_used(self) -> bool:
        return self.role in ("script", "other")

    @property
    def in_slot(self) -> str | None:
        """Its path from a host slot or that slot's workspace, which is the same in every run."""
        found = _IN_SLOT.fullmatch(self.prefix)
        return found[1] if found else None

    def copies_of(self, name: str) -> list[Installed]:
        """List those in the first folder that has any. There are several after a broken upgrade."""
        origins: dict[str, str] = {}
        found: list[tuple[str, str, str]] = []
        for line in self.package_lines:
            word, second, rest = line.split(" ", 2)
            folder, info = posixpath.split(rest)
            if word == "direct":
                origins.setdefault(second, rest)
            elif (parts := INFO_FOLDER.fullmatch(info)) and canonical(parts[1]) == name:
                found.append((folder, info, parts[2]))
        first = [(info, version) for folder, info, version in found if folder == found[0][0]]
        return [Installed(version, origins.get(info, "")) for info, version in first]


def read_environments(lines: Iterable[str]) -> Iterator[Environment]:
    current = None
    for line in lines:
        word, _, rest = line.partition(" ")
        if word == "role":
            if current:
                yield current
            current = Environment(rest)
        elif current:
            _add(current, word, rest)
    if current:
        yield current


def _add(environment: Environment, word: str, rest: str) -> None:
    if word == "prefix":
        environment.prefix = rest
    elif word == "threads":
        environment.threads = rest
    elif word == "time" and re.fullmatch(r"\d+\.\d+", rest):
        environment.time = float(rest)
    elif word == "marker":
        name, _, value = rest.partition(" ")
        environment.markers[name] = value
    elif word in ("package", "direct") and " " in rest:
        environment.package_lines.append(f"{word} {rest}")


def probed_environments(report: Iterable[str]) -> list[Environment] | None:
    """Read the probe's part of a job's report. None unless it ran to its end."""
    lines = [line.removeprefix(_OF_PROBE) for line in report if line.startswith(_OF_PROBE)]
    return list(read_environments(lines)) if "end" in lines else None
