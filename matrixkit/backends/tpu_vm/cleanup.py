"""Deleting VMs: a run's own, whatever becomes of the run, and those that dead runs left."""

from __future__ import annotations

import math
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from matrixkit.agent.identity import has_died_here
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.tpu_vm.cloud import ApiError, Zone, resource_state
from matrixkit.model.errors import MachineError, UnavailableError

_MAKER = "matrixkit"
OWNER = "matrixkit-owner"
# The API refuses to delete what it is still provisioning, which can take this long.
_DELETION_SECONDS = 1800.0
_NOT_ALLOWED = (401, 403)
# A request whose answer never came may still arrive.
_IN_FLIGHT_SECONDS = 60
# The SSH back end's own watchdogs still need the key, to tell the workers that the run is gone.
_KEEP_KEY_SECONDS = 2


def new_name(tpu_type: str) -> str:
    return f"{_MAKER}-{tpu_type}-{secrets.token_hex(5)}"


def labels(ttl: float, run_id: str) -> dict[str, str]:
    """Make the labels of our VMs. `ttl` counts seconds from the request's creation."""
    run = re.sub(r"[^a-z0-9_-]", "-", run_id.lower())[:63]
    return {"made-by": _MAKER, "ttl": str(math.ceil(ttl)), "matrixkit-run": run}


def gcloud_delete_command(project: str, zone: str, name: str) -> str:
    where = f"--project {project} --zone {zone}"
    return f"gcloud compute tpus queued-resources delete {name} {where} --force"


def backoff(longest: float = 10.0) -> Iterator[float]:
    """Yield ever longer pauses between polls."""
    pause = 0.2
    while True:
        yield pause
        pause = min(longest, pause * 1.5)


def delete_until_gone(
    zone: Zone, name: str, report: Callable[[ApiError | None], None] = lambda _: None
) -> bool:
    """Delete a VM, however many tries it takes. Returns whether it is gone.

    `report` hears why deletion has not begun, and None when it has.
    """
    deadline = time.monotonic() + _DELETION_SECONDS
    pauses = backoff()
    accepted = False
    while time.monotonic() < deadline:
        try:
            if not accepted:
                zone.delete(name)
                accepted = True
                report(None)
            resource = zone.resource(name)
            if resource is None:
                return True
            # A deletion that was accepted can still fail.
            if resource_state(resource) not in ("DELETING", "SUSPENDING"):
                zone.delete(name)
        except ApiError as error:
            if not accepted:
                report(error)
            if error.status in _NOT_ALLOWED:
                break
        time.sleep(next(pauses))
    return False


def start_watchdog(zone: Zone, name: str, key_folder: Path) -> Watchdog:
    """Start the process that deletes the VM if this one does not, and then removes its key."""
    # With our own path: -m would put the project's modules before the standard library.
    program = (
        f"import sys; sys.path[:] = {sys.path!a}; "
        f"from {__name__} import Zone, delete_until_gone; "
        "delete_until_gone(Zone(*sys.argv[1:3]), sys.argv[3])"
    )
    return Watchdog(
        [sys.executable, "-c", program, zone.project, zone.name, name],
        repeat_after=_IN_FLIGHT_SECONDS,
        linger=_KEEP_KEY_SECONDS,
        remove_after=[key_folder],
    )


def clean_zones(
    zones: Iterable[tuple[str, str]], note: Callable[[str], None], *, dry_run: bool
) -> Iterator[str]:
    """Delete abandoned VMs, and name each. A failure is raised after the last zone."""
    failures: list[MachineError] = []
    for project, name in sorted(set(zones)):
        try:
            zone = Zone(project, name)
        except UnavailableError as error:
            note(f"warning: TPU VMs were not looked at: {error.problem}; {error.fix}")
            return
        yield from delete_abandoned(zone, failures.append, dry_run=dry_run)
    if failures:
        problems = "; ".join(each.problem for each in failures)
        raise MachineError(f"TPU VMs may be left: {problems}", failures[0].fix, cause="cloud")


def delete_abandoned(
    zone: Zone, on_error: Callable[[MachineError], object], *, dry_run: bool = False
) -> Iterator[str]:
    """Delete our VMs whose run is dead or whose ttl is over, and name each."""
    try:
        resources = zone.resources()
    except MachineError as error:
        on_error(error)
        return
    for resource in resources:
        name = resource.name.rpartition("/")[2]
        try:
            if why := _why_abandoned(zone, name, resource):
                if not dry_run:
                    zone.delete(name)
                yield f"TPU VM {name} in {zone.name} ({why})"
        except MachineError as error:
            on_error(error)


def _why_abandoned(zone: Zone, name: str, resource: Any) -> str | None:
    specs = resource.tpu.node_spec
    if (
        not name.startswith(f"{_MAKER}-")
        or len(specs) != 1
        or resource_state(resource) == "DELETING"
    ):
        return None
    requested = specs[0].node
    if requested.labels.get("made-by") != _MAKER:
        return None
    if has_died_here(requested.metadata.get(OWNER, "")):
        return "its run is dead"
    # A request cannot be changed, so a longer life is written on its node.
    ttl = (zone.node(name) or requested).labels.get("ttl", "")
    if not ttl.isdecimal() or resource.create_time is None:
        return None
    expires_at = resource.create_time.timestamp() + int(ttl)
    return "its ttl is over" if time.time() > expires_at else None
