"""Machines with an empty store: taking a snapshot from the registry, against setting up there."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import IMAGE, OURS, Project, Samples, interleaved, tool
from benchmarks.packages import install_command, serving_wheels

_ENGINE_MEGABYTES = 3072
_RUNNERS, _CELLS = 4, 16


@dataclass(frozen=True)
class _Site:
    """A second engine, a registry and a package index, all on this machine."""

    engine_address: str
    empty_engine: Callable[[], None]
    registry: str
    base: str
    install: str

    def project(self, root: Path, *, shares: bool, **suite: Any) -> Project:
        suite |= {"image": self.base, "network": "host", "run": "python -c 'import pandas'"}
        suite["setup"] = {"run": self.install, "inputs": []}
        config = {"registry": self.registry} if shares else {}
        project = Project(root, suites={"s": suite}, **config)
        project.env["DOCKER_HOST"] = self.engine_address
        return project

    def from_empty(self, project: Project, *words: str) -> float:
        self.empty_engine()
        return project.seconds([tool("matrixkit"), *words])


@contextmanager
def _site(scratch: Path) -> Iterator[_Site]:
    # The tests know how to start a registry and an engine. That takes root.
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.registry import running_registry
    from support.second_engine import SecondEngine

    with ExitStack() as stack:
        server = stack.enter_context(running_registry(scratch / "registry"))
        wheels = stack.enter_context(serving_wheels(scratch / "wheels"))
        engine = stack.enter_context(closing(SecondEngine(_ENGINE_MEGABYTES)))
        for address in (server.address, wheels):
            engine.route_to(address)
        base = f"{server.address}/base:1"
        for words in (["tag", IMAGE, base], ["push", "--quiet", base], ["rmi", base]):
            subprocess.run(["docker", *words], stdout=subprocess.DEVNULL, check=True)
        snapshots = f"{server.address}/snapshots"
        yield _Site(engine.address, engine.empty, snapshots, base, install_command(wheels))


def registry(scratch: Path, rounds: int) -> Samples:
    """One cell that needs numpy, pandas and pytest, on an engine with an empty store"""
    with _site(scratch) as site:
        shared = site.project(scratch / "shared", shares=True)
        alone = site.project(scratch / "alone", shares=False)
        pushing = site.from_empty(shared, "prepare", "--push")
        contenders = {
            OURS: partial(site.from_empty, shared, "run"),
            "the same with no registry": partial(site.from_empty, alone, "run"),
        }
        return {**interleaved(rounds, contenders), "prepare --push, once": [pushing]}


def runners(scratch: Path, rounds: int) -> Samples:
    """Four runners, which have the base image, run 16 such cells: time for which they set up"""
    with _site(scratch) as site:
        project = site.project(scratch / "ours", shares=True, matrix={"n": list(range(_CELLS))})
        site.from_empty(project, "prepare", "--push")

        def until_first_cell(shard: int) -> float:
            site.empty_engine()
            project.seconds(["docker", "pull", site.base])
            began = time.time()
            project.seconds([tool("matrixkit"), "run", f"--shard={shard}/{_RUNNERS}"])
            ran = (cell["each_attempt"] for cell in project.report()["cells"] if cell["attempts"])
            return float(min(attempts[0]["started"] for attempts in ran) - began)

        def on_all_runners() -> float:
            return sum(until_first_cell(shard) for shard in range(1, _RUNNERS + 1))

        ours = interleaved(rounds, {OURS: on_all_runners})
        install = ["docker", "run", "--rm", "--network=host", site.base, "sh", "-c", site.install]
        each_cell = sum(project.seconds(install) for _ in range(_CELLS))
        return {**ours, "an install for each cell": [each_cell]}
