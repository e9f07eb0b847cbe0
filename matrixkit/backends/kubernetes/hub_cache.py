"""The Hub cache of pods. It can be reached only through one, so copies wait for a pod."""

from __future__ import annotations

import os
import tarfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from matrixkit.agent.files import read_chunks
from matrixkit.backends.hub_cache import CachedModel
from matrixkit.backends.hub_view import Ref, view_name
from matrixkit.backends.protocol import HubCache
from matrixkit.executors.outputs import until_cancelled
from matrixkit.executors.protocol import StartTask
from matrixkit.model.settings import Settings

if TYPE_CHECKING:
    from matrixkit.backends.kubernetes.pod import Pod


class PodHubCache(HubCache):
    def __init__(self, cancel: threading.Event) -> None:
        self._cancel = cancel
        # Each with the cache here that has it.
        self._models: dict[CachedModel, Path] = {}
        self._views: dict[str, Sequence[Ref]] = {}

    def add(self, model: CachedModel, source: Path, start: StartTask, limit: float | None) -> None:
        self._models[model] = source

    def make_view(self, refs: Sequence[Ref]) -> str:
        self._views[view_name(refs)] = refs
        return view_name(refs)

    def copy_models(self, pod: Pod, settings: Settings) -> None:
        """Give the pod's cache the files that it lacks of the cell's models."""
        names = {model.name for model in settings.models}
        for model, source in list(self._models.items()):
            if model.name not in names:
                continue
            listed = pod.relay("list_model", f"{model.folder}/snapshots/{model.commit}")
            present = set(os.fsdecode(listed).splitlines())
            paths = (model.path_in(Path(), file) for file in model.files)
            if lacking := [path for path in paths if path.as_posix() not in present]:
                archive = until_cancelled(_archive(source, lacking), self._cancel)
                pod.relay("unpack_model", pod.name, given=archive)

    def add_view(self, pod: Pod, view: str) -> None:
        for ref in self._views.get(view, ()):
            pod.relay("add_ref", view, *ref)


def _archive(cache: Path, paths: Sequence[Path]) -> Iterator[bytes]:
    for path in paths:
        member = tarfile.TarInfo(path.as_posix())
        status = (cache / path).stat()
        member.size, member.mtime = status.st_size, int(status.st_mtime)
        yield member.tobuf(tarfile.PAX_FORMAT)
        yield from read_chunks(cache / path)
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
