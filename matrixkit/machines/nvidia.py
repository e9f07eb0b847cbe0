"""NVIDIA GPUs, as nvidia-smi reports them."""

from __future__ import annotations

from dataclasses import dataclass

from matrixkit.agent.system import System
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.model.text import one_line

_FIELDS = "index,uuid,name,memory.total,memory.used,driver_version,mig.mode.current"
_CSV = "--format=csv,noheader,nounits"
_NO_DEVICES = 6
_ANSWER_SECONDS = 30
# A desktop takes some memory; more than this share means a job that we may not be able to see.
_BUSY_SHARE = 0.25


@dataclass(frozen=True)
class Gpus:
    usable: tuple[Device, ...] = ()
    # Why some or all cannot be used.
    remark: str | None = None
    # The UUIDs of all of them, usable or not.
    installed: tuple[str, ...] = ()


def detect(system: System) -> Gpus:
    """Raises MachineError where there is a driver that does not work."""
    if not system.has_program("nvidia-smi"):
        return Gpus(remark="nvidia-smi is not installed")
    rows = _rows(system)
    listed = system.variable("CUDA_VISIBLE_DEVICES")
    visible = _visible(rows, listed)
    remarks = []
    if len(visible) < len(rows):
        remarks.append(f"CUDA_VISIBLE_DEVICES hides {len(rows) - len(visible)}")
    if "MIG-" in (listed or ""):
        remarks.append("it names a MIG instance, which only a pool under accelerators can lease")
    if split := [row[0] for row in visible if row[6] == "Enabled"]:
        remarks.append(f"GPU {', '.join(split)} is in MIG mode, which matrixkit does not lease")
    usable = (
        Device(
            pool="gpu", id=index, uuid=uuid, model=name, memory_mib=_number(total), driver=driver
        )
        for index, uuid, name, total, _, driver, mig in visible
        if mig != "Enabled"
    )
    return Gpus(tuple(usable), "; ".join(remarks) or None, tuple(row[1] for row in rows))


def in_use(system: System) -> dict[str, str]:
    """What is running on each GPU that is not idle, by UUID."""
    found = {}
    for _, uuid, _, total, used, _, _ in _rows(system):
        if (_number(used) or 0) > (_number(total) or float("inf")) * _BUSY_SHARE:
            found[uuid] = f"a process that holds {used} MiB"
    listing = _ask(system, "--query-compute-apps=gpu_uuid,pid,process_name,used_gpu_memory", _CSV)
    for line in listing.splitlines():
        fields = line.split(", ")
        if len(fields) >= 4:
            found[fields[0]] = one_line(f"process {fields[1]} ({', '.join(fields[2:-1])})", 100)
    return found


def state(system: System, uuids: list[str]) -> str:
    try:
        return _ask(system, f"--id={','.join(uuids)}").rstrip()
    except MachineError as error:
        return error.problem


def _rows(system: System) -> list[list[str]]:
    lines = _ask(system, f"--query-gpu={_FIELDS}", _CSV).splitlines()
    rows = [[field.strip() for field in line.split(", ")] for line in lines if line.strip()]
    # Warnings, such as one about a corrupt infoROM, come on the same stream.
    rows = [row for row in rows if row[0].isdigit()]
    for row in rows:
        if len(row) != _FIELDS.count(",") + 1 or not row[1].startswith("GPU-"):
            raise _broken(f"it reports {', '.join(row)}")
    return rows


def _visible(rows: list[list[str]], listed: str | None) -> list[list[str]]:
    if listed is None:
        return rows
    visible: list[list[str]] = []
    for name in (part.strip() for part in listed.split(",")):
        named = [r for r in rows if r[0] == name or (name[:4] == "GPU-" and r[1].startswith(name))]
        # As in CUDA, a bad entry hides itself and all that follow.
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _ask(system: System, *arguments: str) -> str:
    try:
        done = system.run(["nvidia-smi", *arguments], _ANSWER_SECONDS)
    except OSError as error:
        raise _broken(str(error)) from None
    if done is None:
        raise _broken(f"it gave no answer in {_ANSWER_SECONDS} s")
    status, output, errors = done
    if status == _NO_DEVICES:
        return ""
    if status:
        raise _broken(f"{output} {errors} (status {status})")
    return output


def _broken(detail: str) -> MachineError:
    return MachineError(
        f"nvidia-smi does not work: {one_line(detail)}",
        "repair the driver or restart the machine",
        cause="device",
    )


def _number(text: str) -> int | None:
    """Any field may read [N/A] or the like."""
    return int(text) if text.isdigit() else None
