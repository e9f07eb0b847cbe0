"""The `registry` key: the repository that holds snapshots."""

from __future__ import annotations

import re

from matrixkit.config import templates, values
from matrixkit.config.document import Node

_HOST = r"(?:[A-Za-z0-9](?:[A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_HOST}(?:/{_PART})+")
_LONGEST = 255
_EXAMPLE = "ghcr.io/acme/snapshots"


def is_repository(name: str) -> bool:
    return len(name) <= _LONGEST and bool(_REPOSITORY.fullmatch(name))


def read_registry(node: Node) -> str | None:
    """None if it is empty, or names a variable that is not set."""
    values.text(node)
    if templates.axes_named(node):
        raise node.error("there is one registry for all cells", "use only ${{ env.NAME }} here")
    if any(each.value is None for each in templates.variables_named(node)):
        return None
    name = values.text(templates.substitute(node, {})).strip()
    if not name:
        return None
    if "@" in name:
        # Not quoted, as it may hold a password.
        raise node.error(
            "registry takes no login or digest",
            f"write it like {_EXAMPLE}, and log in with 'docker login'",
        )
    if not is_repository(name):
        raise node.error(f"{name!r} is not the name of a repository", _fix_for(name))
    return name


def _fix_for(name: str) -> str:
    if "://" in name:
        return "leave out the scheme, such as https://"
    if "/" not in name.strip("/"):
        return f"give the host and a path, as in {_EXAMPLE}"
    if ":" in name.partition("/")[2]:
        return "leave out the tag: each snapshot gets its own"
    if is_repository(name.lower()):
        return "write it in lower case"
    return f"write it like {_EXAMPLE}"
