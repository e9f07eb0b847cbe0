"""Running `docker buildx` against one engine, so that it ends with matrixkit."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from matrixkit.agent.cleanup import claim_folder, remove_quietly
from matrixkit.agent.threads import in_thread
from matrixkit.executors.docker.dockerfile import Obstacle
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.host.system import HostProcess
from matrixkit.executors.protocol import Exit
from matrixkit.model.errors import StoppedError
from matrixkit.model.text import one_line

_ANSWER_SECONDS = 60
_VARIABLES = {
    # An attestation holds the time, which would give each build another id.
    "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
    # Or the image would depend on the shell that the run was started from.
    **dict.fromkeys(("SOURCE_DATE_EPOCH", "DOCKER_DEFAULT_PLATFORM", "BUILDX_GIT_LABELS"), ""),
    "BUILDX_GIT_INFO": "false",
}
_INSTALL = "install the docker command and its plugin docker buildx on this machine"
_OWN_BUILDER = re.compile(r"^Driver: +docker\s.*^Status: +running\b", re.MULTILINE | re.DOTALL)
_COMPLAINT = re.compile(r"^error: +(.*)", re.MULTILINE | re.IGNORECASE)


def obstacle_for(engine: Engine, network: str | None) -> Obstacle | None:
    """Say why a build on that network cannot use BuildKit, if it cannot."""
    if engine.podman_version:
        fix = "write it without that, or use Docker with docker buildx; Podman 5 has heredocs"
        return Obstacle("Podman has its own builder", fix)
    if os.environ.get("DOCKER_BUILDKIT", "").lower() in ("0", "false"):
        return Obstacle("DOCKER_BUILDKIT turns it off", "unset that, and install docker buildx")
    if network not in (None, "none", "host", "bridge", "default"):
        fix = "use network: host, or build it with docker buildx and name it under image"
        return Obstacle(f"BuildKit cannot join the network {network}", fix)
    return _probe(engine)


def refused(output: str) -> Obstacle:
    """Explain output in which buildx could not reach the engine's BuildKit."""
    complaints = _COMPLAINT.findall(output) or output.strip().splitlines() or ["no answer"]
    why = f"docker buildx cannot build on this engine: {one_line(complaints[-1])}"
    return Obstacle(why, "update the engine, and see that 'docker buildx build' works on it")


@cache
def _probe(engine: Engine) -> Obstacle | None:
    if not shutil.which("docker"):
        return Obstacle("there is no docker command", _INSTALL)
    printed = bytearray()
    never = threading.Event()
    with (
        scratch_folder() as scratch,
        running(engine, ["inspect"], scratch, printed.extend, never, _ANSWER_SECONDS),
    ):
        output = printed.decode(errors="replace")
    if _OWN_BUILDER.search(output):
        return None
    if re.search(r"unknown (?:command|flag)|not a docker command", output):
        return Obstacle("the docker command has no buildx", _INSTALL)
    return refused(output)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="matrixkit-build-"))
    try:
        claim_folder(folder)
        yield folder
    finally:
        remove_quietly(folder)


@contextmanager
def running(
    engine: Engine,
    words: Sequence[str],
    scratch: Path,
    handle: Callable[[bytes], None],
    cancel: threading.Event,
    limit: float | None,
) -> Iterator[Exit | None]:
    """Run a subcommand to its end, and yield how it ended, or None if it went over the limit.

    `scratch` lasts until the block ends. After `kill -9`, the supervisor removes it.
    """
    variables = {**_VARIABLES, **engine.cli_variables()}
    env = {name: value for name, value in os.environ.items() if name not in variables}
    env |= {name: value for name, value in variables.items() if value}
    # The builder that has the context's name is the engine's own, whichever one is selected.
    command = ["docker", "buildx", *words, f"--builder={variables['DOCKER_CONTEXT']}"]
    # Variables such as DOCKER_CONFIG may hold relative paths.
    process = HostProcess(command, Path.cwd(), env, scratch, locks=())

    def read() -> None:
        for data in iter(process.read, b""):
            handle(data)

    reading = in_thread(read)
    try:
        started = time.monotonic()
        is_late = False
        while not is_late and wait([reading], 0.05).not_done:
            if cancel.is_set():
                raise StoppedError
            is_late = limit is not None and time.monotonic() - started > limit
        if is_late:
            yield None
        else:
            reading.result()
            yield process.wait()
    finally:
        # BuildKit gives up the build once its client is gone.
        process.kill()
        wait([reading])
        process.close()
