"""A machine with an empty store: taking a snapshot from the registry, against building it."""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.harness import IMAGE, OURS, Project, Samples, interleaved, tool

PACKAGES = ("numpy", "pandas", "pytest")
_ENGINE_MEGABYTES = 3072


def registry(scratch: Path, rounds: int) -> Samples:
    """One cell that needs numpy, pandas and pytest, on an engine with an empty store"""
    # The tests know how to start a registry and an engine. That takes root.
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.registry import running_registry
    from support.second_engine import SecondEngine

    with ExitStack() as stack:
        # Both servers are on this machine, so neither contender waits for a network.
        server = stack.enter_context(running_registry(scratch / "registry"))
        wheels = stack.enter_context(_serving_wheels(scratch / "wheels"))
        engine = stack.enter_context(closing(SecondEngine(_ENGINE_MEGABYTES)))
        for address in (server.address, wheels):
            engine.route_to(address)
        base = f"{server.address}/base:1"
        for words in (["tag", IMAGE, base], ["push", "--quiet", base], ["rmi", base]):
            subprocess.run(["docker", *words], stdout=subprocess.DEVNULL, check=True)
        install = f"pip install --no-index --find-links http://{wheels}/ {' '.join(PACKAGES)}"
        suite = {"image": base, "network": "host", "setup": {"run": install, "inputs": []}}
        suites = {"s": {**suite, "run": "python -c 'import pandas'"}}
        shared = Project(scratch / "shared", registry=f"{server.address}/snapshots", suites=suites)
        alone = Project(scratch / "alone", suites=suites)

        def from_empty(project: Project, *words: str) -> float:
            engine.empty()
            project.env["DOCKER_HOST"] = engine.address
            return project.seconds([tool("matrixkit"), *words])

        pushing = from_empty(shared, "prepare", "--push")
        contenders = {
            OURS: partial(from_empty, shared, "run"),
            "the same with no registry": partial(from_empty, alone, "run"),
        }
        return {**interleaved(rounds, contenders), "prepare --push, once": [pushing]}


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def _serving_wheels(folder: Path) -> Iterator[str]:
    """Yields the server's address."""
    # For the image's Python.
    wanted = ["--python-version=3.11", "--only-binary=:all:", f"--dest={folder}", *PACKAGES]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", *wanted], check=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
