"""Real packages for the workloads. They are fetched first, so that no contender waits for that."""

from __future__ import annotations

import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import IMAGE

PACKAGES = ("numpy", "pandas", "pytest")


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving_wheels(folder: Path) -> Iterator[str]:
    """Yields the server's address. A container needs the host's network to reach it."""
    # For the image's Python.
    wanted = ["--python-version=3.11", "--only-binary=:all:", f"--dest={folder}", *PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", *wanted], check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def install_command(wheels: str, packages: tuple[str, ...] = PACKAGES) -> str:
    return f"pip install --no-index --find-links http://{wheels}/ {' '.join(packages)}"


@contextmanager
def pytest_image(scratch: Path) -> Iterator[str]:
    name = f"matrixkit-bench-{secrets.token_hex(4)}"
    with serving_wheels(scratch / "wheels") as wheels:
        install = install_command(wheels, ("pytest",))
        _docker("run", "--name", name, "--network=host", IMAGE, "sh", "-c", install)
    _docker("commit", name, f"{name}:1")
    _docker("rm", name)
    try:
        yield f"{name}:1"
    finally:
        _docker("rmi", f"{name}:1")


def _docker(*words: str) -> None:
    subprocess.run(["docker", *words], capture_output=True, check=True)
