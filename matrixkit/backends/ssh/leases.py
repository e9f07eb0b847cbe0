"""The remote host's ledger. It is asked in the background, so that the scheduler never waits."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from matrixkit.agent.granting import Lease
from matrixkit.agent.ledger import Update, View
from matrixkit.backends.ssh.session import LostError, Session, Sessions
from matrixkit.model.errors import MachineError, StoppedError

# How often the same question is asked again.
_POLL_SECONDS = 0.2


class RemoteLedger:
    def __init__(self, sessions: Sessions, wake: Callable[[], None]) -> None:
        self._sessions = sessions
        self._wake = wake
        self._lock = threading.Lock()
        # What to send next, and what was sent last, less its releases.
        self._pending = Update()
        self._sent = Update()
        self._is_busy = False
        self._answered_at = 0.0
        # What the last answer brought. The lease and the error are passed on once.
        self._view = View()
        self._granted: tuple[Lease, Session] | None = None
        self._error: MachineError | None = None

    def exchange(self, update: Update) -> View:
        """As `Ledger.exchange`, but returns the answer to an earlier update."""
        with self._lock:
            self._pending = replace(
                update,
                withheld=self._pending.withheld + update.withheld,
                released=self._pending.released + update.released,
            )
            if self._error is not None:
                error = self._error
                self._error = None
                raise error
            if lease := self._take_granted():
                return replace(self._view, granted=lease)
            # A request that needs a withheld device is not sent, but waits for news all the same.
            is_waiting = update.requests or self._view.withheld
            is_due = is_waiting and time.monotonic() - self._answered_at > _POLL_SECONDS
            if is_due or self._pending != self._sent:
                self._send()
            return self._view

    def _take_granted(self) -> Lease | None:
        """Accept the lease that has arrived, or give it back if it is no longer wanted."""
        if self._granted is None:
            return None
        lease, session = self._granted
        self._granted = None
        pending = self._pending
        is_asked_for = any(request.name == lease.name for request in pending.requests)
        if is_asked_for and lease.name not in pending.released and not session.is_lost:
            self._sessions.granted_in[lease.name] = session
            return lease
        self._pending = replace(pending, released=(*pending.released, lease.name))
        return None

    def _send(self) -> None:
        """Start an exchange. One at a time keeps releases and requests in their order."""
        if self._is_busy:
            return
        update = self._pending
        self._pending = self._sent = replace(update, withheld=(), released=())
        self._is_busy = True
        threading.Thread(target=self._call, args=(update,), daemon=True).start()

    def _call(self, update: Update) -> None:
        view = self._view
        granted = None
        failure = None
        try:
            # Only a request is worth a new session: a lost one took its leases with it.
            session = self._sessions.get() if update.requests else self._sessions.live
            if session is not None:
                view = session.rpc.call("leases.exchange", update)
                granted = (view.granted, session) if view.granted else None
        except (LostError, StoppedError):
            pass
        except MachineError as error:
            failure = error
        finally:
            self._finish(replace(view, granted=None), granted, failure)

    def _finish(
        self, view: View, granted: tuple[Lease, Session] | None, error: MachineError | None
    ) -> None:
        with self._lock:
            self._view = view
            self._granted = granted
            self._error = error
            self._is_busy = False
            self._answered_at = time.monotonic()
            if not self._pending.requests:
                # The scheduler may have polled for the last time, so what is left goes now.
                self._take_granted()
                if self._pending != self._sent:
                    self._send()
            has_news = self._granted or self._pending != self._sent
        if has_news:
            self._wake()
