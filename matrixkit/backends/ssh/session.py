"""Sessions with an SSH host. Each is the life of one agent, however many connections it takes."""

from __future__ import annotations

import itertools
import logging
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from matrixkit.agent.link import Link
from matrixkit.agent.rpc import Channel, ChannelClosedError, Client
from matrixkit.agent.watchdog import Watchdog
from matrixkit.backends.lock_folder import user_and_process
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.ssh.connection import (
    LOGIN_SECONDS,
    AgentGoneError,
    Connection,
    agent_code,
    ssh_command,
)
from matrixkit.backends.ssh.inputs import InputSender
from matrixkit.backends.ssh.remote_host.agent import FOLDER_PREFIX, WANTED, HostInfo
from matrixkit.backends.ssh.remote_host.login import FOLDER_IS_LEFT
from matrixkit.executors.environment import usable_index
from matrixkit.executors.protocol import HostInputs, Job, StartTask, Task
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import Ssh
from matrixkit.model.text import counted, duration, file_name
from matrixkit.source.frozen import File, Files

_log = logging.getLogger(__name__)

# Both ends speak several times a second, so a connection that is silent for this long is dead.
_STALLED_SECONDS = 10.0
_LONGEST_PAUSE = 8.0

T = TypeVar("T")


class LostError(MachineError):
    """The agent is out of reach for good. Its work stops by itself, and its leases are void."""

    def __init__(self, problem: str) -> None:
        fix = "check the machine and its network; reconnect_timeout under ssh allows more time"
        super().__init__(problem, fix, cause="transport", transient=True)


