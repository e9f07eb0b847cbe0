"""The session with an SSH host: opened when first needed, and again after one is lost."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.ssh.session import LostError, Session
from matrixkit.executors.protocol import Job
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Ssh

T = TypeVar("T")


class Sessions:
    def __init__(self, target: Ssh, context: BackendContext, retries: int) -> None:
        self._target, self._context, self._retries = target, context, retries
        self.latest: Session | None = None
        # By the name of each lease. A lease is good only in the session that granted it.
        self.granted_in: dict[str, Session] = {}
        self._failure: MachineError | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def live(self) -> Session | None:
        """Without waiting for one."""
        session = self.latest
        return None if session is None or session.is_lost else session

    def get(self) -> Session:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            if (session := self.live) is not None:
                return session
            if self._closed or self._context.cancel.is_set():
                raise StoppedError
            work = partial(Session, self._target, self._context, self.latest)
            try:
                self.latest = session = self._context.with_retries(work, self._retries)
            except MachineError as error:
                # It has had its tries. The cells that follow fail at once.
                error.transient, self._failure = False, error
                raise
            return session

    def for_job(self, job: Job) -> Session:
        """Get the session for a job. Raises LostError if its lease is from an earlier one."""
        session = self.get()
        if self.granted_in.get(job.allocation, session) is not session:
            raise LostError(f"the connection to {self._target.host} was lost, and the lease too")
        return session

    def repeatable(self, work: Callable[[Session], T]) -> T:
        """For work that may be done again, in the next session, if this one is lost."""
        try:
            return work(self.get())
        except LostError:
            return work(self.get())

    def service(self, name: str) -> Any:
        """An object whose methods are those of the agent's service, for repeatable calls."""
        return _Service(self, name)

    def close(self) -> None:
        self._closed = True
        if (session := self.live) is not None:
            session.close()


class _Service:
    def __init__(self, sessions: Sessions, name: str) -> None:
        self._sessions, self._name = sessions, name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            return self._sessions.repeatable(
                lambda each: each.rpc.call(f"{self._name}.{method}", *arguments)
            )

        return call
