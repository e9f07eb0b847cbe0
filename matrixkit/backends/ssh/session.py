"""One agent on the SSH host, from its start to its end, however many connections that takes."""

from __future__ import annotations

import itertools
import secrets
import socket
import tempfile
import threading
import time
from dataclasses import replace

from matrixkit.agent.link import Link
from matrixkit.agent.rpc import Client
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.lock_folder import user_and_process
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.ssh.code import agent_code
from matrixkit.backends.ssh.connection import LOGIN_SECONDS, AgentGoneError, Connection, ssh_command
from matrixkit.backends.ssh.remote_host.agent import FOLDER_PREFIX, WANTED, HostInfo
from matrixkit.executors.defaults import usable_index
from matrixkit.executors.protocol import HostInputs
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Ssh
from matrixkit.model.text import duration, file_name

# Both ends speak several times a second, so a connection that is silent for this long is dead.
_STALLED_SECONDS = 10.0
_LONGEST_PAUSE = 8.0
_numbers = itertools.count(1)


class LostError(MachineError):
    """The agent is out of reach for good. Its work stops by itself, and its leases are void."""

    def __init__(self, problem: str) -> None:
        fix = "check the machine and its network; reconnect_timeout under ssh allows more time"
        super().__init__(problem, fix, cause="transport", transient=True)


class Session:
    def __init__(self, target: Ssh, context: BackendContext, predecessor: Session | None) -> None:
        self.target, self._context = target, context
        self.number = next(_numbers)
        self.folder = FOLDER_PREFIX + secrets.token_hex(12)
        self._loss: str | None = None
        self._closing = threading.Event()
        self._connection = Connection(target, self.folder, agent_code())
        self._connection.establish(LOGIN_SECONDS, context.cancel)
        # For this session's sockets. Not under TMPDIR, which may be too long for their names.
        self.scratch = tempfile.mkdtemp(prefix="matrixkit-ssh-", dir="/tmp")
        # The agent cannot tell a killed owner from a broken connection, and would wait for it.
        stop_agent = ssh_command(target, f"rm -f {self.folder}/{WANTED}", "ConnectTimeout=15")
        self._watchdog = Watchdog(stop_agent, remove_before=[self.scratch])
        self.link = Link()
        self.rpc = Client(self.link, self.lost)
        self._connection_thread = threading.Thread(target=self._keep_connected, daemon=True)
        self._connection_thread.start()
        project = file_name(str(context.root))
        who = f"{user_and_process()} on {socket.gethostname()}"
        earlier = predecessor.folder if predecessor else None
        try:
            self.facts: HostInfo = self.rpc.call(
                "agent.initialize", target.dir, project, who, earlier
            )
        except BaseException:
            self.close()
            raise

    @property
    def is_lost(self) -> bool:
        return self._loss is not None

    def lost(self) -> LostError:
        return LostError(self._loss or f"the agent on {self.target.host} gave no answer")

    def host_inputs(self, ours: HostInputs) -> HostInputs:
        """Proxy, CA, index and Hub settings go along, but the Hub cache is the SSH host's."""
        cache, tokens = self.facts.hub_cache, self.facts.hub_tokens
        index = usable_index(ours.index, has_folder=lambda _: False, has_loopback=False)
        return replace(
            ours,
            hub_cache=cache,
            hub_tokens=tokens,
            hub_view="",
            index=index,
            is_from_elsewhere=True,
        )

    def close(self) -> None:
        """Returns when the agent has cleared up and gone, or at once if it is out of reach."""
        self._closing.set()
        self.rpc.notify("agent.stop")
        self._connection_thread.join()

    def _keep_connected(self) -> None:
        host, left = self.target.host, False
        try:
            while True:
                self._use_connection()
                left = self._closing.is_set() and self._connection.ended_well_within(1)
                self._connection.close()
                if self._closing.is_set():
                    break
                self._context.note(f"the connection to {host} broke; reconnecting")
                self._reconnect()
        except AgentGoneError:
            self._loss = f"the work on {host} has ended: it restarted, or the agent was killed"
            if self.link.silence > self.target.reconnect_timeout:
                self._loss = f"{self._outage}, so its work there was stopped"
        except MachineError as error:
            self._loss = f"{self._outage}: {error.problem}"
        except StoppedError:
            pass
        finally:
            self._loss = self._loss or f"the connection to {host} was closed"
            self.link.close()
            if left:
                self._watchdog.dismiss()
            self._watchdog.close(wait=0.2)

    @property
    def _outage(self) -> str:
        return f"{self.target.host} was out of reach for {duration(self.target.reconnect_timeout)}"

    def _use_connection(self) -> None:
        stalled = min(_STALLED_SECONDS, self.target.reconnect_timeout / 2)
        dropped, began = self.link.attach(self._connection.wire), time.monotonic()
        while not dropped.wait(0.1):
            if min(self.link.silence, time.monotonic() - began) > stalled:
                return

    def _reconnect(self) -> None:
        for tries in itertools.count():
            left = self.target.reconnect_timeout - self.link.silence
            try:
                self._connection = Connection(self.target, self.folder)
                self._connection.establish(min(LOGIN_SECONDS / 2, max(2.0, left)), self._closing)
                return
            except MachineError:
                if (left := self.target.reconnect_timeout - self.link.silence) <= 0:
                    raise
            # Never more than half of what is left, so that a late recovery is still noticed.
            if self._closing.wait(max(0.2, min(0.25 * 2**tries, _LONGEST_PAUSE, left / 2))):
                raise StoppedError
