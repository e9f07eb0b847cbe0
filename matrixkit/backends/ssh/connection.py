"""One login through the user's own OpenSSH client, and its failures in users' terms."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import select
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from matrixkit.backends.ssh.remote_host.login import OLDEST_PYTHON
from matrixkit.model.errors import MachineError, StoppedError, UnavailableError
from matrixkit.model.settings import Ssh
from matrixkit.model.text import duration, one_line

_log = logging.getLogger(__name__)

# No prompt, no terminal, and nothing that the user's config adds to interactive logins. Host keys
# are left to that config: without a prompt, ssh's default refuses a key that it does not know.
_OPTIONS = (
    *("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "PermitLocalCommand=no"),
    *("ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no"),
    # So that an ssh whose owner was killed does not wait for a dead machine for ever.
    "ServerAliveInterval=15",
)
LOGIN_SECONDS = 30.0
_SSH_FAILED = 255
# Trying again would not help with these.
_REFUSALS = (
    ("identification has changed", "find out why its key has changed before you trust the new one"),
    ("host key verification failed", "check its key and add it to known_hosts, as '{ssh}' offers"),
    ("permission denied", "see that '{ssh}' logs in with a key, and without a prompt"),
    ("too many authentication failures", "name the key in the SSH config, with IdentitiesOnly"),
    ("bad configuration option", "correct the SSH config"),
    ("bad owner or permissions", "let only its owner write the SSH config"),
    ("can't open user config file", "correct config under ssh"),
)
_PACKAGE = Path(__file__).parents[2]
# The part of matrixkit that is sent to the SSH host, which has nothing installed.
_AGENT_FILES = (
    "__init__.py",
    "agent/*.py",
    "model/*.py",
    "source/*.py",
    "executors/*.py",
    "executors/host/*.py",
    "executors/multi_node/*.py",
    "executors/downloads/*.py",
    "executors/downloads/wheels.sh",
    "executors/pipes/*.bash",
    "executors/python_hooks/*.py",
    "backends/__init__.py",
    "backends/hub_cache.py",
    "backends/hub_view.py",
    "backends/lock_folder.py",
    "backends/remote/*.py",
    "backends/ssh/__init__.py",
    "backends/ssh/remote_host/*.py",
)


class AgentGoneError(Exception):
    """The machine answers, but the agent that was started there no longer does."""


def from_root(target: Ssh, root: Path) -> Ssh:
    """Make the path of the target's config file absolute."""
    if not target.config:
        return target
    return replace(target, config=str(root / os.path.expanduser(target.config)))


def python_word(target: Ssh) -> str:
    """Quote the target's Python for the login shell, which is left to expand a leading `~/`."""
    if target.python.startswith("~/"):
        return "~/" + shlex.quote(target.python[2:])
    return shlex.quote(target.python)


def ssh_command(target: Ssh, remote: str, *options: str) -> list[str]:
    settings = [f"-o{option}" for option in (*_OPTIONS, *options)]
    return [*_ssh_with_config(target), *settings, "--", target.host, remote]


def _ssh_with_config(target: Ssh) -> list[str]:
    return ["ssh", "-F", target.config] if target.config else ["ssh"]


