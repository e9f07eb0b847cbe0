"""One run's Jobs in one namespace. Three watches follow them all, so no cell polls."""

from __future__ import annotations

import secrets
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from matrixkit.agent.identity import has_died_here
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.kubernetes.api import Api, ApiError, Object, patiently
from matrixkit.backends.kubernetes.manifest import LABEL, OWNER, SESSION
from matrixkit.backends.protocol import BackendContext
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Kubernetes

# How long the end of a run waits for its pods to go.
_CLOSING_SECONDS, _CANCELLED_CLOSING_SECONDS = 8.0, 3.0


class Cluster:
    def __init__(self, options: Kubernetes, context: BackendContext) -> None:
        self.context = context
        self.session = secrets.token_hex(5)
        scratch = tempfile.mkdtemp(prefix="matrixkit-kubernetes-")
        # A pod that has started ends by itself. One that still waits would not.
        words = (options.context or "", options.namespace or "", scratch, self.session)
        # With our own path: -m would put the project's modules before the standard library.
        program = (
            f"import sys; sys.path[:] = {sys.path!a}; "
            "from matrixkit.backends.kubernetes.cleanup import main; main(*sys.argv[1:])"
        )
        cleanup = [sys.executable, "-c", program, *words]
        self._watchdog = Watchdog(cleanup, retry_pauses=(5, 15, 30, 60), remove_after=[scratch])
        self._closed = threading.Event()
        try:
            self.api = Api(options.context, options.namespace, scratch)
        except MachineError:
            self._dismiss_watchdog()
            raise
        # Guards what follows, and is notified of every change.
        self.changed = threading.Condition()
        # By kind and name, as last seen. One that has gone stays, as `isGone`, until its Job ends.
        self.seen: dict[str, dict[str, Object]] = {"jobs": {}, "pods": {}, "events": {}}
        # The Jobs that may exist, and those of them whose pods all run.
        self._created: set[str] = set()
        self.running: set[str] = set()
        self._is_watching = False

    def create(self, job: Object) -> None:
        name = job["metadata"]["name"]
        with self.changed:
            self._created.add(name)
            self._start_watching()
        try:
            create = partial(self.api.create, "jobs", job, fieldValidation="Strict")
            patiently(create, self.context.cancel)
        except ApiError as error:
            # An earlier try got through, though its answer did not.
            if error.status != 409:
                raise

    def delete(self, name: str) -> None:
        """If the API server is away, this goes on trying after it has returned."""
        with self.changed:
            self.running.discard(name)

        def delete() -> None:
            with suppress(ApiError):
                patiently(partial(self.api.delete_job, name), self._closed)
                with self.changed:
                    self._created.discard(name)
                    self._forget_gone()
                    self.changed.notify_all()

        threading.Thread(target=delete, daemon=True).start()

    def pods_of(self, job: str) -> list[Object]:
        with self.changed:
            return [pod for pod in self.seen["pods"].values() if _job_of(pod) == job]

    def warnings_about(self, job: str) -> list[Object]:
        """List the events that warn of the Job or its pods."""
        with self.changed:
            return [each for each in self.seen["events"].values() if _job_of(each) == job]

    def remove_dead_runs_jobs(self, *, dry_run: bool) -> Iterator[str]:
        for job in self.api.list("jobs", labelSelector=LABEL)["items"]:
            about = job["metadata"]
            if has_died_here(about.get("annotations", {}).get(OWNER, "")):
                if not dry_run:
                    self.api.delete_job(about["name"])
                yield f"Job {about['name']} of run {about['labels'][LABEL]}"

    def close(self) -> None:
        def all_are_gone() -> bool:
            return not self._created and all(
                pod.get("isGone") for pod in self.seen["pods"].values()
            )

        is_cancelled = self.context.cancel.is_set()
        with self.changed:
            seconds = _CANCELLED_CLOSING_SECONDS if is_cancelled else _CLOSING_SECONDS
            self.changed.wait_for(all_are_gone, seconds)
        self._closed.set()
        if not self._created:
            self._dismiss_watchdog()
            return
        self.context.note(
            f"warning: {self.api.address} has not confirmed that this run's Jobs are deleted; "
            "matrixkit goes on trying for some minutes, and so does 'matrixkit clean'"
        )
        self._watchdog.close(wait=0)

    def _dismiss_watchdog(self) -> None:
        self._watchdog.dismiss()
        self._watchdog.close(wait=1)

    def _start_watching(self) -> None:
        if self._is_watching:
            return
        self._is_watching = True
        ours = {"labelSelector": f"{SESSION}={self.session}"}
        # Events have no labels.
        queries = {"jobs": ours, "pods": ours, "events": {"fieldSelector": "type=Warning"}}
        for kind, query in queries.items():
            threading.Thread(target=self._watch, args=(kind, query), daemon=True).start()

    def _watch(self, kind: str, query: dict[str, str]) -> None:
        while not self._closed.is_set():
            with suppress(ApiError):
                listed = self.api.list(kind, **query)
                present = {each["metadata"]["name"] for each in listed["items"]}
                with self.changed:
                    gone = [each for name, each in self.seen[kind].items() if name not in present]
                self._note(kind, gone, is_gone=True)
                self._note(kind, listed["items"], is_gone=False)
                for event in self.api.watch(kind, listed["metadata"]["resourceVersion"], **query):
                    if event["type"] == "ERROR" or self._closed.is_set():
                        break
                    self._note(kind, [event["object"]], is_gone=event["type"] == "DELETED")
            self._closed.wait(1.0)

    def _note(self, kind: str, objects: list[Object], *, is_gone: bool) -> None:
        with self.changed:
            for each in objects:
                each["metadata"].pop("managedFields", None)
                if kind != "events" or _job_of(each) in self._created:
                    self.seen[kind][each["metadata"]["name"]] = {**each, "isGone": is_gone}
            self._forget_gone()
            self.changed.notify_all()

    def _forget_gone(self) -> None:
        for kind, objects in self.seen.items():
            for name, each in list(objects.items()):
                if _job_of(each) not in self._created and (each["isGone"] or kind == "events"):
                    del objects[name]


def _job_of(thing: Object) -> str:
    """Give the Job's name, for it, its pod or an event of either. Theirs start with it."""
    name: str = (thing.get("involvedObject") or thing["metadata"]).get("name", "")
    return "-".join(name.split("-")[:3])
