"""Run the benchmarks that are named, or all of them, and print the figures."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import races
from benchmarks.blame import blame
from benchmarks.cluster import kubernetes
from benchmarks.failures import bad_week, first_failure
from benchmarks.growth import GROWTH, grow
from benchmarks.harness import rows, tool
from benchmarks.registry import registry, runners

_OTHERS = (bad_week, first_failure, registry, runners, blame)
RACES = {**races.RACES, **{race.__name__: race for race in _OTHERS}}


def main() -> None:
    known = [*RACES, *GROWTH, "kubernetes"]
    parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender runs")
    given = parser.parse_args()
    if unknown := set(given.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    asked = ["docker", "info", "--format", "Docker Engine {{.ServerVersion}}, {{.Driver}}"]
    engine = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()
    print(f"{os.cpu_count()} cores, {engine}, Python {platform.python_version()}")
    print(f"races give the median of {given.rounds}, with the least and the most")
    for name in given.names or known:
        with tempfile.TemporaryDirectory(prefix="matrixkit-bench-") as folder:
            try:
                print(f"{name}: {RACES[name].__doc__}" if name in RACES else name, flush=True)
                for line in _measure(name, Path(folder), given.rounds):
                    print(line, flush=True)
            finally:
                _remove_snapshots(Path(folder))


def _measure(name: str, scratch: Path, rounds: int) -> Iterable[str]:
    if name in RACES:
        return rows(RACES[name](scratch, rounds))
    if name in GROWTH:
        return grow(name, scratch)
    return kubernetes(scratch)


def _remove_snapshots(scratch: Path) -> None:
    for config in scratch.glob("*/matrixkit.yaml"):
        command = [tool("matrixkit"), "clean", "--all", "--config", str(config)]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


main()
