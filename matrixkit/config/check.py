"""The `check` section: findings that are accepted, by cell."""

from __future__ import annotations

from dataclasses import dataclass

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar

_EXAMPLE = '{ignore: {"examples/resnet": [only-installs]}}'


@dataclass(frozen=True)
class Ignore:
    pattern: Scalar
    rules: tuple[Node, ...]


def read_ignores(node: Node | None) -> tuple[Ignore, ...]:
    found = values.fields(node, ("ignore",), _EXAMPLE) if node else {}
    if "ignore" not in found:
        return ()
    table = values.table(found["ignore"], _EXAMPLE)
    return tuple(Ignore(table.keys[key], values.items(each)) for key, each in table.entries.items())
