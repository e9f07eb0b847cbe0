"""Images for tests, made without a registry."""

import fcntl
import hashlib
import io
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import docker
import pytest
from docker.errors import APIError, DockerException, ImageNotFound

from support import needs, quick

REPOSITORY = Path(__file__).parents[2]
PYTHON_IMAGE = "matrixkit-base:bookworm"
_TOOLS = (
    "sh bash cat chmod chown cp cut date dd dirname env false find grep head id ln ls mkdir mkfifo "
    "mv printenv readlink rm sed seq setsid sleep sort stat tail tee test touch tr true wc yes df "
    "tar flock base64 sha256sum"
)


@cache
def _connect():
    try:
        return docker.from_env(timeout=300)
    except DockerException:
        return None


def engine():
    quick.needs_server()
    return _connect() or needs.lacking("no Docker engine answers", ".ci/install")


def is_podman():
    return any(each["Name"] == "Podman Engine" for each in engine().version()["Components"])


def only_on_docker(reason):
    """For a test of what Podman lacks. `needs.lacking` is for a part that can be installed."""
    if is_podman():
        pytest.skip(reason)


@contextmanager
def _one_worker_at_a_time():
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _has(client, name):
    try:
        client.api.inspect_image(name)
    except ImageNotFound:
        return False
    return True


def python_image():
    """Debian with Python and pip."""
    with _one_worker_at_a_time():
        if not _has(engine(), PYTHON_IMAGE):
            script = REPOSITORY / "containers/make-base-image.sh"
            made = subprocess.run([script], capture_output=True, text=True)
            if made.returncode:
                needs.lacking(f"{PYTHON_IMAGE} cannot be made: {made.stderr[-300:]}")
    return PYTHON_IMAGE


def shell_image(client=None):
    """This machine's own shell and basic tools, with no Python. Snapshots of it are quick."""
    client = client or engine()
    if sys.platform != "linux":
        return python_image()
    tag = hashlib.sha256(_TOOLS.encode()).hexdigest()[:8]
    with _one_worker_at_a_time():
        if not _has(client, f"matrixkit-test-shell:{tag}"):
            with tempfile.TemporaryFile() as file:
                pack_tools(file)
                file.seek(0)
                client.api.import_image_from_data(file.read(), "matrixkit-test-shell", tag)
            if not _has(client, f"matrixkit-test-shell:{tag}"):
                # Podman 4.3 ignores the tag.
                client.api.tag("matrixkit-test-shell:latest", "matrixkit-test-shell", tag)
    return f"matrixkit-test-shell:{tag}"


def pack_tools(file):
    tools = {f"bin/{name}": needs.program(name) for name in _TOOLS.split()}
    linked = subprocess.run([needs.program("ldd"), *tools.values()], capture_output=True, text=True)
    libraries = {path[1:]: path for path in re.findall(r"(/\S+) \(0x", linked.stdout)}
    with tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for name, path in {**tools, **libraries}.items():
            archive.add(path, name)
        archive.add(shutil.which("env"), "usr/bin/env")
        for name, mode in (("tmp", 0o1777), ("root", 0o700)):
            folder = tarfile.TarInfo(name)
            folder.type, folder.mode = tarfile.DIRTYPE, mode
            archive.addfile(folder)
        accounts = b"root:x:0:0:root:/root:/bin/sh\n"
        entry = tarfile.TarInfo("etc/passwd")
        entry.size = len(accounts)
        archive.addfile(entry, io.BytesIO(accounts))


def remove_snapshots_under(folder):
    """Those of the projects that this session's tests made."""
    if (client := _connect()) is None:
        return
    for volume in client.api.volumes(filters={"label": "matrixkit=downloads"})["Volumes"] or ():
        if f" {folder}/" in volume["Labels"]["matrixkit.project"]:
            with suppress(APIError):
                client.api.remove_volume(volume["Name"])
    for _ in range(10):
        images = client.api.images(all=True, filters={"label": "matrixkit=snapshot"})
        ours = [i for i in images if f" {folder}/" in i["Labels"].get("matrixkit.project", "")]
        for image in sorted(ours, key=lambda image: -image["Created"]):
            with suppress(APIError):
                client.api.remove_image(image["Id"], noprune=True)
        if not ours:
            return


def remove_builds(image_ids):
    """Take away the tags that `build` gave them."""
    for image_id in image_ids:
        with suppress(APIError):
            for tag in engine().api.inspect_image(image_id)["RepoTags"] or ():
                if "matrixkit-build:" in tag:
                    engine().api.remove_image(tag)
