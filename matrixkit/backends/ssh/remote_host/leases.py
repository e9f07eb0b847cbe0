"""The SSH host's own ledger: the same one that a matrixkit run on the SSH host itself would use."""

from __future__ import annotations

import threading
from typing import cast

from matrixkit.agent.ledger import Update, View
from matrixkit.agent.rpc import Channel
from matrixkit.backends.lock_folder import lock_folder_fault, open_ledger


class LeaseService:
    def __init__(self, who: str) -> None:
        self._folder, self._ledger = open_ledger(who)
        self.alive = self._ledger.alive
        self._lock = threading.Lock()

    def exchange(self, update: Update) -> View:
        with self._lock:
            try:
                return self._ledger.exchange(update)
            except OSError as error:
                raise lock_folder_fault(error) from None

    def snapshots_in_use(self) -> set[str]:
        with self._lock:
            return self._ledger.snapshots_in_use()

    def is_locked(self, name: str) -> bool:
        return self._folder.is_locked(name)

    def lock(self, channel: Channel, name: str) -> None:
        """Say when the lock is ours. Keep it until the orchestrator closes the channel."""
        with self._folder.lock(name, cast(threading.Event, _Disconnected(channel))) as ours:
            if ours:
                channel.send(True)
                channel.receive()

    def close(self, *, work_has_ended: bool) -> None:
        with self._lock:
            if work_has_ended:
                self._ledger.release_all()
            self._ledger.close()


class _Disconnected:
    """Stands for an event that is set when the orchestrator closes the channel."""

    def __init__(self, channel: Channel) -> None:
        self.wait = channel.readable_within
