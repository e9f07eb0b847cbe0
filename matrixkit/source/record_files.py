"""Tells a record's own files from source that shares a folder with them."""

from __future__ import annotations

import fnmatch
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path

PLAN_FILE = "matrixkit-plan.json"
IGNORE_FILE = ".gitignore"
_OWN_LOGS = "provenance/*.log"
_PATTERNS = (
    PLAN_FILE,
    "end.json",
    ".lock",
    ".reserve",
    "cells/*/result.json",
    "cells/*/attempt-[0-9]*",
    "setup/[0-9]*-*.log",
    "provenance/source.json",
    "provenance/uncommitted.tar.gz",
    "provenance/packages-*.json",
    _OWN_LOGS,
)
_RECORD_FILE = re.compile("|".join(map(fnmatch.translate, _PATTERNS)))
# For an `--output` folder. Anything else that is put there stays visible to git.
IGNORE_RULES = "".join(f"/{pattern}\n" for pattern in (IGNORE_FILE, *_PATTERNS))
# What earlier releases wrote there.
_IGNORE_ALL = "*\n"
_KNOWN_RULES = (IGNORE_RULES, IGNORE_RULES.replace(f"/{_OWN_LOGS}\n", ""), _IGNORE_ALL)


def record_folders_among(paths: Iterable[str]) -> set[str]:
    """Return the folders that hold a plan. The top one is ``""``."""
    plans = (path for path in paths if path.endswith(PLAN_FILE))
    return {posixpath.dirname(path) for path in plans if posixpath.basename(path) == PLAN_FILE}


def is_record_file(root: Path, path: str, records: Collection[str]) -> bool:
    folder = path
    while records and folder:
        folder = posixpath.dirname(folder)
        if folder in records:
            inside = path[len(folder) :].lstrip("/")
            if _RECORD_FILE.match(inside):
                return True
            if inside == IGNORE_FILE and _rules(root / folder) in _KNOWN_RULES:
                return True
    return False


def hidden_beside_record(root: Path, folder: str) -> list[str]:
    """Return the other files in a record's folder, if its .gitignore hides everything there."""
    if _rules(root / folder) != _IGNORE_ALL:
        return []
    paths = [
        Path(parent, name).relative_to(root).as_posix()
        for parent, _, names in os.walk(root / folder)
        for name in names
    ]
    records = record_folders_among(paths)
    return sorted(path for path in paths if not is_record_file(root, path, records))


def _rules(folder: Path) -> str | None:
    try:
        return (folder / IGNORE_FILE).read_text("utf-8", errors="replace")
    except OSError:
        return None
