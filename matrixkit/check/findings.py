"""What `check` can find. The rules' names are public: configs and comments use them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from matrixkit.model.syntax import Site


class Rule(Enum):
    ABSENT_SCRIPT = "absent-script"
    EMPTY_SCRIPT = "empty-script"
    CRLF_SCRIPT = "crlf-script"
    ONLY_ECHOES = "only-echoes"
    ONLY_INSTALLS = "only-installs"
    MASKED_PIPE = "masked-pipe"
    IGNORED_STATUS = "ignored-status"
    NEGATED_STATUS = "negated-status"
    UNREAD_ARGS = "unread-args"
    NEVER_RUN = "never-run"
    UNQUOTED_VERSION = "unquoted-version"
    FLOATING_IMAGE = "floating-image"
    EXPIRED_QUARANTINE = "expired-quarantine"
    UNMATCHED_PATTERN = "unmatched-pattern"
    UNWATCHED_REQUIREMENTS = "unwatched-requirements"


@dataclass(frozen=True)
class Location:
    file: str
    # None where it is about the whole file.
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class SettingRef:
    """A place in the config, which differs from cell to cell: a setting, or an item of it."""

    setting: str
    item: str | None = None


@dataclass(frozen=True)
class ScriptRef:
    """One of a cell's scripts in the config, or a line of it."""

    setting: str
    # The way to it inside the setting: a step's index or a service's name, and then the key.
    path: tuple[int | str, ...] = ()
    line: str | None = None
    # How many earlier lines of the script have the same text.
    repeats: int = 0


Place = Location | Site | SettingRef | ScriptRef


@dataclass(frozen=True)
class Problem:
    rule: Rule
    where: Place
    what: str
    why: str
    fix: str


@dataclass(frozen=True)
class Finding:
    """One problem, with all the cells that have it."""

    rule: Rule
    place: Location
    what: str
    why: str
    fix: str
    cells: tuple[str, ...]
