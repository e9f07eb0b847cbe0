"""Set-up runs on this machine's Docker engine. A cell's jobs run in the pods of its allocation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from matrixkit.backends.kubernetes import manifest
from matrixkit.backends.kubernetes.cluster import Cluster
from matrixkit.backends.kubernetes.hub_cache import PodHubCache
from matrixkit.backends.kubernetes.pod import Pod
from matrixkit.backends.kubernetes.sandbox import PodSandbox
from matrixkit.executors.docker import payload
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.executors.multi_node.executor import open_on_workers
from matrixkit.executors.outputs import pack, until_cancelled
from matrixkit.executors.protocol import (
    INPUTS_FOLDER,
    Garbage,
    Job,
    Sandbox,
    Slot,
    Snapshot,
    StartTask,
)


class KubernetesExecutor(DockerExecutor):
    def __init__(
        self, cluster: Cluster, hub_cache: PodHubCache, pods: Mapping[str, Sequence[Pod]]
    ) -> None:
        """`pods` has those of each allocation that is attached."""
        context = cluster.context
        super().__init__(context.root, context.run_id, note=context.note, registry=context.registry)
        self._cluster = cluster
        self._hub_cache = hub_cache
        self._pods = pods
        self._references: dict[str, str] = {}

    def push(self, snapshot: Snapshot, start: StartTask, limit: float | None) -> str:
        self._references[snapshot.id] = super().push(snapshot, start, limit)
        return self.pushed(snapshot)

    def pushed(self, snapshot: Snapshot) -> str:
        """Give the reference of a snapshot that has been pushed, as each is before its cells."""
        return self._references[snapshot.id]

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        removed = super().clean(what, dry_run=dry_run)
        if what == "dead_runs":
            retrying = self._cluster.context.with_retries
            removed += retrying(
                lambda: list(self._cluster.remove_dead_runs_jobs(dry_run=dry_run)), 2
            )
        return removed

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        with self._opening(slot, job) as sandbox:
            yield sandbox

    def _opening(self, slot: Slot, job: Job) -> AbstractContextManager[Sandbox]:
        pods = self._pods.get(job.allocation)
        if pods is None:
            return super().open(slot, job)
        job = self._with_plain_folders_for_caches(job)
        # Before any worker starts.
        for pod in pods:
            self._populate(pod, job)
        if len(pods) == 1:
            return self._open_in(pods[0], job)
        return open_on_workers(job, len(pods), lambda n, own: self._open_in(pods[n], own))

    def _populate(self, pod: Pod, job: Job) -> None:
        self._hub_cache.add_view(pod, job.host_inputs.hub_view)
        if job.needed_outputs:
            inputs = pack(job.needed_outputs, INPUTS_FOLDER, top=False)
            pod.relay("unpack_inputs", given=until_cancelled(inputs, self._cluster.context.cancel))
        if job.files is not None:
            workspace = job.settings.workspace[1:]
            source = job.files.archive(workspace, folders=[workspace])
            pod.run(manifest.CELL, ["tar", "-xof", "-", "-C", "/"], source)

    def _open_in(self, pod: Pod, job: Job) -> AbstractContextManager[Sandbox]:
        account = self.account(job)
        entrypoint = self.entrypoint(job)

        def program(job: Job, instead: Sequence[str]) -> bytes:
            # Every pod has a Hub cache, whether or not this machine does.
            host_inputs = replace(job.host_inputs, hub_cache=Path(payload.HUB_CACHE))
            return payload.for_job(
                replace(job, env={**account.added_env, **job.env}, host_inputs=host_inputs),
                account.image_env,
                caches={},
                host_folders=(),
                entrypoint=entrypoint,
                instead=instead,
                preamble=[manifest.SUPERVISOR_ENDING],
            )

        return closing(PodSandbox(pod, job, program))
