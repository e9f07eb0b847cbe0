"""A real image registry on loopback, which engines trust without TLS."""

import gzip
import io
import re
import subprocess
import tarfile
from contextlib import contextmanager, suppress

import requests
import yaml
from docker.errors import APIError

from support import images, needs, quick
from support.checkout import wait_for

USER, PASSWORD = "tester", "open-sesame"
_MANIFESTS = (
    "application/vnd.docker.distribution.manifest.v2+json,"
    "application/vnd.oci.image.manifest.v1+json"
)
_PASSWORD_HASH = "$2b$04$PPIsZBpbJfMeioK5bceFb.TQ2DTuG3JSQXVgxVm4iQ2GM6RmEIf.a"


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

    def tags(self, name):
        listed = self._ask("GET", f"{name}/tags/list")
        return set(listed.json().get("tags") or ())

    def retag(self, name, source, tag):
        """Put what the tag or digest `source` names under `tag`."""
        manifest = self._ask("GET", f"{name}/manifests/{source}")
        kind = {"Content-Type": manifest.headers["Content-Type"]}
        self._ask("PUT", f"{name}/manifests/{tag}", manifest.content, kind).raise_for_status()

    def contents(self, name, tag):
        """The image's config, and each of its layers as a tar file."""
        manifest = self._ask("GET", f"{name}/manifests/{tag}").json()
        config, *layers = (
            self._ask("GET", f"{name}/blobs/{each['digest']}").content
            for each in (manifest["config"], *manifest["layers"])
        )
        return [config, *map(gzip.decompress, layers)]

    def _ask(self, method, path, data=None, headers=None):
        with requests.Session() as session:
            session.trust_env = False
            url, headers = f"http://{self.address}/v2/{path}", headers or {"Accept": _MANIFESTS}
            return session.request(method, url, data=data, headers=headers, auth=(USER, PASSWORD))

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
def running_registry(folder, *, needs_login=False):
    quick.needs_server()
    program = needs.program("docker-registry")
    images.engine()
    folder.mkdir(parents=True, exist_ok=True)
    config, log = folder / "registry.yaml", folder / "registry.log"
    storage = {"filesystem": {"rootdirectory": str(folder / "storage")}}
    settings = {"version": 0.1, "storage": storage, "http": {"addr": "127.0.0.1:0"}}
    if needs_login:
        (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
        settings["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    config.write_text(yaml.safe_dump(settings))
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
