"""The files of the repository that a first config is drawn from."""

from __future__ import annotations

import ast
import json
import posixpath
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from matrixkit.check.source_reader import SourceReader
from matrixkit.model.errors import UsageError
from matrixkit.source.listing import Listing

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

EXAMPLE_ROOTS = ("examples", "example", "samples", "demos", "tutorials", "recipes")
# Top-level folders that are no part of what a project offers.
NOT_THE_PRODUCT = (*EXAMPLE_ROOTS, "tests", "test", "docs", "doc", "benchmarks", "benchmark")
# Lock files are the largest that are read.
_MAX_BYTES = 64 << 20


class Repository:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self.files = listing.file_set
        self.folders = listing.folders
        self.visible = [path for path in listing.files if not re.search(r"(?:^|/)\.", path)]
        self.scripts = SourceReader(listing)

    def text(self, path: str) -> str:
        """Read a file in any encoding and with any line endings that pip takes. Absent is empty."""
        full = self.listing.root / path
        if path not in self.files or not full.is_file():
            return ""
        try:
            with full.open("rb") as file:
                data = file.read(_MAX_BYTES)
        except OSError as error:
            problem = f"cannot read {path}: {error.strerror}"
            raise UsageError(problem, "correct that, and run init again") from None
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data), errors="replace"))

    def toml(self, path: str) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text(path))
        except tomllib.TOMLDecodeError as error:
            problem = f"{path} is not valid TOML: {error}"
            raise UsageError(problem, "correct it, and run init again") from None

    def python(self, path: str) -> ast.Module | None:
        """Parse a file. None if this Python cannot, though a newer one may."""
        with warnings.catch_warnings():
            # Such as of an invalid escape, which is not ours to report.
            warnings.simplefilter("ignore")
            try:
                return ast.parse(self.text(path))
            except (SyntaxError, ValueError, RecursionError):
                return None

    def under(self, folder: str) -> list[str]:
        """List the visible files in a folder, from there."""
        prefix = "" if folder == "." else f"{folder}/"
        return [path.removeprefix(prefix) for path in self.visible if path.startswith(prefix)]


def parents(path: str) -> Iterator[str]:
    """Yield the folders above a relative path, the nearest first."""
    while path := posixpath.dirname(path):
        yield path


def table(value: Any, *keys: str) -> dict[str, Any]:
    """Go down a TOML document. What is absent, or no table, is empty."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def strings(value: Any, skipped: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield all the text values in part of a TOML document, less those under some keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from strings(item, skipped)
    elif isinstance(value, dict):
        yield from strings([each for key, each in value.items() if key not in skipped], skipped)


def imported_names(module: ast.Module) -> set[str]:
    """List the top-level names that a module imports."""
    names = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}
