"""Why a discovered script cannot run."""

from __future__ import annotations

import codecs
import posixpath
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from matrixkit.model.settings import ScriptStep

# How much of a script `defect_in` needs.
HEAD_BYTES = 4096


class DefectKind(Enum):
    """Records store a defect as the script's path and one of these, so they must not change."""

    FOLDER = "is a folder, not a script"
    IGNORED = "is absent from the source: git ignores it"
    ABSENT = "is absent from the source"
    UNREADABLE = "cannot be read: "
    EMPTY = "is empty"
    CRLF = (
        "has Windows (CRLF) line endings, which bash cannot read: "
        "save it with LF, and add '*.sh text eol=lf' to .gitattributes"
    )


class Defect(NamedTuple):
    # From the project root.
    script: str
    kind: DefectKind
    # For an unreadable script, what the system said.
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.script} {self.kind.value}{self.detail}"

    def is_replaced_by(self, steps: Sequence[ScriptStep]) -> bool:
        """Whether the steps stand in for an absent script. One that is empty could pass unseen."""
        name = posixpath.basename(self.script)
        is_named = any(name in command for step in steps for command in step.run)
        return self.kind is DefectKind.ABSENT and bool(steps) and not is_named

    @classmethod
    def parse(cls, stored: str) -> Defect | None:
        """Read a defect from its stored form. None if masking a secret has changed the words."""
        for kind in DefectKind:
            script, separator, detail = stored.rpartition(f" {kind.value}")
            if separator and (kind is DefectKind.UNREADABLE or not detail):
                return cls(script, kind, detail)
        return None


def defect_in(script: str, head: bytes) -> Defect | None:
    """Judge a script by its first `HEAD_BYTES` bytes."""
    if len(head) < HEAD_BYTES and not head.removeprefix(codecs.BOM_UTF8).strip():
        return Defect(script, DefectKind.EMPTY)
    # Bash would reject `set -e\r` and carry on, so such a script could pass with every step red.
    first_line = head.partition(b"\n")[0]
    if not script.endswith(".py") and first_line.endswith(b"\r"):
        return Defect(script, DefectKind.CRLF)
    return None
