"""The Hugging Face cache, found as huggingface_hub finds it, which an SSH host lacks."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CachedFile:
    # From the top of its repository.
    path: str
    # The name of its content, which revisions share.
    blob: str
    size: int


@dataclass(frozen=True)
class CachedModel:
    """The files of one commit that a cell asks for, as this machine's cache has them."""

    name: str
    # The repository's folder in a cache.
    folder: str
    commit: str
    files: tuple[CachedFile, ...]

    def path_in(self, cache: Path, file: CachedFile) -> Path:
        return cache / self.folder / "snapshots" / self.commit / file.path


def folder() -> Path | None:
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    path = _expanded(named) if named else _home() / "hub"
    # Made here, as the engine would make it root's.
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path.resolve() if os.path.isdir(path) else None


def tokens_in(cache: Path) -> tuple[str, ...]:
    """There are some where HF_HUB_CACHE is the same folder as HF_HOME."""
    token = _expanded(os.environ.get("HF_TOKEN_PATH") or str(_home() / "token"))
    known = (token, token.with_name("stored_tokens"), cache / "token", cache / "stored_tokens")
    paths = {Path(os.path.realpath(each)) for each in known}
    inside = (path for path in paths if path.is_relative_to(cache) and os.path.isfile(path))
    return tuple(sorted(path.relative_to(cache).as_posix() for path in inside))


def _home() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _expanded(os.environ.get("HF_HOME") or f"{caches}/huggingface")


def _expanded(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path)))
