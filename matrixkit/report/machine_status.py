"""This machine's devices and runs, for a terminal or as JSON data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from matrixkit.agent.ledger import Entry
from matrixkit.backends.occupancy import Job, Occupancy
from matrixkit.model.result import Device
from matrixkit.model.text import one_line, some
from matrixkit.report import wording
from matrixkit.report.terminal import table

_MAX_NAMED = 8


def as_data(found: Occupancy) -> dict[str, Any]:
    return {
        "devices": [_of_device(device, found) for device in found.devices],
        "waiting": list(map(_of_job, found.waiting)),
        "running": [_of_job(job) | {"exclusive": list(job.exclusive)} for job in found.running],
        "runs": [
            _of_run(entry) | {"waiting": _count_waiting(entry, found)} for entry in _runs(found)
        ],
    }


def _of_device(device: Device, found: Occupancy) -> dict[str, Any]:
    holder = found.holder(device)
    return {
        "pool": device.pool,
        "id": device.id,
        **(_of_job(holder) if holder else dict.fromkeys(("cell", "run", "who", "checkout"))),
        "model": device.model,
        "other_use": None if holder else found.foreign.get(device.resource),
    }


def _of_job(job: Job) -> dict[str, Any]:
    return {"cell": job.name, **_of_run(job.entry)}


def _of_run(entry: Entry) -> dict[str, Any]:
    return {"run": entry.run or None, "who": entry.who, "checkout": entry.checkout or None}


def lines(found: Occupancy) -> Iterator[Text]:
    rows = (_device_row(device, found) for device in found.devices)
    yield from table(("DEVICE", "CELL", "RUN", "MODEL"), rows)
    if not found.devices:
        yield Text("this machine has no accelerator")
    for entry in _runs(found):
        yield Text()
        yield from _run(entry, found)
    if not _runs(found):
        yield Text("no run is live")


def _runs(found: Occupancy) -> list[Entry]:
    """Leave out commands such as `doctor`, which hold nothing."""
    busy = [job.entry for job in (*found.running, *found.waiting)]
    return [entry for entry in found.entries if entry.run or entry in busy]


def _count_waiting(entry: Entry, found: Occupancy) -> int:
    return sum(job.entry is entry for job in found.waiting) + entry.more_queued


def _device_row(device: Device, found: Occupancy) -> list[Text]:
    holder = found.holder(device)
    if holder:
        use = Text(one_line(holder.name, 70), "cyan")
    elif other := found.foreign.get(device.resource):
        use = Text(one_line(f"not matrixkit's: {other}", 70), "yellow")
    else:
        use = Text("free", "green")
    run = (holder.entry.run or holder.entry.who) if holder else ""
    name = f"{device.pool} {device.id}"
    return [
        Text(one_line(name)),
        use,
        Text(one_line(run)),
        Text(one_line(device.model or ""), "dim"),
    ]


def _run(entry: Entry, found: Occupancy) -> Iterator[Text]:
    about = "  ".join(filter(None, (entry.who, entry.checkout)))
    yield Text.assemble((one_line(f"run {entry.run}"), "bold"), "  ", one_line(about, 500))
    jobs = [job for job in found.running if job.entry is entry]
    for job in jobs:
        held = [wording.devices(job.devices)] if job.devices else []
        held += [f"exclusive {name}" for name in job.exclusive]
        details = f"  {one_line(', '.join(held))}" if held else ""
        yield Text.assemble(("  running  ", "cyan"), one_line(job.name), (details, "dim"))
    waiting = [job.name for job in found.waiting if job.entry is entry]
    if waiting:
        rest = _count_waiting(entry, found) - _MAX_NAMED
        more = f" and {rest} more" if rest > 0 else ""
        names = some(waiting[:_MAX_NAMED], _MAX_NAMED, one_line)
        yield Text.assemble(("  waiting  ", "yellow"), names, more)
    if not jobs and not waiting:
        yield Text("  it is setting up, or its cells are on other machines", "dim")
