"""Parts of Kubernetes objects, as a config has them."""

from __future__ import annotations

from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node


def string_map(node: Node) -> dict[str, str]:
    found = values.table(node, "{pool: a100}")
    return {name: values.text(value) for name, value in found.entries.items()}


def fragment(node: Node) -> Any:
    """Read a mapping whose values have the types that they would have in a manifest."""
    return values.raw(values.table(node, "{key: value}"))
