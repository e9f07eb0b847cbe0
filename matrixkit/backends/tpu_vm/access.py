"""The one-off key and the SSH config that lead to a VM's workers."""

from __future__ import annotations

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matrixkit.backends.ssh.connection import LOGIN_SECONDS, ssh_command
from matrixkit.model.errors import MachineError, UnavailableError
from matrixkit.model.settings import Ssh
from matrixkit.model.text import one_line

_USER = "matrixkit"
_WORKER = """\
Host {alias}
  HostName {address}
  HostKeyAlias {alias}
"""
# The first value of an option counts, so the user's config can add a jump host but relax nothing.
_SHARED = """\
Host {name}-*
  User {user}
  IdentityFile "{folder}/key"
  IdentitiesOnly yes
  UserKnownHostsFile "{folder}/known_hosts"
  StrictHostKeyChecking yes
  UpdateHostKeys no
  CheckHostIP no
  ControlPath none
Match all
Include ~/.ssh/config
"""


class SshAccess:
    def __init__(self, name: str, workers: int) -> None:
        self._name = name
        # Not in the checkout, whose state folder CI jobs upload.
        self.folder = Path(tempfile.gettempdir(), name)
        config = str(self.folder / "config")
        self.targets = [Ssh(host=f"{name}-w{each}", config=config) for each in range(workers)]

    def make_key(self) -> dict[str, str]:
        """Make the key. Returns VM metadata that accepts it and publishes the host keys."""
        self.folder.mkdir(mode=0o700)
        key = self.folder / "key"
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", _USER, "-f", str(key)]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.folder.rmdir()
            raise UnavailableError(
                f"cannot make an SSH key: {error}", "install OpenSSH's client", cause="transport"
            ) from None
        return {
            "ssh-keys": f"{_USER}:{key.with_suffix('.pub').read_text().strip()}",
            "enable-oslogin": "FALSE",
            "enable-guest-attributes": "TRUE",
        }

    def write_config(
        self, addresses: Sequence[str], host_keys: Sequence[Mapping[str, str]]
    ) -> None:
        hosts = ""
        known_hosts = ""
        for target, address, keys in zip(self.targets, addresses, host_keys, strict=True):
            if not re.fullmatch(r"[0-9a-fA-F.:]+", address):
                raise MachineError(f"{target.host} has no address", cause="cloud")
            hosts += _WORKER.format(alias=target.host, address=address)
            for algorithm, key in keys.items():
                line = f"{target.host} {algorithm} {key}"
                if line.isprintable():
                    known_hosts += f"{line}\n"
        folder = str(self.folder).replace("%", "%%")
        (self.folder / "known_hosts").write_text(known_hosts)
        shared = _SHARED.format(name=self._name, user=_USER, folder=folder)
        (self.folder / "config").write_text(hosts + shared)


def try_login(target: Ssh, pause: Callable[[float], None]) -> str | None:
    """Log in, or say why that fails. A new VM answers for a while before it knows our key."""
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            ssh_command(target, "true", "ConnectTimeout=10"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        )
        deadline = time.monotonic() + LOGIN_SECONDS
        try:
            while process.poll() is None and time.monotonic() < deadline:
                pause(0.05)
        finally:
            process.kill()
        if process.wait() == 0:
            return None
        errors.seek(0)
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"{target.host}: {one_line(last) or 'no answer'}"
