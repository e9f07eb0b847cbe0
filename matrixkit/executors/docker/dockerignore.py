"""Leaving out of a build's context what its ignore file names, by Docker's rules."""

from __future__ import annotations

import posixpath
import re

from matrixkit.executors.docker import dockerfile
from matrixkit.model.errors import BuildError
from matrixkit.source.frozen import Files

# The first that exists counts.
_NAMES = ("Dockerfile.dockerignore", ".dockerignore")
_TOKEN = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.", re.DOTALL)


def without_ignored(context: Files) -> Files:
    paths = {file.path for file in context.files}
    name = next((name for name in _NAMES if name in paths), None)
    if name is None:
        return context
    text = dockerfile.read(context, name).removeprefix("\ufeff")
    lines = (line.strip() for line in text.splitlines() if not line.startswith("#"))
    rules = [_rule(line, name) for line in lines if line]

    def is_ignored(path: str) -> bool:
        return next((ignores for pattern, ignores in reversed(rules) if pattern.match(path)), False)

    # The engine needs these, and itself keeps them out of the image if .dockerignore says so.
    kept = ("Dockerfile", name)
    return context.only(path for path in paths if path in kept or not is_ignored(path))


def _rule(line: str, file_name: str) -> tuple[re.Pattern[str], bool]:
    """What the line matches, with all below that, and whether it ignores it or takes it back."""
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
