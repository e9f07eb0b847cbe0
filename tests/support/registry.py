"""A real image registry on loopback, which engines trust without TLS."""

import io
import re
import subprocess
import tarfile
from contextlib import contextmanager, suppress

import yaml
from docker.errors import APIError

from support import images, needs, quick
from support.checkout import wait_for


class Registry:
    def __init__(self, address):
        self.address = address
        self._api = images.engine().api
        self._references = set()
        self._ids = []

    def publish(self, name, files):
        """Push the shell image plus `files` as `name` (with its tag), and keep no copy here.

        Returns the reference. Publishing a name again moves its tag.
        """
        reference = f"{self.address}/{name}"
        self._references.add(reference)
        before = [image["Id"] for image in self._api.images(reference)]
        container = self._api.create_container(images.shell_image(), ["sh"])
        try:
            self._api.put_archive(container, "/", _archive(files))
            made = self._api.commit(container, *reference.rsplit(":", 1))["Id"]
        finally:
            self._api.remove_container(container)
        self._ids += [*before, made]
        messages = list(self._api.push(reference, stream=True, decode=True))
        assert not any("error" in message for message in messages), messages
        self._api.remove_image(reference)
        # The engine goes on seeing what it had pulled, as it would after someone else's push.
        for image_id in before:
            self._api.tag(image_id, *reference.rsplit(":", 1))
        return reference

    def forget(self):
        """Remove the engine's copies. Snapshots that were built on them must be gone first."""
        for image in (*self._references, *self._ids):
            with suppress(APIError):
                self._api.remove_image(image, force=True)


def _archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


@contextmanager
def running_registry(folder):
    quick.needs_server()
    program = needs.program("docker-registry")
    images.engine()
    folder.mkdir(parents=True, exist_ok=True)
    config, log = folder / "registry.yaml", folder / "registry.log"
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    config.write_text(
        yaml.safe_dump({"version": 0.1, "storage": storage, "http": {"addr": "127.0.0.1:0"}})
    )
    with log.open("wb") as output:
        server = subprocess.Popen([program, "serve", config], stdout=output, stderr=output)
    try:
        listening = re.compile(r"listening on (127\.0\.0\.1:\d+)")
        registry = Registry(wait_for(lambda: listening.search(log.read_text()), "the registry")[1])
        try:
            yield registry
        finally:
            registry.forget()
    finally:
        server.kill()
        server.wait()
