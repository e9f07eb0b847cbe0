"""The SSH host's copy of the orchestrator's files. Each is kept by its content, and sent once."""

from __future__ import annotations

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from matrixkit.agent.files import read_chunks
from matrixkit.agent.locks import try_lock
from matrixkit.agent.rpc import Channel
from matrixkit.model.errors import MachineError
from matrixkit.source.frozen import File, Files


class Mirror:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._known: dict[str, Files] = {}
        # Shared by all runs that use the folder, so that none prunes it under another.
        self._lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def receive(
        self, channel: Channel, key: str, files: tuple[File, ...], empty_folders: tuple[str, ...]
    ) -> None:
        """Ask for the contents that are missing. Afterwards `files(key)` gives them all."""
        plain = {file.digest: file for file in files if file.link is None}
        missing = [digest for digest, file in plain.items() if not self._has(file)]
        channel.send(missing)
        for digest in missing:
            self._store(plain[digest], channel.chunks())
        self._known[key] = Files(cast(Any, self), files, empty_folders)

    def files(self, key: str) -> Files:
        return self._known[key]

    def path(self, file: File) -> Path:
        return self._folder / file.digest

    def read(self, file: File) -> Iterator[bytes]:
        if file.link is None:
            yield from read_chunks(self.path(file))

    def prune(self) -> None:
        """Remove what this run's source no longer holds. Call it last."""
        if self._known:
            self.remove_unused()

    def remove_unused(self, *, dry_run: bool = False) -> int:
        """Remove the files that this run did not send, unless another run is here. Counts them."""
        digests = {file.digest for known in list(self._known.values()) for file in known.files}
        try:
            if not try_lock(self._lock):
                return 0
            surplus = set(os.listdir(self._folder)) - digests
            if not dry_run:
                for name in surplus:
                    (self._folder / name).unlink()
            return len(surplus)
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_SH)

    def _has(self, file: File) -> bool:
        # A power failure can leave a file short.
        try:
            return self.path(file).stat().st_size == file.size
        except FileNotFoundError:
            return False

    def _store(self, file: File, chunks: Iterator[bytes]) -> None:
        draft = self._folder / f"draft-{secrets.token_hex(8)}"
        digest = hashlib.sha256()
        try:
            with draft.open("wb") as content:
                for chunk in chunks:
                    digest.update(chunk)
                    content.write(chunk)
            if digest.hexdigest() != file.digest:
                raise MachineError(f"{file.path} arrived changed", cause="transport")
            draft.replace(self.path(file))
        finally:
            draft.unlink(missing_ok=True)
