"""The connection to our program on one node of a batch job."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from matrixkit.agent.link import Link
from matrixkit.agent.rpc import Client
from matrixkit.agent.threads import in_thread
from matrixkit.backends.slurm.file_transport import WINDOW, FileTransport
from matrixkit.backends.slurm.node.request import NodeInfo
from matrixkit.executors.running import file_errors
from matrixkit.model.errors import StoppedError

# How long a job gets to end its work once the run is cancelled, and otherwise to leave.
_CANCEL_SECONDS = 3.0
_CLOSE_SECONDS = 10.0


class NodeLink:
    # Once `introduce` has returned.
    info: NodeInfo

    def __init__(
        self,
        folder: Path,
        cancel: threading.Event,
        check_job: Callable[[bool], None],
        note: Callable[[str], None],
    ) -> None:
        """`check_job` is told whether the link has ended, and raises once the job is lost."""
        self._cancel = cancel
        self._check_job = check_job
        self._is_closing = False
        self._give_up_at = math.inf
        transport = FileTransport(folder, on_node=False)
        self._link = Link(window=WINDOW, heartbeats=False)
        self._link.attach(transport.wire)
        # Ends when the node has left in good order, or with the error that says why it is lost.
        self._exchanging = in_thread(lambda: self._exchange(transport))
        self.rpc = Client(
            self._link, self._await_loss, lambda text: note(f"{text} (on {self.info.name})")
        )

    def introduce(self) -> NodeInfo:
        info: NodeInfo = self.rpc.call("node.info")
        self.info = info
        return info

    def close(self) -> bool:
        """Ask the node's program to leave. Returns whether it has."""
        self._is_closing = True
        self._give_up_at = min(self._give_up_at, time.monotonic() + _CLOSE_SECONDS)
        self._link.close()
        return self._exchanging.exception() is None

    def _exchange(self, transport: FileTransport) -> None:
        """Carry the link's bytes until the node has left. When this ends, so does every call."""
        with closing(self._link), closing(transport), file_errors():
            while not (self._is_closing and transport.has_received_all):
                if self._cancel.is_set():
                    self._give_up_at = min(self._give_up_at, time.monotonic() + _CANCEL_SECONDS)
                if time.monotonic() > self._give_up_at:
                    raise StoppedError
                # A job's last output is passed on before its loss is.
                if not transport.exchange() and not self._is_closing:
                    self._check_job(transport.is_closed or transport.has_received_all)

    def _await_loss(self) -> BaseException:
        """Give up on a node that left a call without a response, and wait to hear why it did."""
        self._link.close()
        return self._exchanging.exception() or StoppedError()
