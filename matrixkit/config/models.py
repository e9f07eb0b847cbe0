"""`models`: Hub repositories that a cell needs."""

from __future__ import annotations

from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Scalar, Table
from matrixkit.model.settings import Model

_EXAMPLE = '{repo: org/name, revision: main, type: dataset, files: ["*.json"]}'
_repo = values.matching(
    r"(?!.*(?:--|\.\.))(?:\w[\w.-]*/)?\w[\w.-]*", "a Hub repository", "write it as org/name"
)
_revision = values.matching(
    r"(?!.*\.\.)\w[\w./+-]*", "a revision", "write a branch, a tag or a whole commit id"
)


def read_model(node: Node) -> Model:
    if not isinstance(node, Table):
        repo, at, revision = values.text(node).partition("@")
        return Model(
            repo=_repo(Scalar(node.where, repo)),
            revision=_revision(Scalar(node.where, revision)) if at else "main",
        )
    readers: dict[str, values.Reader[Any]] = {
        "repo": _repo,
        "revision": _revision,
        "type": values.one_of("model", "dataset", "space"),
        "files": values.list_of(values.label),
    }
    found = values.fields(node, readers, _EXAMPLE)
    values.required(found, "repo", node, _EXAMPLE)
    return Model(**{name: readers[name](value) for name, value in found.items()})