class Session:
    def __init__(self, target: Ssh, context: BackendContext, predecessor: Session | None) -> None:
        self.target = target
        self._context = context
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
        self.rpc = Client(
            self.link, self.lost, lambda text: context.note(f"{text} (on {target.host})")
        )
        self.source = Mirroring(self.rpc, "source", target.host)
        self.tools = Mirroring(self.rpc, "tools", target.host)
        self.inputs = InputSender(self.rpc, target.host, context.cancel)
        self._connection_thread = threading.Thread(target=self._keep_connected, daemon=True)
        self._connection_thread.start()
        project = file_name(str(context.root))
        who = f"{user_and_process()} on {socket.gethostname()}"
        earlier = predecessor.folder if predecessor else None
        try:
            self.info: HostInfo = self.rpc.call(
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
        """Adapt them to the SSH host. Proxy, CA and index settings go along, but no Hub cache."""
        index = usable_index(ours.index, has_folder=lambda _: False, has_loopback=False)
        return replace(
            ours,
            hub_cache=self.info.hub_cache,
            hub_tokens=self.info.hub_tokens,
            index=index,
            is_from_elsewhere=True,
        )

    def close(self) -> None:
        """Stop the agent, and wait until it has cleaned up, unless it is out of reach."""
        self._closing.set()
        self.rpc.notify("agent.stop")
        self._connection_thread.join()

    def _keep_connected(self) -> None:
        host = self.target.host
        status = None
        try:
            while True:
                self._use_connection()
                if self._closing.is_set():
                    status = self._connection.exit_status(1)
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
            _log.debug("session ended: %s", self._loss)
            self.link.close()
            if status == 0:
                self._watchdog.dismiss()
            self._watchdog.close(wait=0.2)
        if status == FOLDER_IS_LEFT:
            self._context.note(
                f"warning: the agent on {host} could not clean up; {self.folder} is left there, "
                "and perhaps this run's containers; run 'matrixkit clean' later"
            )

    @property
    def _outage(self) -> str:
        return f"{self.target.host} was out of reach for {duration(self.target.reconnect_timeout)}"

    def _use_connection(self) -> None:
        stalled = min(_STALLED_SECONDS, self.target.reconnect_timeout / 2)
        dropped = self.link.attach(self._connection.wire)
        began = time.monotonic()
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
                left = self.target.reconnect_timeout - self.link.silence
                if left <= 0:
                    raise
            # Never more than half of what is left, so that a late recovery is still noticed.
            pause = min(0.25 * 2**tries, _LONGEST_PAUSE, left / 2)
            if self._closing.wait(max(0.2, pause)):
                raise StoppedError


class Sessions:
    """Opens a session when one is first needed, and again after one is lost."""

    def __init__(self, target: Ssh, context: BackendContext, retries: int) -> None:
        self._target = target
        self._context = context
        self.retries = retries
        self.latest: Session | None = None
        # By the name of each lease. A lease is good only in the session that granted it.
        self.granted_in: dict[str, Session] = {}
        self._failure: MachineError | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def live(self) -> Session | None:
        """The session that is open now, if any."""
        session = self.latest
        return None if session is None or session.is_lost else session

    def get(self) -> Session:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            session = self.live
            if session is not None:
                return session
            if self._closed or self._context.cancel.is_set():
                raise StoppedError
            work = partial(Session, self._target, self._context, self.latest)
            try:
                self.latest = self._context.with_retries(work, self.retries)
            except MachineError as error:
                # It has had its tries. The cells that follow fail at once.
                error.transient = False
                self._failure = error
                raise
            return self.latest

    def for_job(self, job: Job) -> Session:
        """Get the session for a job. Raises LostError if its lease is from an earlier one."""
        session = self.get()
        if self.granted_in.get(job.allocation, session) is not session:
            raise LostError(f"the connection to {self._target.host} was lost, and the lease too")
        return session

    def repeatable(self, work: Callable[[Session], T]) -> T:
        """Do work that is safe to repeat, and again in a new session if this one is lost."""
        try:
            return work(self.get())
        except LostError:
            return work(self.get())

    def service(self, name: str) -> Any:
        """Get a proxy for one of the agent's services. Its calls must be safe to repeat."""
        return _Service(self, name)

    def close(self) -> None:
        self._closed = True
        session = self.live
        if session is not None:
            session.close()


class _Service:
    def __init__(self, sessions: Sessions, name: str) -> None:
        self._sessions = sessions
        self._name = name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            return self._sessions.repeatable(
                lambda each: each.rpc.call(f"{self._name}.{method}", *arguments)
            )

        return call


class Mirroring:
    """Sends one of an agent's mirrors those of our files that it does not have yet."""

    def __init__(self, rpc: Client, mirror: str, host: str) -> None:
        self._rpc = rpc
        self._mirror = mirror
        self._host = host
        # By the digest of each set of files.
        self._locks: dict[str, threading.Lock] = {}
        self._sent: set[str] = set()

    def send(self, files: Files, start: StartTask | None = None) -> str:
        """Send the files once, and return their key there. With `start`, a transfer is shown."""
        with self._locks.setdefault(files.digest, threading.Lock()):
            if files.digest not in self._sent:
                self._transfer(files, start)
                self._sent.add(files.digest)
        return files.digest

    def _transfer(self, files: Files, start: StartTask | None) -> None:
        with ExitStack() as stack:
            listed = (files.digest, files.files, files.empty_folders)
            channel = stack.enter_context(self._rpc.stream(f"{self._mirror}.receive", *listed))
            by_digest = {file.digest: file for file in files.files}
            missing = [by_digest[each] for each in channel.receive()]
            task = None
            if missing and start:
                task = stack.enter_context(start(f"copy the source to {self._host}"))
            # If the SSH host stops listening, as when its disk is full, its answer says why.
            with suppress(ChannelClosedError):
                _send_contents(channel, files, missing, task)
            channel.receive()


def _send_contents(channel: Channel, files: Files, missing: list[File], task: Task | None) -> None:
    total = sum(file.size for file in missing)
    done = shown = 0
    for file in missing:
        for chunk in files.content(file):
            channel.send(chunk)
            done += len(chunk)
            if task and task.cancel.is_set():
                raise StoppedError
            if task and done - shown >= 1e6:
                shown = done
                task.progress(f"{done / 1e6:.0f} of {total / 1e6:.0f} MB")
        channel.send(b"")
    if task:
        task.log.note(f"sent {len(missing)} of {counted(len(files.files), 'file')}, {total} bytes")
