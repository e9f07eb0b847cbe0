"""The one process that serves a run on the SSH host. It outlives connections, but not its owner."""

from __future__ import annotations

import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from matrixkit.agent.identity import is_provably_dead, own_identity
from matrixkit.agent.link import Link
from matrixkit.agent.locks import try_lock
from matrixkit.agent.system import System
from matrixkit.backends import hub_cache
from matrixkit.backends.ssh.remote_host.engine import EngineService
from matrixkit.backends.ssh.remote_host.host import LAST_USED, HostService
from matrixkit.backends.ssh.remote_host.leases import LeaseService
from matrixkit.backends.ssh.remote_host.login import WANTED
from matrixkit.backends.ssh.remote_host.messages import CALL, ENGINE, Channel
from matrixkit.backends.ssh.remote_host.mirror import Mirror
from matrixkit.executors.host import trees
from matrixkit.model.errors import MachineError

FOLDER_PREFIX = "/tmp/matrixkit-agent-"
# Jobs end within seconds, unless they are stuck in a driver.
_ENDING_SECONDS = 30.0
_TICK = 0.1


class Agent:
    """Its public methods, and those of its services, are what the orchestrator calls."""

    def __init__(self, folder: str, lock: int) -> None:
        self._folder, self._lock = Path(folder), lock
        self._engine = EngineService()
        self._services: dict[str, Any] = {"agent": self, "engine": self._engine, "system": System()}
        self._handlers: set[threading.Thread] = set()
        self._stopping = False

    def serve(self, listener: socket.socket, reconnect_timeout: float) -> None:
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

    def initialize(self, folder: str, project: str, who: str, predecessor: str | None) -> Any:
        """Open the services, and describe this machine."""
        if predecessor is not None:
            _stop_agent(Path(predecessor))
        _remove_dead_agents()
        home = os.path.expanduser("~")
        shared = Path(home, os.path.expanduser(folder))
        try:
            (shared / project).mkdir(0o700, parents=True, exist_ok=True)
            (shared / project / LAST_USED).touch()
            source, tools = Mirror(shared / project / "source"), Mirror(shared / "tools")
        except OSError as error:
            raise MachineError(
                f"cannot keep files in {shared} on {socket.gethostname()}: {error.strerror}",
                "name a folder that this user can write, with dir under ssh",
                cause="host",
            ) from None
        self._services.update(source=source, tools=tools, leases=(leases := LeaseService(who)))
        locks = (self._lock, leases.alive)
        host = HostService(shared / project, shared / "caches", source, tools, locks)
        self._services["host"] = host
        # Here, so that a run with only containers on this machine does it too.
        host.clean("dead_runs", dry_run=False)
        self._engine.source, self._engine.folder = source, str(shared / project)
        cache = hub_cache.folder()
        return {
            "cpus": System().cpus(),
            "home": home,
            "identity": own_identity(),
            "python": sys.version_info[:2],
            "hub_cache": cache,
            "hub_tokens": hub_cache.tokens_in(cache) if cache else (),
        }

    def is_dead(self, identity: str) -> bool:
        return is_provably_dead(identity)

    def stop(self) -> None:
        self._stopping = True

    def _is_wanted(self) -> bool:
        return (self._folder / WANTED).exists()

    def _accept(self, purpose: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        if purpose == ENGINE:
            threading.Thread(target=self._engine.tunnel, args=(ours,), daemon=True).start()
            return theirs
        thread = threading.Thread(target=self._dispatch, args=(Channel(ours), purpose), daemon=True)
        self._handlers.add(thread)
        thread.start()
        return theirs

    def _dispatch(self, channel: Channel, purpose: str) -> None:
        """A call is answered once. In a stream, the method has the channel until it answers."""
        with closing(channel), suppress(EOFError):
            service, method, arguments = channel.receive()
            try:
                leading = () if purpose == CALL else (channel,)
                channel.send(getattr(self._services[service], method)(*leading, *arguments))
            except (MachineError, OSError) as error:
                channel.send(error)
            except Exception as error:
                channel.send(_bug(error))
        self._handlers.discard(threading.current_thread())

    def _shut_down(self) -> None:
        """With their channels closed, jobs are already ending. Leases last until they have."""
        deadline = time.monotonic() + _ENDING_SECONDS
        ended = self._engine.remove_containers()
        for thread in list(self._handlers):
            thread.join(max(0, deadline - time.monotonic()))
            ended = ended and not thread.is_alive()
        with suppress(OSError):
            if "leases" in self._services:
                self._services["leases"].close(work_has_ended=ended)
                self._services["source"].prune()
        if ended:
            trees.remove(self._folder)


def _bug(error: Exception) -> MachineError:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return MachineError(
        f"matrixkit's agent failed in {where.name}, line {where.lineno}: {error!r}",
        "report this as a bug",
        cause="internal",
    )


def _stop_agent(folder: Path) -> None:
    """Return once its work has ended, so that no attempt ever runs beside an earlier one."""
    deadline = time.monotonic() + _ENDING_SECONDS
    with suppress(FileNotFoundError):
        (folder / WANTED).unlink()
    while not _remove_if_dead(folder) and time.monotonic() < deadline:
        time.sleep(_TICK)


def _remove_dead_agents() -> None:
    prefix = Path(FOLDER_PREFIX)
    for folder in prefix.parent.glob(f"{prefix.name}*"):
        # A folder is locked before anything is put in it.
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and os.listdir(folder):
                _remove_if_dead(folder)


def _remove_if_dead(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except FileNotFoundError:
        return True
    try:
        if dead := try_lock(descriptor):
            trees.remove(folder)
        return dead
    finally:
        os.close(descriptor)
