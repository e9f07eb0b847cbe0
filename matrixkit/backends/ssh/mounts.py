"""What a mount's source means on another machine."""

from __future__ import annotations

import posixpath

from matrixkit.model.errors import MachineError


def source_on_host(source: str, host: str, home: str = "~") -> str:
    """Return the path there. Raises MachineError for one that only has a meaning here."""
    if source == "~" or source.startswith("~/"):
        return home + source[1:]
    if not posixpath.isabs(source):
        raise MachineError(
            f"the mount {source} is a path in this checkout, not on {host}",
            "name a folder there, as /path or ~/path",
            cause="mount",
        )
    return source
