"""The view of a Hub cache that an offline cell gets: a folder of links, with refs of its own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.files import write_atomically
from matrixkit.executors.host.trees import remove, restoring_ownership
from matrixkit.model.text import digest

# A repository's folder in the cache, the name of a branch or tag, and its commit.
Ref = tuple[str, str, str]
# Inside the cache, so that relative links work in any mount; and where the Hub's tools do not look.
_VIEWS = ".locks/matrixkit-views"


def view_name(refs: Sequence[Ref]) -> str:
    return f"{_VIEWS}/{digest(sorted(refs))}"


def make_view(cache: Path, refs: Sequence[Ref]) -> str:
    """Make a view with these refs. Returns its path in the cache, or nothing if none is needed."""
    if not refs and not os.access(cache, os.W_OK):
        return ""
    name = view_name(refs)
    with restoring_ownership(cache):
        _fill(cache / name, cache, refs)
    return name


def _fill(view: Path, cache: Path, refs: Sequence[Ref]) -> None:
    view.mkdir(parents=True, exist_ok=True)
    for entry in view.iterdir():
        if not entry.is_symlink() and entry.name not in {folder for folder, _, _ in refs}:
            remove(entry)
    # Written anew each time, as nothing keeps a host cell from changing them.
    for folder, ref, commit in refs:
        path = view / folder / "refs" / ref
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, commit.encode())
        # Given the listing, snapshot_download refuses a model of which `files` took only a part.
        _link_the_rest(cache / folder, view / folder, but="trees")
    _link_the_rest(cache, view, but=".locks")


def _link_the_rest(real: Path, view: Path, but: str) -> None:
    for name in {*os.listdir(real)} - {but}:
        with suppress(FileExistsError):
            (view / name).symlink_to(os.path.relpath(real / name, view))
