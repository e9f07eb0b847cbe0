"""What `check` can find. The rules' names are public: configs and comments use them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from matrixkit.model.syntax import Site


class Rule(Enum):
    ABSENT_SCRIPT = "absent-script"
    """The cell's script, or one that it calls, is not in the source."""
    EMPTY_SCRIPT = "empty-script"
    """The script is empty, or has only comments."""
    CRLF_SCRIPT = "crlf-script"
    """A shell script has Windows line endings."""
    ONLY_ECHOES = "only-echoes"
    """The script, with all that it calls, only prints text and moves files."""
    ONLY_INSTALLS = "only-installs"
    """The script installs or downloads something, but tests nothing."""
    MASKED_PIPE = "masked-pipe"
    """A pipe can hide a program's failure: with `pipefail: false`, under `sh`, or after `set +o
    pipefail`."""
    IGNORED_STATUS = "ignored-status"
    """A program can fail while the script exits 0. Examples: no `set -e`, the middle of an `&&`
    list, a handler that only prints, a bare `wait`, or a trap that exits 0."""
    NEGATED_STATUS = "negated-status"
    """`$?` is read inside `if !`, where it is always 0."""
    UNREAD_ARGS = "unread-args"
    """The script that gets the cell's `args` never reads them."""
    NEVER_RUN = "never-run"
    """A script with the suite's `script` name lies below a cell's folder, and nothing calls it. To
    accept this in the config, name the cell above the script."""
    UNQUOTED_VERSION = "unquoted-version"
    """A requirement such as `name>=1` has no quotes, so the shell reads it as a redirection."""
    FLOATING_IMAGE = "floating-image"
    """An image, also in a Dockerfile, has no tag or a tag that moves, such as `latest`. A digest, a
    tag with a version, or an entry in `matrixkit.lock` is accepted."""
    NOT_IN_DOCKERFILE = "not-in-dockerfile"
    """`build` has a `target` or an arg that its Dockerfile does not declare."""
    EXPIRED_QUARANTINE = "expired-quarantine"
    """The date of a `quarantine` has come."""
    UNMATCHED_PATTERN = "unmatched-pattern"
    """A pattern in `only_if_changed` matches no source file."""
    UNWATCHED_REQUIREMENTS = "unwatched-requirements"
    """`only_if_changed` leaves out a requirements file that the cell installs."""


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
