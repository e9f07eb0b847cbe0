"""The one process that serves a run on the SSH host. It outlives connections, but not its owner."""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from matrixkit.agent.identity import is_provably_dead, own_identity
from matrixkit.agent.ledger import Update, View
from matrixkit.agent.link import Link
from matrixkit.agent.locks import try_lock
from matrixkit.agent.rpc import Channel, Server, register_dataclass
from matrixkit.agent.system import System
from matrixkit.backends import hub_cache
from matrixkit.backends.lock_folder import lock_folder_fault, open_ledger
from matrixkit.backends.remote.hub_server import HubServer
from matrixkit.backends.remote.server import SandboxServer
from matrixkit.backends.ssh.remote_host.engine import EngineService
from matrixkit.backends.ssh.remote_host.host import LAST_USED, HostService
from matrixkit.backends.ssh.remote_host.inputs import InputsService
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.executors.host import trees
from matrixkit.model.errors import MachineError

FOLDER_PREFIX = "/tmp/matrixkit-agent-"
# The agent stays for as long as this file in its folder does.
WANTED = "wanted"
# The purpose of a channel that carries the Docker engine's own protocol.
ENGINE = "engine"
# Jobs end within seconds, unless they are stuck in a driver.
_ENDING_SECONDS = 30.0
_TICK = 0.1
_SYSTEM_CALLS = ("absent", "facts", "glob", "has_program", "pci_functions", "run", "variable")


@register_dataclass
@dataclass(frozen=True)
class HostInfo:
    cpus: int
    home: str
    # The agent's, as `agent.identity` has it.
    identity: str
    python: tuple[int, int]
    hub_cache: Path | None
    hub_tokens: tuple[str, ...]


class Agent:
    def __init__(self, folder: str, lock: int) -> None:
        self._folder = Path(folder)
        self._lock = lock
        self._stopping = False
        self._server = Server()
        self._server.expose("agent", self, calls=("initialize", "is_dead", "stop"))
        # From `initialize` on.
        self._engine: EngineService | None = None
        self._leases: LeaseService | None = None
        self._source: Mirror | None = None
        self._inputs: InputsService | None = None
        (self._folder / WANTED).touch()

    def serve(self, listener: socket.socket, reconnect_timeout: float) -> None:
        threading.excepthook = self._server.keep_crash
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self.stop())
        link = Link(self._accept)
        # The link gets a copy, so that the last login ends only when this process does.
        login = None
        try:
            while not self._stopping and link.silence < reconnect_timeout and self._is_wanted():
                if select.select([listener], [], [], _TICK)[0]:
                    if login is not None:
                        login.close()
                    login = listener.accept()[0]
                    link.attach(login.dup())
        finally:
            listener.close()
            link.close()
            self._shut_down()
            os._exit(0)

    def initialize(self, folder: str, project: str, who: str, predecessor: str | None) -> HostInfo:
        """Open the services, and describe this machine."""
        if predecessor is not None:
            _stop_agent(Path(predecessor))
        _remove_dead_agents(self._server.note)
        home = os.path.expanduser("~")
        shared = Path(home, os.path.expanduser(folder))
        try:
            (shared / project).mkdir(0o700, parents=True, exist_ok=True)
            (shared / project / LAST_USED).touch()
            source = Mirror(shared / project / "source")
            tools = Mirror(shared / "tools")
            self._inputs = InputsService(shared / project)
        except OSError as error:
            raise MachineError(
                f"cannot keep files in {shared} on {socket.gethostname()}: {error.strerror}",
                "name a folder that this user can write, with dir under ssh",
                cause="host",
            ) from None
        self._source = source
        self._leases = LeaseService(who)
        self._engine = EngineService(source, str(shared / project))
        locks = (self._lock, self._leases.lock_descriptor)
        host = HostService(
            shared / project, shared / "caches", source, tools, locks, self._server.note
        )
        # Here, so that a run with only containers on this machine does it too.
        host.clean("dead_runs")

        expose = self._server.expose
        expose("system", System(), _SYSTEM_CALLS)
        expose("source", source, streams=["receive"])
        expose("tools", tools, streams=["receive"])
        expose("inputs", self._inputs, streams=["receive"])
        expose("leases", self._leases, ["exchange", "is_locked", "snapshots_in_use"], ["lock"])
        expose("engine", self._engine, ["open", "put", "lacks", "has_foreign_files"])
        expose(
            "host",
            host,
            ["python_version", "seeded_base", "slots", "held_by_others", "clear_cache", "clean"],
        )
        expose("host", host, ["find", "touch", "entries", "abandoned", "remove"])
        SandboxServer(self._server, host.open_when_free)
        cache = hub_cache.folder()
        HubServer(self._server, cache)

        return HostInfo(
            cpus=System().cpus(),
            home=home,
            identity=own_identity(),
            python=sys.version_info[:2],
            hub_cache=cache,
            hub_tokens=hub_cache.tokens_in(cache) if cache else (),
        )

    def is_dead(self, identity: str) -> bool:
        return is_provably_dead(identity)

    def stop(self) -> None:
        self._stopping = True

    def _is_wanted(self) -> bool:
        return (self._folder / WANTED).exists()

    def _accept(self, purpose: str) -> socket.socket:
        if purpose != ENGINE:
            return self._server.accept(purpose)
        assert self._engine
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._engine.tunnel, args=(ours,), daemon=True).start()
        return theirs

    def _shut_down(self) -> None:
        """Clean up. Jobs are ending, as their channels are closed; leases last until they have."""
        deadline = time.monotonic() + _ENDING_SECONDS
        containers_ended = self._engine is None or self._engine.remove_containers()
        work_has_ended = self._server.join(deadline) and containers_ended
        if self._leases and self._source:
            self._leases.close(work_has_ended=work_has_ended)
            self._source.prune()
        if self._inputs:
            self._inputs.close()
        # After any failure the folder stays. The login reports that, and the next agent removes it.
        if work_has_ended:
            trees.remove(self._folder)


def _stop_agent(folder: Path) -> None:
    """Stop an earlier agent, and wait some time. After that, only its leases keep jobs apart."""
    deadline = time.monotonic() + _ENDING_SECONDS
    with suppress(FileNotFoundError):
        (folder / WANTED).unlink()
    while not _remove_if_dead(folder) and time.monotonic() < deadline:
        time.sleep(_TICK)


def _remove_dead_agents(note: Callable[[str], None]) -> None:
    prefix = Path(FOLDER_PREFIX)
    for folder in prefix.parent.glob(f"{prefix.name}*"):
        try:
            # A folder is locked before anything is put in it.
            if folder.lstat().st_uid == os.getuid() and os.listdir(folder):
                _remove_if_dead(folder)
        except FileNotFoundError:
            continue
        except OSError as error:
            note(f"warning: a dead agent's files are left in {folder}: {error.strerror}")


def _remove_if_dead(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return True
    try:
        if not try_lock(descriptor):
            return False
        trees.remove(folder)
        return True
    finally:
        os.close(descriptor)


class LeaseService:
    """This machine's ledger: the same one that a run of matrixkit here would use."""

    def __init__(self, who: str) -> None:
        self._folder, self._ledger = open_ledger(who)
        self.lock_descriptor = self._ledger.lock_descriptor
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
