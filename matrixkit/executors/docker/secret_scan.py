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
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import IO

from matrixkit.agent.masking import forms_of
from matrixkit.executors.artifacts import ChunkReader
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.shared_image import Image, layers_of
from matrixkit.executors.outputs import until_cancelled
from matrixkit.executors.protocol import Secret, Task
from matrixkit.model.errors import MachineError

_CHUNK = 1 << 20
# tarfile copies its buffer at each read, so a larger one is slower.
_TAR_BUFFER = 64 << 10
# Of a secret with several lines, shorter ones such as "-----BEGIN" are in many innocent files.
_SHORTEST_PART = 40
_DIGEST = re.compile(r"[0-9a-f]{64}")


# Each secret that was found, with the first place that has it.
Findings = dict[Secret, str]


class SecretScan:
    def __init__(self, engine: Engine, secrets: Iterable[Secret]) -> None:
        self._engine = engine
        self._forms = {form: each for each in secrets for form in _telling_forms(each.value)}
        self._overlap = max(map(len, self._forms), default=0)
        # By the layer's digest. Snapshots share layers, and saving an image is slow.
        self._findings: dict[str, Findings] = {}
        self._lock = threading.Lock()

    def in_settings(self, image: Image) -> Findings:
        with self._engine.doing("read an image's history"):
            history = self._engine.api.history(image["Id"])
        lines = [(each.get("CreatedBy"), each.get("Comment")) for each in history]
        found: Findings = {}
        for place, value in (("settings", image["Config"]), ("history", lines)):
            found |= dict.fromkeys(self._secrets_in([json.dumps(value).encode()]), place)
        return found

    def in_layers(self, image: Image, wanted: Iterable[str], task: Task) -> dict[str, Findings]:
        """Search the files of the layers that have those digests."""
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
        return {layer: self._findings[layer] for layer in wanted}

    def _read_image(self, image: Image, wanted: set[str], task: Task) -> dict[str, Findings]:
        """Read what `docker save` gives. Only its manifest says for sure which file is which."""
        layers = layers_of(image)
        unwanted = {layer.partition(":")[2] for layer in layers if layer not in wanted}
        by_file: dict[str, Findings] = {}
        links, files = {}, []
        task.progress("searching for secrets")
        with self._engine.doing("save an image"):
            chunks = self._engine.api.get_image(image["Id"], _CHUNK)
            stream = io.BufferedReader(ChunkReader(until_cancelled(chunks, task.cancel)))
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
                        elif (found := self._read_layer(content)) is not None:
                            by_file[member.name] = found
        pairs = zip(layers, (links.get(name, name) for name in files), strict=False)
        return {layer: by_file[name] for layer, name in pairs if name in by_file}

    def _read_layer(self, content: IO[bytes]) -> Findings | None:
        """None if the file is no layer that we can read."""
        found: Findings = {}
        try:
            with _open_tar(content) as layer:
                for member in layer:
                    for secret in self._secrets_in(_chunks_of(layer, member)):
                        found.setdefault(secret, f"/{member.name}")
        except (tarfile.TarError, zlib.error, EOFError):
            return None
        return found

    def _secrets_in(self, chunks: Iterable[bytes]) -> Iterator[Secret]:
        tail = b""
        for chunk in chunks:
            data = tail + chunk
            yield from (secret for form, secret in self._forms.items() if form in data)
            tail = data[-self._overlap :]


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
