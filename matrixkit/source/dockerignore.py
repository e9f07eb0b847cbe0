"""Which files a .dockerignore keeps out of a build's context."""

from __future__ import annotations

import posixpath
import re

from matrixkit.model.errors import BuildError

_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.", re.DOTALL)


class Dockerignore:
    def __init__(self, text: str, file_name: str) -> None:
        written = text.removeprefix("\ufeff").splitlines()
        lines = (line.strip() for line in written if not line.startswith("#"))
        self._rules = [_rule(line, file_name) for line in lines if line]

    def ignores(self, path: str) -> bool:
        """`path` is from the context's folder."""
        for pattern, ignores in reversed(self._rules):
            if pattern.match(path):
                return ignores
        return False


def _rule(line: str, file_name: str) -> tuple[re.Pattern[str], bool]:
    """Compile a line to the paths that it matches, and say whether it ignores or keeps them."""
    pattern = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
    tokens = _TOKEN.findall(pattern)
    parts = [_translated(token) for token in tokens]
    if tokens[-1:] == ["**"]:
        parts[-1] = ".*"
    elif tokens[:1] == ["**"] and not re.search(r"[*?\[\]\\]", pattern[2:]):
        # Docker takes a plain text after it for an ending.
        parts[0] = ".*"
    try:
        return re.compile("".join(parts) + r"(?:/|\Z)", re.DOTALL), not line.startswith("!")
    except re.error as error:
        raise BuildError(f"{file_name} has the bad pattern {line!r}: {error.msg}") from None


def _translated(token: str) -> str:
    if token.startswith("**"):
        return "(?:.*/)?"
    if token == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token.startswith("["):
        return token
    return re.escape(token[-1])
