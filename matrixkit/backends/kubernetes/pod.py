"""One worker's pod: its heartbeat, commands in its containers, and whether it has been lost."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial

from matrixkit.agent.threads import in_thread
from matrixkit.backends.kubernetes.api import (
    PATIENCE_SECONDS,
    STDOUT,
    ApiError,
    Exec,
    Object,
    patiently,
)
from matrixkit.backends.kubernetes.cluster import Cluster
from matrixkit.backends.kubernetes.manifest import RELAY, relay_command
from matrixkit.model.errors import MachineError
from matrixkit.model.text import one_line

_HEARTBEAT_SECONDS = 4.0
# A stream that should speak every few seconds is dead after this long.
SILENT_SECONDS = 10.0
# How long news of a pod may take to follow the failure that it explains.
_NEWS_SECONDS = 3.0


def state_of(pod: Object, container: str) -> Object:
    """Return a mapping whose one key is `waiting`, `running` or `terminated`, or an empty one."""
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == container), {})


def loss_of(pod: Object) -> MachineError | None:
    """Say what has taken the pod away, if something has."""
    about, status = pod["metadata"], pod.get("status", {})
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    if conditions.get("DisruptionTarget", {}).get("status") == "True":
        status = conditions["DisruptionTarget"]
        how = "was preempted" if "Preemption" in status.get("reason", "") else "was evicted"
    elif status.get("phase") == "Failed" and status.get("reason"):
        how = "was evicted" if status["reason"] == "Evicted" else f"failed ({status['reason']})"
    elif pod["isGone"] or about.get("deletionTimestamp"):
        how, status = "was deleted", {}
    elif ended := state_of(pod, RELAY).get("terminated"):
        how, status = f"ended by itself ({ended.get('reason')})", ended
    else:
        return None
    problem = ": ".join(filter(None, [f"the pod {about['name']} {how}", status.get("message")]))
    return MachineError(one_line(problem, 500), "run it again", cause="preempted", transient=True)


class Pod:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.name = name
        self._cluster = cluster
        self.released = threading.Event()
        # How many jobs it has been given.
        self.starts = 0
        self._refusal: ApiError | None = None
        threading.Thread(target=self._beat, daemon=True).start()

    @property
    def latest(self) -> Object:
        gone = {"metadata": {"name": self.name}, "isGone": True}
        return self._cluster.seen["pods"].get(self.name, gone)

    @property
    def loss(self) -> MachineError | None:
        return self._refusal or loss_of(self.latest)

    def explain(self, error: MachineError) -> MachineError:
        """Return the pod's loss in place of an error that it has caused."""
        with self._cluster.changed:
            seconds = 0 if self._cluster.context.cancel.is_set() else _NEWS_SECONDS
            return self._cluster.changed.wait_for(lambda: self.loss, seconds) or error

    def execute(self, container: str, command: Sequence[str], *, tty: bool = False) -> Exec:
        """Start a command, through any outage that the pod can outlast."""
        try:
            return patiently(partial(self._connect, container, command, tty=tty), self.released)
        except ApiError as error:
            raise self.explain(error) from None

    def _connect(self, container: str, command: Sequence[str], *, tty: bool = False) -> Exec:
        if loss := self.loss:
            raise loss
        # The client gives this no time limit.
        connecting = in_thread(
            lambda: self._cluster.api.execute(self.name, container, command, tty=tty)
        )
        deadline = time.monotonic() + PATIENCE_SECONDS
        while wait([connecting], 0.1).not_done:
            if self.released.is_set() or self.loss or time.monotonic() > deadline:
                connecting.add_done_callback(_close_late_connection)
                raise ApiError(f"reach the pod {self.name}", "the API server does not answer")
        return connecting.result()

    def output_of(
        self, container: str, command: Sequence[str], given: Iterable[bytes] | None = None
    ) -> Iterator[bytes]:
        """Run a command, and yield what it prints. Raises MachineError unless it succeeds."""
        errors = b""
        with closing(self.execute(container, command)) as running:
            try:
                if given is not None:
                    running.send_all(given)
                for channel, data in running.frames():
                    if channel == STDOUT:
                        yield data
                    else:
                        errors = (errors + data)[-300:]
            except ApiError as error:
                raise self.explain(error) from None
        if running.exit_code == 127:
            problem = f"the image lacks a basic tool: {one_line(errors.decode(errors='replace'))}"
            raise MachineError(problem, "install tar and coreutils in it", cause="image")
        if running.exit_code:
            said = one_line(errors.decode(errors="replace")) or f"status {running.exit_code}"
            raise self.explain(MachineError(f"in the pod {self.name}: {said}", cause="kubernetes"))

    def run(
        self, container: str, command: Sequence[str], given: Iterable[bytes] | None = None
    ) -> bytes:
        return b"".join(self.output_of(container, command, given))

    def relay(self, *words: str, given: Iterable[bytes] | None = None) -> bytes:
        return self.run(RELAY, relay_command(*words), given)

    def _beat(self) -> None:
        while not self.released.is_set() and not self.loss:
            try:
                with closing(self._connect(RELAY, relay_command("heartbeats"))) as beats:
                    beats.allow_silence(SILENT_SECONDS)
                    beats.send(b"\n")
                    for _ in beats.frames():
                        if self.released.wait(_HEARTBEAT_SECONDS):
                            return
                        beats.send(b"\n")
            except MachineError as error:
                if isinstance(error, ApiError) and not error.transient:
                    self._refusal = error
            self.released.wait(0.5)


def _close_late_connection(connecting: Future[Exec]) -> None:
    if connecting.exception() is None:
        connecting.result().close()
