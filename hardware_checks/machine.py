"""What the machine has, learnt without matrixkit, so that matrixkit can be held to it."""

from __future__ import annotations

import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from hardware_checks.jobs import CheckError, Place, Project, VisibleDevices, require

_FIND_JAX = """
import importlib.metadata, importlib.util, os
print(os.path.dirname(os.path.dirname(importlib.util.find_spec("jax").origin)))
print(importlib.metadata.version("jax"))
"""


@dataclass(frozen=True)
class Machine:
    kind: str
    description: str
    # What a program sees when nothing narrows it.
    devices: VisibleDevices
    # The Python that can compute on the devices, and the folder of the packages that it needs.
    python: str
    packages: str | None = None
    # Each GPU's UUID, by nvidia-smi's index, which is its id in a record.
    uuids: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> dict[str, str]:
        """A cell has a HOME of its own, so it would not find packages that are under the user's."""
        return {"PYTHONPATH": self.packages} if self.packages else {}

    @property
    def host(self) -> Place:
        return Place("host", self.python, {"host": True, "env": self.variables})


def find_machine(project: Project, python: str | None) -> Machine | None:
    """Find the accelerators, if there are any. Raises CheckError if they do not work."""
    # As matrixkit reads the indices in a CUDA_VISIBLE_DEVICES that it is given.
    gpus = _probe(project, "gpu", sys.executable, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    if gpus.count:
        return _with_gpus(gpus)
    if _matrixkit_finds(project, "tpu"):
        return _with_tpus(project, python)
    require(not _matrixkit_finds(project, "gpu"), "nvidia-smi lists a GPU, but CUDA finds none")
    return None


def nvidia_smi(query: str) -> list[list[str]]:
    program = shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")
    if program is None:
        raise CheckError("CUDA finds a GPU, but nvidia-smi, which matrixkit needs, is not on PATH")
    command = [program, query, "--format=csv,noheader,nounits"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    return [line.split(", ") for line in output.splitlines() if ", " in line]


def _probe(project: Project, kind: str, python: str, env: dict[str, str]) -> VisibleDevices:
    job = project.foreign_process("probe", kind, python, env)
    seen = job.seen()
    job.finish()
    return seen


def _matrixkit_finds(project: Project, kind: str) -> bool:
    job = project.cell("find", kind, Place("host", sys.executable, {"host": True}), run="true")
    result = project.result(job)
    require(result["status"] in ("passed", "skipped"), result["reason"])
    return bool(result["status"] == "passed")


def _with_gpus(seen: VisibleDevices) -> Machine:
    rows = nvidia_smi("--query-gpu=index,uuid,name")
    uuids = {row[0]: row[1].removeprefix("GPU-") for row in rows}
    names = sorted({row[2] for row in rows if uuids[row[0]] in seen.identities})
    description = f"{seen.count} × {', '.join(names) or 'GPU'}"
    for version in ("driver_version", "kmd_version"):
        if drivers := nvidia_smi(f"--query-gpu=index,{version}"):
            description += f", driver {drivers[0][1]}"
            break
    return Machine("gpu", description, seen, sys.executable, uuids=uuids)


def _with_tpus(project: Project, chosen: str | None) -> Machine:
    names = [chosen] if chosen else [sys.executable, "python3", "python"]
    for found in filter(None, map(shutil.which, names)):
        python = str(Path(found).absolute())
        done = subprocess.run([python, "-c", _FIND_JAX], capture_output=True, text=True, timeout=30)
        if done.returncode == 0:
            packages, version = done.stdout.splitlines()[-2:]
            seen = _probe(project, "tpu", python, {"JAX_PLATFORMS": "tpu"})
            require(seen.identities, "JAX opens no TPU device file")
            return Machine("tpu", f"{seen.count} × TPU chip, JAX {version}", seen, python, packages)
    raise CheckError("there is a TPU, but no Python with JAX was found; name one with --python")
