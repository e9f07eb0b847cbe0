"""Check matrixkit on this machine's GPUs or TPUs, and print the rows for docs/tested.md.

Exit status: 0 if every check that this machine allows has passed, 1 if one failed, and 3 if none
could be made, as with no accelerator. Nothing is downloaded.

The checks:
  detection    a cell with all devices sees what a plain program sees, and one with no lease nothing
  computation  a cell's result equals the CPU's: a PTX kernel on a GPU, the machine's JAX on a TPU
  apart        two cells that run at once see different devices (needs two)
  turns        a cell waits while another run holds the devices
  stranger     a GPU that another program holds is passed over and waited for (not on a TPU)
  killed-cell  after kill -9 of a cell, the waiting cell computes on the device
  killed-run   the same after kill -9 of matrixkit

Each runs on the host, and again in containers if an engine can attach the devices. The image is
made from the machine's own shell and Python. CUDA_VISIBLE_DEVICES keeps the checks to some GPUs.
"""

from __future__ import annotations

import argparse
import datetime
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hardware_checks.checks import CHECKS, CannotCheckError, Checks
from hardware_checks.jobs import CheckError, Place, Project
from hardware_checks.machine import Machine, find_machine

_REPOSITORY = Path(__file__).resolve().parents[1]
# Leaves a minute of the promised eight for ending jobs and removing images.
_SECONDS = 7 * 60
_PASSED, _FAILED, _NOT_CHECKED = "passed", "FAILED", "not checked"
_NOTHING_CHECKED = 3


@dataclass(frozen=True)
class Row:
    check: str
    place: str
    verdict: str
    detail: str


def main() -> int:
    arguments = _parse()
    names = arguments.only or list(CHECKS)
    deadline = time.monotonic() + _SECONDS
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="matrixkit-hardware-") as name:
        folder = Path(name).resolve()
        project = Project(folder, deadline)
        try:
            _provide_matrixkit(arguments.wheels, folder / "packages")
            machine = find_machine(project, arguments.python)
            if machine is None:
                print("This machine has no NVIDIA GPU and no TPU, so nothing was checked.")
                return _NOTHING_CHECKED
            print(f"Checking {machine.description}", flush=True)
            rows = list(_check(project, machine, machine.host, names))
            if not arguments.host_only:
                rows += _check_containers(project, machine, arguments.image, names)
        except (CheckError, subprocess.TimeoutExpired) as error:
            print(f"The checks could not start: {error}")
            return 1
        finally:
            project.stop_all()
    _print_table(machine, rows)
    verdicts = {row.verdict for row in rows}
    if _FAILED in verdicts:
        return 1
    return 0 if _PASSED in verdicts else _NOTHING_CHECKED


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m hardware_checks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--wheels", metavar="DIR", type=Path, help="take matrixkit's dependencies from these wheels"
    )
    add("--python", metavar="PATH", help="for a TPU: the Python that has JAX")
    add("--image", metavar="NAME", help="use this local image, which has python3, and make none")
    add("--host-only", action="store_true", help="run no cell in a container")
    add("--only", action="append", choices=CHECKS, help="run only this check; can be repeated")
    return parser.parse_args()


def _provide_matrixkit(wheels: Path | None, target: Path) -> None:
    """Have this process and its children import this checkout's matrixkit, and what it needs."""
    paths = [str(_REPOSITORY)]
    if wheels:
        files = sorted(map(str, wheels.glob("*.whl")))
        if not files:
            raise CheckError(f"{wheels} holds no wheels; docs/hardware.md says how to fetch them")
        options = ["--quiet", "--no-index", "--no-deps", "--disable-pip-version-check"]
        command = [sys.executable, "-m", "pip", "install", *options, f"--target={target}", *files]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if done.returncode:
            raise CheckError(f"pip cannot install the wheels in {wheels}:\n{done.stderr}")
        paths.append(str(target))
    sys.path[:0] = paths
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, inherited] if inherited else paths)
    for name in ("docker", "msgspec", "virtualenv"):
        if importlib.util.find_spec(name) is None:
            raise CheckError(f"matrixkit needs {name}; use './dev nox -s hardware', or --wheels")


def _check(project: Project, machine: Machine, place: Place, names: list[str]) -> Iterator[Row]:
    for name in names:
        title, check = CHECKS[name]
        try:
            if time.monotonic() > project.deadline:
                raise CheckError("the time ran out before it could start")
            verdict, detail = _PASSED, check(Checks(project, machine, place))
        except CannotCheckError as reason:
            verdict, detail = _NOT_CHECKED, str(reason)
        except (CheckError, subprocess.TimeoutExpired) as error:
            verdict, detail = _FAILED, str(error)
        project.stop_all()
        yield _print_row(Row(title, place.name, verdict, detail))


def _check_containers(
    project: Project, machine: Machine, image: str | None, names: list[str]
) -> list[Row]:
    # Not before now, as docker-py may have come with the wheels.
    from docker.errors import DockerException

    from hardware_checks.containers import in_containers

    rows: list[Row] = []
    try:
        with in_containers(machine, project.folder, image) as place:
            try:
                rows.extend(_check(project, machine, place, names))
            finally:
                project.stop_all()
    except CannotCheckError as reason:
        rows.append(_print_row(Row("Every check", "container", _NOT_CHECKED, str(reason))))
    except (DockerException, OSError) as error:
        rows.append(_print_row(Row("The engine", "container", _FAILED, str(error))))
    return rows


def _print_row(row: Row) -> Row:
    print(f"{row.verdict:<12}{row.place}: {row.check}: {row.detail}", flush=True)
    return row


def _print_table(machine: Machine, rows: list[Row]) -> None:
    system = f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    print(f"\nFor docs/tested.md:\n\n{machine.description}; {system}; {datetime.date.today()}.\n")
    print("| Check | Cells ran on | Result |\n|---|---|---|")
    for row in rows:
        detail = row.detail.partition("\n")[0].rstrip(":").replace("|", "\\|")
        print(f"| {row.check} | {row.place} | {row.verdict}: {detail} |")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
