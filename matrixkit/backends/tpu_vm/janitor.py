"""The marks that our VMs carry, and deleting those that no run will."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from matrixkit.agent.identity import is_provably_dead, own_identity
from matrixkit.backends.tpu_vm.cloud import Zone, state_of
from matrixkit.model.errors import MachineError, UnavailableError

_MAKER = "matrixkit"
OWNER = "matrixkit-owner"


def new_name(tpu_type: str) -> str:
    return f"{_MAKER}-{tpu_type}-{secrets.token_hex(5)}"


def labels(ttl: float, run_id: str) -> dict[str, str]:
    """`ttl` counts seconds from the request's creation."""
    run = re.sub(r"[^a-z0-9_-]", "-", run_id.lower())[:63]
    return {"made-by": _MAKER, "ttl": str(math.ceil(ttl)), "matrixkit-run": run}


def delete_by_hand(project: str, zone: str, name: str) -> str:
    where = f"--project {project} --zone {zone}"
    return f"gcloud compute tpus queued-resources delete {name} {where} --force"


def clean_zones(
    zones: Iterable[tuple[str, str]], note: Callable[[str], None], *, dry_run: bool
) -> Iterator[str]:
    """Names each VM as it goes. A failure is raised once every zone has had its turn."""
    failures: list[MachineError] = []
    for project, name in sorted(set(zones)):
        try:
            zone = Zone(project, name)
        except UnavailableError as error:
            note(f"warning: TPU VMs were not looked at: {error.problem}; {error.fix}")
            return
        yield from sweep(zone, failures.append, dry_run=dry_run)
    if failures:
        problems = "; ".join(each.problem for each in failures)
        raise MachineError(f"TPU VMs may be left: {problems}", failures[0].fix, cause="cloud")


def sweep(
    zone: Zone, failed: Callable[[MachineError], object], *, dry_run: bool = False
) -> Iterator[str]:
    try:
        resources = zone.resources()
    except MachineError as error:
        failed(error)
        return
    for resource in resources:
        name = resource.name.rpartition("/")[2]
        try:
            if why := _why_it_must_go(zone, name, resource):
                if not dry_run:
                    zone.delete(name)
                yield f"TPU VM {name} in {zone.name} ({why})"
        except MachineError as error:
            failed(error)


def _why_it_must_go(zone: Zone, name: str, resource: Any) -> str | None:
    specs = resource.tpu.node_spec
    if not name.startswith(f"{_MAKER}-") or len(specs) != 1 or state_of(resource) == "DELETING":
        return None
    requested = specs[0].node
    if requested.labels.get("made-by") != _MAKER:
        return None
    if _has_died_here(requested.metadata.get(OWNER, "")):
        return "its run is dead"
    # A request cannot be changed, so a longer life is written on its node.
    ttl = (zone.node(name) or requested).labels.get("ttl", "")
    if not ttl.isdecimal() or resource.create_time is None:
        return None
    return "its ttl is over" if time.time() > resource.create_time.timestamp() + int(ttl) else None


def _has_died_here(owner: str) -> bool:
    """Another boot proves nothing: CI runners from one image share a name and a machine id."""
    return owner.split(" ")[:2] == own_identity().split(" ")[:2] and is_provably_dead(owner)
