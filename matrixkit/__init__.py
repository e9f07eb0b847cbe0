"""Run an ML repository's examples and matrices as Nox sessions, in containers."""

from __future__ import annotations

import os

__all__ = ["register_sessions"]


def register_sessions(config: str | os.PathLike[str] | None = None) -> None:
    """Add a Nox session `examples(<id>)` for each cell. Call it once, from a noxfile.

    `config` is the path of the config file; by default, the nearest `matrixkit.yaml`.
    """
    from matrixkit.model.gc import without_garbage_collection

    with without_garbage_collection():
        from matrixkit.nox.sessions import register

        register(config)
