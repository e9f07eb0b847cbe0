"""Several workers as containers of one engine, and the network on which they find each other."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace

from docker.errors import APIError, NotFound
from msgspec import structs

from matrixkit.executors.docker.engine import ENGINE_ERRORS, LABEL, Engine
from matrixkit.executors.docker.snapshots import OWNER
from matrixkit.executors.file_times import CACHE_BUSY
from matrixkit.executors.multi_node.executor import PerWorkerAttachment, open_on_workers
from matrixkit.executors.protocol import Job, Sandbox
from matrixkit.model.errors import MachineError

# On an engine's default network, containers have no names. So these get one of their own.
_REPLACED = (None, "none", "bridge", "default", "podman")
# In the words of older and newer Docker engines, and of Podman.
_NO_SUBNET = ("address pool", "could not find free subnet")


@contextmanager
def open_containers(
    engine: Engine,
    labels: Mapping[str, str],
    job: Job,
    open_one: Callable[[Job], AbstractContextManager[Sandbox]],
) -> Iterator[Sandbox]:
    """Open a container for each worker in the job's attachment."""
    attachment = job.attachment
    assert isinstance(attachment, PerWorkerAttachment)
    assert attachment.master
    workers, raw = len(attachment.workers), job.settings.docker
    network = raw.get("network") or raw.get("network_mode") or job.settings.network
    if network is None and attachment.workers[0].host_network:
        network = "host"
    if str(network).startswith(("host", "container:")):
        # They share one loopback, which the attachment names already.
        with open_on_workers(job, workers, lambda _, own: open_one(own)) as sandbox:
            yield sandbox
        return
    prefix = f"matrixkit-{secrets.token_hex(6)}"

    def open_on(worker: int, own: Job) -> AbstractContextManager[Sandbox]:
        # The engine's DNS knows a container by its name. Gloo and c10d look up its host name.
        name = f"{prefix}-w{worker}"
        arguments = {**raw, "name": name, "hostname": name, "network": network}
        return open_one(replace(own, settings=structs.replace(own.settings, docker=arguments)))

    master = (f"{prefix}-w0", attachment.master[1])
    job = replace(job, attachment=replace(attachment, master=master))
    with ExitStack() as stack:
        if network in _REPLACED:
            _create_network(engine, prefix, labels, is_internal=network == "none")
            stack.callback(_remove_or_warn, engine, prefix)
            network = prefix
        yield stack.enter_context(open_on_workers(job, workers, open_on))


def _create_network(
    engine: Engine, name: str, labels: Mapping[str, str], *, is_internal: bool
) -> None:
    with engine.doing("create a network"):
        try:
            engine.api.create_network(name, "bridge", internal=is_internal, labels=dict(labels))
        except APIError as error:
            if not any(words in str(error) for words in _NO_SUBNET):
                raise
            raise _no_subnet(engine) from None


def _no_subnet(engine: Engine) -> MachineError:
    """Docker has about 30 subnets. A job waits for one if other jobs will give theirs back."""
    problem = "the Docker engine has no free subnet for the workers' network"
    fix = "remove unused networks, or give the engine more default-address-pools"
    ours = {each["Name"] for each in engine.api.networks(filters={"label": OWNER})}
    for container in engine.api.containers(all=True, filters={"label": OWNER}):
        is_on_ours = not ours.isdisjoint(container["NetworkSettings"]["Networks"] or ())
        if is_on_ours and not engine.is_dead(container["Labels"][OWNER]):
            return MachineError(problem, fix, cause=CACHE_BUSY)
    return MachineError(problem, fix, cause="daemon", transient=True)


def _remove_or_warn(engine: Engine, name: str) -> bool:
    """Remove a network, or warn that it is left. Returns whether it is gone."""
    try:
        with suppress(NotFound):
            engine.api.remove_network(name)
    except ENGINE_ERRORS:
        engine.note(
            f"warning: the network {name} is left, as the engine did not remove it; "
            "'matrixkit clean' tries again"
        )
        return False
    return True


def remove_dead_runs_networks(engine: Engine, *, dry_run: bool) -> list[str]:
    """Call once their containers are gone."""
    with engine.doing("list networks"):
        listed = engine.api.networks(filters={"label": OWNER})
    dead = [each for each in listed if engine.is_dead(each["Labels"][OWNER])]
    gone = [each for each in dead if dry_run or _remove_or_warn(engine, each["Name"])]
    return [f"network {each['Name']} of run {each['Labels'][LABEL]}" for each in gone]


def remove_own_networks(engine: Engine, labels: Mapping[str, str]) -> None:
    """Call once this run's containers are gone."""
    wanted = [f"{name}={value}" for name, value in labels.items()]
    with engine.doing("list this run's networks"):
        listed = engine.api.networks(filters={"label": wanted})
    for each in listed:
        _remove_or_warn(engine, each["Name"])