@cache
def agent_code() -> bytes:
    """Pack the agent's files as a zip archive."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for pattern in _AGENT_FILES:
            for path in _PACKAGE.glob(pattern):
                archive.writestr(path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes())
    return packed.getvalue()


class Connection:
    def __init__(self, target: Ssh, folder: str, code: bytes = b"") -> None:
        """With `code`, the login starts an agent in `folder`; without, it looks for one there."""
        self._target = target
        self._folder = folder
        self._manual_command = shlex.join([*_ssh_with_config(target), target.host])
        program = (_PACKAGE / "backends/ssh/remote_host/login.py").read_bytes()
        request = {
            "folder": folder,
            "code": len(code),
            "reconnect_timeout": target.reconnect_timeout,
        }
        self._handshake = program + json.dumps(request).encode() + b"\n" + code
        # All else goes on standard input, so that any login shell can read this.
        loader = f"import sys; exec(sys.stdin.buffer.read({len(program)}))"
        # Not a pipe, which a ControlPersist master would keep open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.wire, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    ssh_command(target, f"{python_word(target)} -ISBc '{loader}'"),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._errors,
                    # Ctrl-C must leave us the means to end the work.
                    start_new_session=True,
                )
        except OSError as error:
            self.wire.close()
            self._errors.close()
            raise UnavailableError(
                f"cannot run ssh: {error.strerror}", "install OpenSSH's client", cause="transport"
            ) from None

    def establish(self, seconds: float, stop: threading.Event) -> None:
        """Wait for the login to reach the agent, to which `wire` then leads."""
        try:
            answer = self._exchange(seconds, stop)
            _log.debug("logged in to %s; agent %s: %s", self._target.host, self._folder, answer)
            if answer == "gone":
                raise AgentGoneError
            if answer != "ready":
                raise self._old_python(answer.removeprefix("old "))
        except BaseException:
            self.wire.close()
            self.close()
            raise

    def exit_status(self, seconds: float) -> int | None:
        """Wait that long for ssh to end. Returns None if it has not."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode

    def close(self) -> None:
        # With its group, for a ProxyCommand's sake.
        if self._process.poll() is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._errors.close()

    def _exchange(self, seconds: float, stop: threading.Event) -> str:
        """Send the handshake, and return the login's one-line answer."""
        deadline = time.monotonic() + seconds
        unsent = self._handshake
        mark = f"{self._folder} ".encode()
        line = b""
        self.wire.setblocking(False)
        poll = select.poll()
        while not (line.endswith(b"\n") and mark in line):
            if stop.is_set():
                raise StoppedError
            if time.monotonic() > deadline:
                raise self._unreachable(f"no answer in {duration(seconds)}")
            poll.register(self.wire, select.POLLIN | (select.POLLOUT if unsent else 0))
            poll.poll(100)
            try:
                if unsent:
                    with suppress(BlockingIOError):
                        unsent = unsent[self.wire.send(unsent) :]
                # One byte at a time, since the link's own frames follow.
                byte = self.wire.recv(1)
            except BlockingIOError:
                continue
            except OSError:
                byte = b""
            if not byte:
                raise self._failure()
            line = byte if line.endswith(b"\n") else line + byte
        return line.partition(mark)[2].decode(errors="replace").strip()

    def _failure(self) -> MachineError:
        status = self.exit_status(5)
        self._errors.seek(0)
        text = self._errors.read().decode(errors="replace")[-4000:]
        _log.debug("ssh to %s ended with %s: %s", self._target.host, status, text)
        lines = [line for line in text.splitlines() if line.strip()] or ["the connection closed"]
        host = self._target.host
        if status is not None and status >= 0 and status != _SSH_FAILED:
            return MachineError(
                f"cannot start {self._target.python} on {host}: {one_line(lines[-1])}",
                "install Python there or name it with python under ssh, and check its /tmp",
                cause="host",
            )
        for phrase, fix in _REFUSALS:
            matching = [line for line in lines if phrase in line.lower()]
            if matching:
                problem = f"cannot log in to {host}: {one_line(matching[0].strip('@ '))}"
                return MachineError(
                    problem, fix.format(ssh=self._manual_command), cause="transport"
                )
        if re.search("could not resolve hostname(?!.*temporary)", lines[-1], re.IGNORECASE):
            return UnavailableError(
                f"cannot reach {host}: {one_line(lines[-1])}",
                f"add 'Host {host}' to the SSH config",
                cause="transport",
            )
        return self._unreachable(one_line(lines[-1]))

    def _unreachable(self, why: str) -> MachineError:
        return MachineError(
            f"cannot reach {self._target.host}: {why}",
            f"see that '{self._manual_command}' works",
            cause="transport",
            transient=True,
        )

    def _old_python(self, version: str) -> MachineError:
        return MachineError(
            f"{self._target.python} on {self._target.host} is Python {one_line(version)}",
            "name one from {}.{} on with python under ssh".format(*OLDEST_PYTHON),
            cause="host",
        )
