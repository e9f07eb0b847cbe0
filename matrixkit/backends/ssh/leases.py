"""The board's ledger as the scheduler sees it: asked in the background, so that it never waits."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from matrixkit.agent.granting import Lease, Request
from matrixkit.backends.ssh.session import LostError, Session
from matrixkit.backends.ssh.sessions import Sessions
from matrixkit.model.errors import MachineError, StoppedError

_Asking = tuple[list[Request], list[str], set[str], set[str]]
_NOTHING: _Asking = ([], [], set(), set())
# How often the same question is asked again.
_POLL_SECONDS = 0.2


class BoardLeases:
    def __init__(self, sessions: Sessions, wake: Callable[[], None]) -> None:
        self._sessions, self._wake = sessions, wake
        self.holders: set[str] = set()
        self.others: dict[str, str] = {}
        self.withheld: dict[str, str] = {}
        self.unswept: set[str] = set()
        self.hindrance: str | None = None
        # The session of the lease that `turn` returned last.
        self.alive = 0
        self._released: list[str] = []
        self._to_withhold: list[tuple[str, str]] = []
        self._swept: set[str] = set()
        self._unanswered: set[str] = set()
        self._using: set[str] = set()
        self._containers = False
        self._asked, self._asked_at, self._has_news = _NOTHING, 0.0, False
        self._busy = self._must_publish = False
        # What the last exchange brought, until `turn` has passed it on.
        self._granted: tuple[Lease, Session] | None = None
        self._error: MachineError | None = None
        self._lock = threading.RLock()

    def turn(
        self,
        requests: Sequence[Request],
        *,
        queueing: Collection[str] = (),
        with_port: Collection[str] = (),
        unready: Collection[str] = (),
    ) -> Lease | None:
        with self._lock:
            if (error := self._error) is not None:
                self._error = None
                raise error
            if self._granted is not None:
                (lease, session), self._granted = self._granted, None
                if not session.is_lost and any(each.name == lease.name for each in requests):
                    self.alive = session.number
                    return lease
                self.release(lease.name)
            asking = (list(requests), list(queueing), set(with_port), set(unready))
            due = requests and time.monotonic() - self._asked_at > _POLL_SECONDS
            if due or self._has_news or asking != self._asked:
                self._begin(asking)
        return None

    def release(self, name: str) -> None:
        with self._lock:
            if self._granted is not None and self._granted[0].name == name:
                self._granted = None
            self._released.append(name)
            self._has_news = True

    def withhold(self, name: str, new_name: str) -> None:
        with self._lock:
            self._to_withhold.append((name, new_name))
            self._has_news = True

    def expect_containers(self) -> None:
        self._containers = True

    def swept(self, runs: Collection[str], *, answered: bool = True) -> None:
        with self._lock:
            known = self._swept if answered else self._unanswered
            self._has_news |= not known.issuperset(runs)
            known.update(runs)

    def use_snapshot(self, snapshot_id: str) -> None:
        with self._lock:
            self._has_news |= snapshot_id not in self._using
            self._using.add(snapshot_id)

    def publish(self) -> None:
        with self._lock:
            self._must_publish = True
            self._begin(None)

    def snapshots_in_use(self) -> set[str]:
        theirs: set[str] = self._sessions.service("leases").snapshots_in_use()
        return theirs | self._using

    def _begin(self, asking: _Asking | None) -> None:
        """One exchange at a time keeps releases and requests in their order."""
        if self._busy:
            return
        news = {
            "withheld": self._to_withhold,
            "released": self._released,
            "swept": set(self._swept),
            "unanswered": set(self._unanswered),
            "using": set(self._using),
            "containers": self._containers,
        }
        self._to_withhold = []
        self._released, self._has_news, self._must_publish = [], False, False
        self._busy, self._asked = True, asking or _NOTHING
        threading.Thread(target=self._exchange, args=(news, asking), daemon=True).start()

    def _exchange(self, news: dict[str, Any], asking: _Asking | None) -> None:
        try:
            # Only a request is worth a new session: a lost one took its leases with it.
            session = self._sessions.get() if asking and asking[0] else self._sessions.live
            if session is not None:
                self._take(session.call("leases", "exchange", news, asking), session)
        except (LostError, StoppedError):
            pass
        except MachineError as error:
            self._error = error
        finally:
            with self._lock:
                self._busy, self._asked_at = False, time.monotonic()
                if self._must_publish:
                    self._begin(None)
            if self._granted or self._has_news:
                self._wake()

    def _take(self, answer: dict[str, Any], session: Session) -> None:
        with self._lock:
            self.holders, self.others = answer["holders"], answer["others"]
            self.withheld = answer["withheld"]
            self.unswept, self.hindrance = answer["unswept"], answer["hindrance"]
            # One that was withdrawn meanwhile is given back by the next exchange.
            if (lease := answer["lease"]) and lease.name not in self._released:
                self._granted = (lease, session)
