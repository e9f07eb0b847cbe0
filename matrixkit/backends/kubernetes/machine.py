"""A namespace as a machine. Leases cover only exclusive names: the cluster hands out devices."""

from __future__ import annotations

import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec import structs

from matrixkit.agent.threads import parallel_map
from matrixkit.backends.kubernetes import manifest
from matrixkit.backends.kubernetes.hub_cache import PodHubCache
from matrixkit.backends.local import LocalBackend, LocalMachine
from matrixkit.backends.protocol import AttachedDevices, BackendContext, Diagnostic, State
from matrixkit.backends.resources import Allocation, Resources
from matrixkit.executors.multi_node.executor import PerWorkerAttachment
from matrixkit.executors.protocol import Attachment
from matrixkit.model.distribution import DISTRIBUTION
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.result import Device
from matrixkit.model.settings import DeviceCount, Kubernetes, Settings
from matrixkit.model.waiting import holding
from matrixkit.model.workers import Master
from matrixkit.plan.project import Project

if TYPE_CHECKING:
    from matrixkit.backends.kubernetes.cluster import Cluster
    from matrixkit.backends.kubernetes.executor import KubernetesExecutor
    from matrixkit.backends.kubernetes.pod import Pod

# The smallest Role. The manual has the same, and the tests run under that.
PERMISSIONS = {
    "jobs": ("create", "delete", "list", "watch"),
    "pods": ("list", "watch"),
    "pods/exec": ("get", "create"),
    "events": ("list", "watch"),
}
# Below those of NodePort services and of outgoing connections.
_PORTS_ON_A_NODE = range(20000, 29500)
_job_numbers = itertools.count(1)


class KubernetesBackend(LocalBackend):
    def machine(self, settings: Settings) -> KubernetesMachine:
        assert settings.kubernetes
        options = settings.kubernetes
        key = (options.context, options.namespace, options.max_jobs)
        if key not in self._machines:
            self._machines[key] = KubernetesMachine(options, self.context)
        machine = self._machines[key]
        assert isinstance(machine, KubernetesMachine)
        return machine

    def check(self, settings: Settings) -> Iterator[Diagnostic]:
        yield from self.machine(settings).diagnostics
        # The engine here builds the snapshots, and needs no device for that.
        yield from self._engine_check.check(structs.replace(settings, accelerator=None, mounts=()))

    def clean(self, project: Project, *, dry_run: bool) -> Iterator[str]:
        variants = (each for cell in project.cells.values() for each in cell.variants)
        used = (each.kubernetes for each in variants if each.kubernetes)
        places = dict.fromkeys((each.context, each.namespace) for each in used)
        # Also the runtimes that only `--runtime` can choose.
        for layer in project.config.runtimes.values():
            entry = layer.get("kubernetes")
            if entry and entry.has_value_without_cell:
                written = entry.value({})
                places[written.get("context"), written.get("namespace")] = None
        for context, namespace in places:
            options = Kubernetes(context=context, namespace=namespace)
            machine = self.machine(Settings(kubernetes=options))
            try:
                for job in machine.cluster.remove_dead_runs_jobs(dry_run=dry_run):
                    yield f"{job} on {machine.name}"
            except MachineError as error:
                self.context.note(f"{machine.name} was not cleaned: {error.problem}")


