"""Waiting for a Job's pods to run, and saying why they do not."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from matrixkit.backends.kubernetes.api import PATIENCE_SECONDS, Object
from matrixkit.backends.kubernetes.cluster import Cluster
from matrixkit.backends.kubernetes.manifest import CELL, RELAY
from matrixkit.backends.kubernetes.pod import Pod, loss_of, state_of
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Settings
from matrixkit.model.text import duration, one_line

_INDEX = "batch.kubernetes.io/job-completion-index"
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_LASTING_PULL_FAILURE = re.compile(r"denied|unauthorized|forbidden|not found|40[134]|invalid", re.I)
_PULL_FIX = (
    "let the nodes reach the registry; for a login, name imagePullSecrets under kubernetes.pod"
)
_WAIT_FIX = "ask for less, or raise busy_timeout; with a queue, the wait has no limit"


@dataclass
class Placement:
    cluster: Cluster
    job: str
    settings: Settings
    waiting: Callable[[str], None]
    # By worker. Each has its heartbeat from the moment that it needs one.
    pods: dict[int, Pod] = field(default_factory=dict)

    def wait(self) -> list[Pod]:
        """Return the workers' pods, once all run. Raises StoppedError or MachineError."""
        cluster, settings = self.cluster, self.settings
        told = ""
        unplaced_since = starting_since = created = time.monotonic()
        with cluster.changed:
            while not self._all_run():
                if cluster.context.cancel.is_set():
                    raise StoppedError
                now = time.monotonic()
                job = cluster.seen["jobs"].get(self.job)
                if job is None and now - created > PATIENCE_SECONDS:
                    problem = f"no news came of the Job {self.job}"
                    raise MachineError(
                        problem, "run 'matrixkit doctor'", cause="kubernetes", transient=True
                    )
                is_queued = bool(job and job["spec"].get("suspend"))
                obstacle = self._obstacle()
                # Behind this run's own cells, or in a queue, its turn will come.
                if is_queued or cluster.running or not obstacle:
                    unplaced_since = now
                if is_queued or obstacle:
                    starting_since = now
                reason = self._queue_reason() if is_queued else obstacle or self._startup_reason()
                if reason and reason != told:
                    self.waiting(told := reason)
                self._limit(now - unplaced_since, settings.busy_timeout, reason, _WAIT_FIX)
                self._limit(
                    now - starting_since, settings.setup_timeout, reason, "raise setup_timeout"
                )
                cluster.changed.wait(0.25)
            cluster.running.add(self.job)
        return [self.pods[worker] for worker in range(settings.nodes)]

    def _limit(self, waited: float, limit: float | None, reason: str, fix: str) -> None:
        if limit is not None and waited > limit:
            problem = f"waited {duration(limit)} {reason or 'for its pod to start'}"
            raise MachineError(problem, fix, cause="kubernetes")

    def _all_run(self) -> bool:
        """Raises MachineError if they never will."""
        running = 0
        for pod in self.cluster.pods_of(self.job):
            _raise_if_broken(pod)
            worker = int(pod["metadata"]["annotations"][_INDEX])
            if "running" in state_of(pod, RELAY):
                if worker not in self.pods:
                    self.pods[worker] = Pod(self.cluster, pod["metadata"]["name"])
                running += "running" in state_of(pod, CELL) and "podIP" in pod["status"]
        if self.cluster.seen["jobs"].get(self.job, {}).get("isGone"):
            problem = f"the Job {self.job} was deleted"
            raise MachineError(problem, "run it again", cause="preempted", transient=True)
        return running == self.settings.nodes

    def _queue_reason(self) -> str:
        assert self.settings.kubernetes
        return f"for the queue {self.settings.kubernetes.queue or ''} to admit the Job {self.job}"

    def _obstacle(self) -> str:
        """Say why a pod has no node, or does not exist."""
        pods = self.cluster.pods_of(self.job)
        for pod in pods:
            for each in pod.get("status", {}).get("conditions", ()):
                if each["type"] == "PodScheduled" and each["status"] == "False":
                    said = each.get("message", "").partition(" preemption:")[0]
                    return f"for a node: {one_line(said, 400)}"
        refusal = self._latest_warning("FailedCreate") if len(pods) < self.settings.nodes else ""
        # A quota frees itself as other pods end. No other refusal does.
        if refusal and "exceeded quota" not in refusal:
            fix = "correct the settings under kubernetes"
            raise MachineError(f"the cluster refuses its pod: {refusal}", fix, cause="kubernetes")
        if refusal:
            return f"for room in the quota: {refusal}"
        has_started = any("running" in state_of(pod, CELL) for pod in pods)
        unmounted = self._latest_warning("FailedMount", "FailedAttachVolume")
        return f"for a volume: {unmounted}" if unmounted and not has_started else ""

    def _startup_reason(self) -> str:
        warning = self._latest_warning()
        return f"for its pod to start: {warning}" if warning else ""

    def _latest_warning(self, *reasons: str) -> str:
        found = [
            one_line(event.get("message", ""), 400)
            for event in self.cluster.warnings_about(self.job)
            if event.get("reason") in reasons
            or not (reasons or event.get("reason") == "FailedScheduling")
        ]
        return found[-1] if found else ""


def _raise_if_broken(pod: Object) -> None:
    name = pod["metadata"]["name"]
    for container in (CELL, RELAY):
        state = state_of(pod, container)
        about = state.get("waiting") or state.get("terminated") or {}
        reason, said = about.get("reason", ""), one_line(about.get("message", ""), 500)
        if reason in _PULL_FAILURES:
            problem = f"the pod {name} cannot pull its image: {said}"
            transient = not _LASTING_PULL_FAILURE.search(said.rpartition("sha256:")[2][64:])
            raise MachineError(problem, _PULL_FIX, cause="pull", transient=transient)
        has_failed = reason.endswith("Error") and not pod["metadata"].get("deletionTimestamp")
        if has_failed and not pod["status"].get("reason"):
            problem = f"the pod {name} cannot start: {said or f'its {container} container exited'}"
            fix = "check kubernetes.pod, and that the image has coreutils and suits the node"
            raise MachineError(problem, fix, cause="kubernetes")
    if loss := loss_of(pod):
        raise loss
