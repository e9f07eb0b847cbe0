"""How a repository's test runner starts each example: a shell function named like its folder."""

from __future__ import annotations

import re
from dataclasses import dataclass

from matrixkit.init.repository import Repository

_FUNCTION = re.compile(r"^(?:function\s+)?([\w-]+)\s*\(\)\s*\{\s*$(.*?)^\}", re.M | re.S)
_LAUNCH = re.compile(r"(?:(?:uv run\s+)?(bash)|uv run(?:\s+python3?)?|python3?)\s+([^|;&]+)")
# The runner's own switches, such as $CUDA_FLAG. A cell does not have them.
_VARIABLE = re.compile(r"\s+\$\{?\w+\}?(?=\s|$)")


@dataclass(frozen=True)
class Launch:
    script: str
    # The programs that the function starts with. Empty if it does something else first.
    commands: list[str]


def launches_by_folder(repository: Repository) -> dict[str, Launch]:
    """The keys have `_` for `/`."""
    found = {}
    for script in repository.visible:
        if re.fullmatch(r"(?:scripts/|ci/)?(?:run|test)[^/]*\.sh", script):
            for name, body in _FUNCTION.findall(repository.text(script).replace("\\\n", "")):
                found[name] = Launch(script, _first_commands(body))
    return found


def _first_commands(body: str) -> list[str]:
    commands = []
    for line in map(str.strip, body.split("\n")):
        if not line or line.startswith(("#", "echo ")):
            continue
        if not (launch := _LAUNCH.match(line)):
            break
        commands.append(_VARIABLE.sub("", f"{launch[1] or 'python'} {launch[2].strip()}"))
    return commands