class KubernetesMachine(LocalMachine):
    pulls_snapshots = True
    knows_its_devices = False
    hub_cache: PodHubCache

    def __init__(self, options: Kubernetes, context: BackendContext) -> None:
        super().__init__(context)
        self.name = ":".join(filter(None, ["kubernetes", options.context, options.namespace]))
        self.hub_cache = PodHubCache(context.cancel)
        self._options = options
        self._cluster: Cluster | None = None
        self._executor: KubernetesExecutor | None = None
        self._pods: dict[str, list[Pod]] = {}
        self._opening = threading.RLock()
        # Two cells that each had some of their pods could wait for each other for ever.
        self._placing_several = threading.Lock()
        self._filling_claim = threading.Lock()
        self._filled: set[object] = set()

    @property
    def max_jobs(self) -> int:
        return self._options.max_jobs

    @property
    def cluster(self) -> Cluster:
        with self._opening:
            if self._cluster is None:
                if not find_spec("kubernetes"):
                    fix = f"install {DISTRIBUTION}[kubernetes]"
                    raise UnavailableError("Kubernetes' client is absent", fix, cause="kubernetes")
                # Only now, as importing the client takes a second.
                from matrixkit.backends.kubernetes.cluster import Cluster

                self._cluster = Cluster(self._options, self._context)
            return self._cluster

    def resolve(self, settings: Settings, count: DeviceCount | None = None) -> Resources:
        count = count or settings.devices
        required = tuple(f"exclusive/{self.name}/{name}" for name in settings.exclusive)
        return Resources(count=1 if count == "all" else count, required=required)

    def facts(self, settings: Settings) -> dict[str, str]:
        return {}

    def executor(self, *, containers: bool) -> KubernetesExecutor:
        with self._opening:
            if self._executor is None:
                cluster = self.cluster
                self._require_registry()
                from matrixkit.backends.kubernetes.executor import KubernetesExecutor

                self._executor = KubernetesExecutor(cluster, self.hub_cache, self._pods)
            return self._executor

    def _require_registry(self) -> None:
        if not self._context.registry:
            problem = "pods get their snapshots from a registry, and the config names none"
            fix = "add registry: HOST/NAME at the top level, or set the variable that it names"
            raise UnavailableError(problem, fix, cause="pull")

    @contextmanager
    def attach(
        self,
        allocation: Allocation,
        settings: Settings,
        time_limit: float | None,
        waiting: Callable[[str], None],
    ) -> Iterator[AttachedDevices]:
        """Create a Job, and wait until its pods run. A set-up step runs here, and needs none."""
        if allocation.snapshot is None:
            with super().attach(allocation, settings, time_limit, waiting) as attached:
                yield attached
            return
        image = self.executor(containers=True).pushed(allocation.snapshot)
        job = partial(self._job, allocation.name, image, waiting)
        self._fill_claim(job, settings)
        count = allocation.resources.count if manifest.resource_of(settings) else 0
        with job(settings, count) as pods:
            parallel_map(pods, lambda pod: self.hub_cache.copy_models(pod, settings))
            self._pods[allocation.name] = pods
            try:
                yield _attached(allocation, settings, pods, count)
            finally:
                del self._pods[allocation.name]

    def _fill_claim(
        self, job: Callable[..., AbstractContextManager[list[Pod]]], settings: Settings
    ) -> None:
        """Copy the cell's models to a shared cache, through a pod that holds no device."""
        assert settings.kubernetes
        wanted = (settings.kubernetes.hub_cache, settings.models)
        if not all(wanted):
            return
        with self._filling_claim:
            if wanted not in self._filled:
                with job(structs.replace(settings, nodes=1), 0) as (pod,):
                    self.hub_cache.copy_models(pod, settings)
                self._filled.add(wanted)

    @contextmanager
    def _job(
        self,
        cell_id: str,
        image: str,
        waiting: Callable[[str], None],
        settings: Settings,
        count: int,
    ) -> Iterator[list[Pod]]:
        from matrixkit.backends.kubernetes.placement import Placement

        cluster = self.cluster
        name = f"matrixkit-{cluster.session}-{next(_job_numbers)}"
        labels = {manifest.LABEL: self._context.run_id, manifest.SESSION: cluster.session}
        placement = Placement(cluster, name, settings, waiting)
        try:
            with self._turn_to_be_placed(settings):
                cluster.create(manifest.job(name, labels, cell_id, settings, image, count))
                pods = placement.wait()
            yield pods
        finally:
            for pod in placement.pods.values():
                pod.released.set()
            cluster.delete(name)

    @contextmanager
    def _turn_to_be_placed(self, settings: Settings) -> Iterator[None]:
        assert settings.kubernetes
        # A queue admits all of a Job's pods or none.
        if settings.nodes == 1 or settings.kubernetes.queue:
            yield
            return
        with holding(self._placing_several, self._context.cancel):
            yield

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Say whether cells could run. Nothing is created."""
        try:
            api = self.cluster.api
            needed = [(verb, kind) for kind, verbs in PERMISSIONS.items() for verb in verbs]
            denied = [f"{verb} {kind}" for verb, kind in needed if not api.allows(verb, kind)]
            self._require_registry()
            left = [] if denied else list(self.cluster.remove_dead_runs_jobs(dry_run=True))
        except MachineError as error:
            return [Diagnostic.from_error("machine", error)]
        where = f"the namespace {api.namespace} at {api.address}"
        if denied:
            from matrixkit.backends.kubernetes.api import ROLE_FIX

            text = f"in {where}, this account may not {', '.join(denied)}"
            return [Diagnostic("machine", text, State.BROKEN, ROLE_FIX)]
        found = [
            Diagnostic("leftovers", job, State.WARNING, "run 'matrixkit clean'") for job in left
        ]
        return [Diagnostic("machine", f"Jobs may run in {where}"), *found]

    def close(self) -> None:
        super().close()
        if self._cluster:
            self._cluster.close()


def _attached(
    allocation: Allocation, settings: Settings, pods: list[Pod], count: int
) -> AttachedDevices:
    """The cluster does not say which devices a pod got, so they are only numbered."""
    pool = settings.pool
    devices = tuple(Device(pool=pool, id=str(number)) for number in range(count * len(pods)))
    attachment = Attachment()
    env = {"MATRIXKIT_DEVICES": str(allocation.resources.count)}
    port = Master().port
    # On a node's network, the workers of two cells could join each other's rendezvous.
    if settings.has_nodes and pods[0].latest["spec"].get("hostNetwork"):
        port = secrets.choice(_PORTS_ON_A_NODE)
        env["MASTER_PORT"] = str(port)
    if len(pods) > 1:
        master = (pods[0].latest["status"]["podIP"], port)
        attachment = PerWorkerAttachment(workers=(attachment,) * len(pods), master=master)
    lines = [f"pod {pod.name} on {pod.latest['spec']['nodeName']}" for pod in pods]
    return AttachedDevices(devices, env, attachment, lambda: "\n".join(lines))
