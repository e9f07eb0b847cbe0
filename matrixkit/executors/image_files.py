"""What to say about the files that an image has where the workspace goes."""

from __future__ import annotations

from collections.abc import Sequence

from matrixkit.model.settings import FREE_WORKSPACE
from matrixkit.model.text import one_line, some

_NAMES_SHOWN = 20
# For `sh -c`, with the workspace as $1. It ends each name with a NUL, and then prints `done`.
# With `remove` as $2, it removes all but git clones and virtual environments, whose names it starts
# with `+`. Those cannot be files that a checkout once had, and images install from them.
LISTING_SCRIPT = r"""
if [ -d "$1" ] && [ -n "$(find "$1/" ! -type d | head -n 1; command -v find >/dev/null || echo x)" ]
then
    cd "$1" || exit
    for name in * .[!.]* ..?*; do
        [ -e "$name" ] || [ -L "$name" ] || continue
        if [ "$2" = remove ] && { [ -d "$name/.git" ] || [ -f "$name/pyvenv.cfg" ]; } &&
            [ ! -L "$name" ] && case $3 in *"/$name/"*) false ;; esac
        then
            printf '+%s\0' "$name"
        else
            printf '%s\0' "-$name"
            [ "$2" != remove ] || rm -rf "./$name" || exit
        fi
    done
fi
printf done
"""


def names_in(output: bytes) -> list[str] | None:
    """Parse the listing script's output. None if the script did not finish."""
    *names, end = output.decode(errors="replace").split("\0")
    return names if end == "done" else None


def warning(workspace: str, names: Sequence[str]) -> str:
    hidden = [name[1:] for name in names if name.startswith("-")]
    kept = [name[1:] for name in names if name.startswith("+")]
    parts = [f"the image has files in {workspace}, where the source goes"]
    if hidden:
        parts.append(f"cells do not get {some(hidden, _NAMES_SHOWN, one_line)}")
    if kept:
        parts.append(f"cells find {some(kept, _NAMES_SHOWN, one_line)} among the source")
    parts.append(f"to leave the image's folder alone, set workspace: {FREE_WORKSPACE}")
    return "; ".join(parts)
