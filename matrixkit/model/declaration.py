"""How a setting, or a key inside one, is declared: as `Annotated` metadata on its field."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

from msgspec import Struct


class Scope(Enum):
    """The earliest stage of a run that a setting affects."""

    # Whether, and on which runtime, the cell runs.
    SELECTION = "selection"
    # What set-up produces. Set-up jobs get the value, and it is part of each step's snapshot key.
    SNAPSHOT = "snapshot"
    # How set-up runs. Set-up jobs get the value, but a change builds no new snapshot.
    SETUP = "set-up"
    # The cell's own script, and the verdict on it.
    ATTEMPT = "attempt"
    # How the result is reported.
    REPORT = "report"


class Merge(Enum):
    """How a layer's value combines with what earlier layers gave."""

    REPLACE = "replace"
    APPEND = "append"
    # Append the items that are not there yet.
    UNION = "union"
    # Merge two mappings key by key.
    KEYS = "merge"


class Pattern(Struct, frozen=True):
    """The kind of text that must match a regular expression."""

    regex: str
    # For the error "'x' is not {what}".
    what: str
    fix: str


class Setting(Struct, frozen=True):
    """All that matrixkit knows of a setting, besides its field's type and default."""

    # A name from `config.kinds.KINDS` or a Pattern, which says how the value is written. For a
    # tuple, it is the kind of one item. None for a setting that no config can give.
    kind: str | Pattern | None
    scope: Scope
    # A sentence or two of Markdown, with links from docs/. The schema has it as plain text.
    help: str
    merge: Merge = Merge.REPLACE
    # The rules and limits that the reference adds to `help`, in Markdown.
    details: str = ""
    # Leave it out of set-up jobs' settings and of the snapshot key, whatever its scope. This is for
    # a setting that reaches them in another way, as `image` does through the base.
    indirect: bool = False
    # `blame` never suspects it, as it cannot change how an attempt ends.
    blameless: bool = False
    # Where it has no effect, which a run warns of: "host", or a back end that reports it.
    ignored_on: tuple[str, ...] = ()


@cache
def declared_fields(owner: type) -> dict[str, tuple[Any, Any]]:
    """Return the type and the metadata of each `Annotated` field, in order."""
    fields = {}
    for name, hint in get_type_hints(owner, include_extras=True).items():
        if get_origin(hint) is ClassVar:
            (hint,) = get_args(hint)
        if get_origin(hint) is Annotated:
            field_type, metadata = get_args(hint)
            fields[name] = (field_type, metadata)
    return fields
