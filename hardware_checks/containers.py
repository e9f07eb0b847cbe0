"""A place for cells in containers, with an image made from this machine's own files."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import docker
from docker.errors import APIError, DockerException
from docker.types import DeviceRequest

from hardware_checks.checks import CannotCheckError
from hardware_checks.jobs import Place
from hardware_checks.machine import Machine

# What matrixkit needs of an image.
_TOOLS = "sh bash cat chmod chown env find head id ln mkdir rm sleep stat true"
# What NVIDIA's driver and JAX load, beyond the libraries that Python itself does.
_LIBRARIES = r"lib(?:dl|pthread|rt|m|util|resolv|nss_dns|nss_files|gcc_s|stdc\+\+)\.so\.\d+"
_LEFT_OUT = {"site-packages", "dist-packages", "__pycache__", "test", "idlelib", "ensurepip"}
_DESCRIBE_PYTHON = """
import json, os, sys, sysconfig
print(json.dumps([os.path.realpath(sys.executable), sysconfig.get_path("stdlib")]))
"""


@contextmanager
def in_containers(machine: Machine, folder: Path, image: str | None) -> Iterator[Place]:
    """Provide an image for the block. Raises CannotCheckError if no engine can run the cells."""
    try:
        client = docker.from_env(timeout=60)
    except DockerException:
        raise CannotCheckError("no container engine answers") from None
    made = None
    with closing(client):
        try:
            python = "python3"
            env: dict[str, str] = {}
            if image is None:
                image = made = f"matrixkit-hardware-checks:{secrets.token_hex(4)}"
                python, env = _import_image(client, made, machine.python, folder / "image.tar")
            if machine.kind == "gpu":
                _require_gpu_support(client, image)
            settings: dict[str, object] = {"image": image, "env": env}
            if made and machine.packages:
                settings["env"] = {**env, **machine.variables}
                settings["mounts"] = [f"{machine.packages}:{machine.packages}:ro"]
            yield Place(f"container (engine {client.version()['Version']})", python, settings)
        finally:
            _remove_images(client, folder, made)


def _require_gpu_support(client: docker.DockerClient, image: str) -> None:
    """Start a container with GPUs, without matrixkit, whose faults must not pass for these."""
    by_driver = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    by_cdi = [DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"])]
    refusals = []
    for requests, runtime in ((by_driver, None), (by_cdi, None), (by_driver, "nvidia")):
        try:
            container = client.containers.create(
                image, entrypoint="true", device_requests=requests, runtime=runtime
            )
            try:
                container.start()
            finally:
                container.remove(force=True)
            return
        except APIError as error:
            refusals.append(error.explanation)
    if "could not select device driver" in str(refusals[0]):
        raise CannotCheckError("the engine lacks the NVIDIA Container Toolkit")
    raise DockerException(f"the engine starts no container with GPUs: {refusals[0]}")


def _import_image(
    client: docker.DockerClient, name: str, python: str, archive: Path
) -> tuple[str, dict[str, str]]:
    """Make an image of this machine's files. Returns its Python, and the variables for that."""
    program, standard_library = json.loads(_output(python, "-c", _DESCRIBE_PYTHON))
    tools = {f"/bin/{tool}": shutil.which(tool) or tool for tool in _TOOLS.split()}
    modules = [str(path) for path in Path(standard_library).glob("lib-dynload/*.so")]
    libraries = _libraries([program, *tools.values(), *modules])
    # By this file, NVIDIA's toolkit chooses where to put the driver's libraries.
    markers = [path for path in ["/etc/debian_version"] if Path(path).exists()]
    with tarfile.open(archive, "w", dereference=True) as tar:
        for target, source in tools.items():
            tar.add(source, target)
        for path in (program, *libraries, *markers):
            tar.add(path)
        for path in map(str, Path(standard_library).iterdir()):
            if not Path(path).name.startswith(("config-", "sitecustomize")):
                tar.add(path, filter=_unless_left_out)
        for path, mode in (("tmp", 0o1777), ("root", 0o700), ("etc", 0o755), ("usr/bin", 0o755)):
            entry = tarfile.TarInfo(path)
            entry.type, entry.mode = tarfile.DIRTYPE, mode
            tar.addfile(entry)
    repository, tag = name.split(":")
    client.api.import_image_from_file(str(archive), repository, tag)
    archive.unlink()
    # The image has no cache of libraries, which is how the machine finds some of them.
    folders = sorted({str(Path(path).parent) for path in libraries})
    return program, {"LD_LIBRARY_PATH": ":".join([*folders, "/usr/lib64"])}


def _libraries(programs: list[str]) -> list[str]:
    linked = re.findall(r"(/\S+) \(0x", _output("ldd", *programs))
    # These lie beside the C library.
    folder = next(Path(path).parent for path in linked if Path(path).name.startswith("libc."))
    others = [str(path) for path in folder.iterdir() if re.fullmatch(_LIBRARIES, path.name)]
    # A conda Python finds its own by a path with .. in it, which an archive cannot hold.
    return sorted({os.path.normpath(path) for path in (*linked, *others)})


def _unless_left_out(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(entry.name).name in _LEFT_OUT else entry


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def _remove_images(client: docker.DockerClient, folder: Path, made: str | None) -> None:
    """Remove the snapshots of the project in `folder`, newest first, and then `made`."""
    snapshots = client.api.images(all=True, filters={"label": "matrixkit=snapshot"})
    snapshots.sort(key=lambda image: image["Created"], reverse=True)
    ours = [i["Id"] for i in snapshots if f"{folder}/" in i["Labels"].get("matrixkit.project", "")]
    for name in filter(None, [*ours, made]):
        with suppress(APIError):
            client.api.remove_image(name, force=True, noprune=True)
