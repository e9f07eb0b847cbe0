"""Searching an image for secrets before it is pushed. Files that are compressed stay closed."""

from __future__ import annotations

import io
import json
import os
import posixpath
import re
import tarfile
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import IO, NamedTuple

from matrixkit.agent.masking import forms_of
from matrixkit.executors.artifacts import ChunkReader
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.shared_image import Image, layers_of
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import MachineError, StoppedError

_CHUNK = 1 << 20
# tarfile copies its buffer at each read, so a larger one is slower.
_TAR_BUFFER = 64 << 10
# Of a secret with several lines, shorter ones such as "-----BEGIN" are in many innocent files.
_SHORTEST_PART = 40
_DIGEST = re.compile(r"[0-9a-f]{64}")


class Finding(NamedTuple):
    # What to call the secret.
    secret: str
    place: str


class SecretScan:
    def __init__(self, engine: Engine, secrets: Iterable[tuple[str, str]]) -> None:
        self._engine = engine
        self._names = {form: name for name, value in secrets for form in _telling_forms(value)}
        self._overlap = max(map(len, self._names), default=0)
        # By the layer's digest. Snapshots share layers, and saving an image is slow.
        self._findings: dict[str, Finding | None] = {}
        self._lock = threading.Lock()

    def in_settings(self, image: Image) -> Finding | None:
        if not self._names:
            return None
        with self._engine.doing("read an image's history"):
            history = self._engine.api.history(image["Id"])
        lines = [(each.get("CreatedBy"), each.get("Comment")) for each in history]
        for place, value in (("settings", image["Config"]), ("history", lines)):
            if secret := self._first_in([json.dumps(value).encode()]):
                return Finding(secret, f"the image's {place}")
        return None

    def in_layers(self, image: Image, wanted: Iterable[str], task: Task) -> dict[str, Finding]:
        """Give the first finding in each of those layers that has one."""
        if not self._names:
            return {}
        wanted = list(wanted)
        with self._lock:
            if unread := set(wanted) - self._findings.keys():
                with suppress(tarfile.TarError):
                    self._findings |= self._read_image(image, unread, task)
        if not self._findings.keys() >= set(wanted):
            raise MachineError(
                "a layer could not be read to search it for secrets, so nothing was pushed",
                "try again, or push from an engine whose layers are not compressed with zstd",
                cause="push",
            )
        return {layer: found for layer in wanted if (found := self._findings[layer])}

    def _read_image(self, image: Image, wanted: set[str], task: Task) -> dict[str, Finding | None]:
        """Read what `docker save` gives. Only its manifest says for sure which file is which."""
        layers = layers_of(image)
        unwanted = {layer.partition(":")[2] for layer in layers if layer not in wanted}
        by_file: dict[str, Finding | None] = {}
        links, files = {}, []
        task.progress("searching for secrets")
        with self._engine.doing("save an image"):
            chunks = self._engine.api.get_image(image["Id"], _CHUNK)
            stream = io.BufferedReader(ChunkReader(_until_cancelled(chunks, task)))
            with closing(chunks), _open_tar(stream) as archive:
                for member in archive:
                    if member.issym():
                        target = posixpath.join(posixpath.dirname(member.name), member.linkname)
                        links[member.name] = posixpath.normpath(target)
                    elif member.isfile() and unwanted.isdisjoint(_DIGEST.findall(member.name)):
                        content = archive.extractfile(member)
                        assert content
                        if member.name == "manifest.json":
                            files = json.load(content)[0]["Layers"]
                        else:
                            by_file |= self._read_layer(member.name, content)
        pairs = zip(layers, (links.get(name, name) for name in files), strict=False)
        return {layer: by_file[name] for layer, name in pairs if name in by_file}

    def _read_layer(self, name: str, content: IO[bytes]) -> Mapping[str, Finding | None]:
        """Empty if the file is no layer that we can read."""
        try:
            with _open_tar(content) as layer:
                for member in layer:
                    if secret := self._first_in(_chunks_of(layer, member)):
                        return {name: Finding(secret, f"the file /{member.name}")}
        except (tarfile.TarError, zlib.error, EOFError):
            return {}
        return {name: None}

    def _first_in(self, chunks: Iterable[bytes]) -> str | None:
        tail = b""
        for chunk in chunks:
            data = tail + chunk
            for form, name in self._names.items():
                if form in data:
                    return name
            tail = data[-self._overlap :]
        return None


def _telling_forms(value: str) -> list[bytes]:
    """List the forms that a log masks, less the parts that give too little away."""
    whole = len(os.fsencode(value.strip()))
    forms = forms_of(value)
    return [f for f in forms if len(f) >= whole or (len(f) >= _SHORTEST_PART and b" " not in f)]


def _open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=stream, mode="r|*", bufsize=_TAR_BUFFER)


def _chunks_of(layer: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    yield os.fsencode("\0".join([member.name, member.linkname, *member.pax_headers.values()]))
    if member.isfile() and (content := layer.extractfile(member)):
        yield from iter(partial(content.read, _CHUNK), b"")


def _until_cancelled(chunks: Iterable[bytes], task: Task) -> Iterator[bytes]:
    for chunk in chunks:
        if task.cancel.is_set():
            raise StoppedError
        yield chunk
