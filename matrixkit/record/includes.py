"""What a record keeps of the files and commands that its config included."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from matrixkit.config.document import Items, Node, Scalar, Table
from matrixkit.config.include import Generator, Included
from matrixkit.model.possible_secrets import mask_possible_secrets
from matrixkit.model.settings import Value
from matrixkit.model.text import digest


class StoredInclude(Value, frozen=True, kw_only=True):
    """A file, whose text is in the source, or a command with its output."""

    path: str | None = None
    command: str | None = None
    # Of the text in UTF-8, before any masking.
    sha256: str
    output: str | None = None

    @classmethod
    def of(cls, included: Included) -> StoredInclude:
        sha256 = hashlib.sha256(included.text.encode()).hexdigest()
        if not isinstance(included.origin, Generator):
            return cls(path=included.origin, sha256=sha256)
        # It has seen every variable, and not only the secrets that cells name.
        output = mask_possible_secrets(included.text)
        return cls(command=included.origin.script, sha256=sha256, output=output)


def content_digest(all_included: Sequence[Included]) -> str:
    """Digest what they define, whatever the layout. Of keys, only overrides have an order."""
    parts = []
    for included in all_included:
        sections = included.sections
        override_order = list(sections["overrides"].keys) if "overrides" in sections else []
        content = [(name, _content(sections[name])) for name in sorted(sections)]
        parts.append((content, override_order))
    return digest(parts)


def _content(node: Node) -> object:
    if isinstance(node, Table):
        return {name: _content(node.entries[name]) for name in sorted(node.entries)}
    if isinstance(node, Items):
        return list(map(_content, node.items))
    assert isinstance(node, Scalar)
    return node.text
