"""Versions of Python, as the setting `python` gives them: 3, 3.10, 3.10.4 or 3.13t."""

from __future__ import annotations

import re


def is_version(wanted: str) -> bool:
    return bool(re.fullmatch(r"\d+(?:\.\d+){0,2}t?", wanted))


def satisfies(version: str, wanted: str) -> bool:
    """Compare part by part, as 3.10 is not 3.1. A free-threaded build must be asked for."""
    parts = wanted.removesuffix("t").split(".")
    is_same_build = version.endswith("t") == wanted.endswith("t")
    return is_same_build and re.findall(r"\d+", version)[: len(parts)] == parts
