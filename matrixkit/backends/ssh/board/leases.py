"""The board's own ledger: the same one that a matrixkit run on the board itself would use."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, cast

from matrixkit.agent.granting import Request
from matrixkit.backends.lock_folder import lock_folder_fault, open_ledger
from matrixkit.backends.ssh.board.messages import Channel


class LeaseService:
    def __init__(self, who: str) -> None:
        self._folder, self._ledger = open_ledger(who)
        self.alive = self._ledger.alive
        self._granted: set[str] = set()
        self._lock = threading.Lock()

    def exchange(
        self,
        news: dict[str, Any],
        asking: tuple[Sequence[Request], list[str], set[str], set[str]] | None,
    ) -> dict[str, Any]:
        """Apply all that has happened since the last exchange, then take a turn if asked to."""
        ledger, lease = self._ledger, None
        with self._lock:
            for name, new_name in news["withheld"]:
                ledger.withhold(name, new_name)
                self._granted.add(new_name)
            for name in news["released"]:
                ledger.release(name)
                self._granted.discard(name)
            for snapshot_id in news["using"]:
                ledger.use_snapshot(snapshot_id)
            if news["containers"]:
                ledger.expect_containers()
            ledger.swept(news["swept"])
            ledger.swept(news["unanswered"], answered=False)
            try:
                if asking is None:
                    ledger.publish()
                else:
                    requests, queueing, ports, unready = asking
                    lease = ledger.turn(
                        requests, queueing=queueing, with_port=ports, unready=unready
                    )
            except OSError as error:
                raise lock_folder_fault(error) from None
            if lease:
                self._granted.add(lease.name)
            return {
                "lease": lease,
                "holders": {*ledger.holders, *(lease.resources if lease else ())},
                "others": ledger.others,
                "withheld": ledger.withheld,
                "unswept": set(ledger.unswept),
                "hindrance": ledger.hindrance,
            }

    def snapshots_in_use(self) -> set[str]:
        with self._lock:
            return self._ledger.snapshots_in_use()

    def is_locked(self, name: str) -> bool:
        return self._folder.is_locked(name)

    def turn(self, channel: Channel, name: str) -> None:
        """Say when the turn has come, and keep it until the orchestrator hangs up."""
        with self._folder.turn(name, cast(threading.Event, _HungUp(channel))) as ours:
            if ours:
                channel.send(True)
                channel.receive()

    def close(self, *, work_has_ended: bool) -> None:
        with self._lock:
            for name in self._granted if work_has_ended else ():
                self._ledger.release(name)
            self._ledger.close()


class _HungUp:
    def __init__(self, channel: Channel) -> None:
        self.wait = channel.stirs_within
