"""Having a container write a few edited files itself, which is quicker than the engine's copy."""

from __future__ import annotations

import re
import shlex

from matrixkit.source.frozen import Files

_MOST_FILES, _MOST_BYTES = 10, 256 << 10
# What every `sh` keeps as it is between quotes, in every locale.
_PLAIN_TEXT = re.compile(rb"[ -~\t\r\n]*")


def write_commands(edited: Files, workspace: str) -> list[str]:
    """Return shell commands that overwrite the files' older versions, or none if some cannot."""
    if len(edited.files) > _MOST_FILES or edited.size > _MOST_BYTES:
        return []
    commands = []
    for file in edited.files:
        content = b"".join(edited.content(file))
        path = f"{workspace}/{file.path}"
        if file.link is not None or not path.isascii() or not _PLAIN_TEXT.fullmatch(content):
            return []
        commands.append(shlex.join(["mk_overwrite", path, f"{file.mtime:.6f}", content.decode()]))
    return commands
