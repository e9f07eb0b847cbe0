"""Adding models to another machine's Hub cache. This runs there, and needs no Hub and no token."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from matrixkit.agent.locks import try_lock
from matrixkit.agent.rpc import Channel, ChannelClosedError, Server
from matrixkit.backends.hub_cache import CachedFile, CachedModel
from matrixkit.backends.hub_view import Ref, make_view
from matrixkit.executors.host.trees import restoring_ownership

# One name for each repository, so that the next copy removes what a killed agent left.
_DRAFT = "matrixkit.incomplete"


class HubServer:
    def __init__(self, server: Server, cache: Path | None) -> None:
        self._cache = cache
        server.expose("hub", self, calls=["make_view"], streams=["receive"])

    def make_view(self, refs: Sequence[Ref]) -> str:
        return make_view(self._cache, refs) if self._cache else ""

    def receive(self, channel: Channel, model: CachedModel) -> None:
        """Ask for the contents that are missing, and then give the model its files."""
        cache = self._cache
        if cache is None:
            raise OSError(0, "its folder cannot be made")
        if not _lacking(cache, model):
            channel.send([])
            return
        blobs = cache / model.folder / "blobs"
        with restoring_ownership(cache), _lock(cache / ".locks" / model.folder, channel):
            blobs.mkdir(parents=True, exist_ok=True)
            (blobs / _DRAFT).unlink(missing_ok=True)
            lacking = _lacking(cache, model)
            missing = {file.blob: file for file in lacking if not _is_at(blobs / file.blob, file)}
            _require_room(blobs, sum(file.size for file in missing.values()))
            channel.send(list(missing.values()))
            for file in missing.values():
                _store(blobs, file, channel.chunks())
            # Only now, since an offline cell would take a part of a model for all of it.
            for file in lacking:
                _link(model.path_in(cache, file), blobs / file.blob)


def _lacking(cache: Path, model: CachedModel) -> list[CachedFile]:
    return [file for file in model.files if not _is_at(model.path_in(cache, file), file)]


def _is_at(path: Path, file: CachedFile) -> bool:
    try:
        return path.stat().st_size == file.size
    except FileNotFoundError:
        return False


@contextmanager
def _lock(folder: Path, channel: Channel) -> Iterator[None]:
    """Wait for any other run that is copying this repository, until the channel is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "matrixkit.lock").open("a") as lock:
        while not try_lock(lock.fileno()):
            if channel.readable_within(0.1):
                raise ChannelClosedError
        yield


def _require_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        problem = f"it needs {size / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free"
        raise OSError(0, problem, str(folder))


def _store(blobs: Path, file: CachedFile, chunks: Iterable[bytes]) -> None:
    draft = blobs / _DRAFT
    try:
        with draft.open("wb") as content:
            content.writelines(chunks)
            content.flush()
            # Or a power failure could leave a file of the right name and size, but no content.
            os.fsync(content.fileno())
        if not _is_at(draft, file):
            raise OSError(0, f"{file.path} changed while it was being sent")
        draft.replace(blobs / file.blob)
    finally:
        draft.unlink(missing_ok=True)


def _link(path: Path, blob: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = blob.with_name(f"{secrets.token_hex(8)}.incomplete")
    draft.symlink_to(os.path.relpath(blob, path.parent))
    draft.replace(path)
