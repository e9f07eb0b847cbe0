"""A real OpenSSH server on loopback, behind a network that a test can break."""

import os
import pwd
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from support import needs, quick, tools

ALIAS = "board"
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_SERVER = """
HostKey "{folder}/host-key"
AuthorizedKeysFile "{folder}/user-key.pub"
AllowUsers {user}
AuthenticationMethods publickey
StrictModes no
UsePAM no
PermitUserRC no
DisableForwarding yes
SetEnv {variables}
"""
_CLIENT = """
Host {alias}
  HostName 127.0.0.1
  Port {port}
  User {user}
  IdentityFile "{folder}/user-key"
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile "{folder}/known-hosts"
  GlobalKnownHostsFile /dev/null
  KexAlgorithms curve25519-sha256
"""


class Sshd:
    """Lets this user in, with a home, leases and a Hub cache of its own."""

    def __init__(self, folder, env):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(parents=True)
        # The client's config, in which the server is called ALIAS.
        self.config = folder / "client-config"
        self.env = {"HOME": self.home, "MATRIXKIT_LOCK_DIR": folder / "locks", **env}
        # How many connections have come, refused ones too.
        self.connections = 0
        self._user = needs.account()
        self._command = _server_command(folder)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._refusing = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets, self._servers = [], []
        for name in ("host-key", "user-key"):
            self.new_key(name)
        host_key = (folder / "host-key.pub").read_text()
        (folder / "known-hosts").write_text(f"[127.0.0.1]:{self.port} {host_key}")
        self.config.write_text(
            _CLIENT.format(alias=ALIAS, port=self.port, user=self._user, folder=folder)
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def setting(self, **more):
        """The value of `ssh` that leads here."""
        return {"host": ALIAS, "config": str(self.config), **more}

    def new_key(self, name):
        (self.folder / name).unlink(missing_ok=True)
        keygen = [needs.program("ssh-keygen"), "-q", "-t", "ed25519", "-N", ""]
        subprocess.run([*keygen, "-f", self.folder / name], check=True)

    def cut(self, *, for_good=False):
        """Reset every connection. With `for_good`, refuse new ones until `mend`."""
        self._refusing = for_good
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def stall(self):
        """Deliver nothing until `mend`, and tell neither end, as when a cable is pulled."""
        self._flowing.clear()

    def restore(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut(for_good=True)
        self._flowing.set()
        for server in self._servers:
            server.kill()
            server.wait()

    def _listen(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self.connections += 1
                if self._refusing:
                    client.close()
                else:
                    self._serve(client)

    def _serve(self, client):
        """One server for each connection, as under inetd, so that no port has to be guessed."""
        config = self.folder / f"server-config-{self.connections}"
        variables = " ".join(f'"{name}={value}"' for name, value in self.env.items())
        config.write_text(_SERVER.format(folder=self.folder, user=self._user, variables=variables))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*self._command, "-i", "-f", config, "-E", self.folder / "log"]
            self._servers.append(subprocess.Popen(command, stdin=theirs, stdout=theirs))
        self._sockets += [client, ours]
        threading.Thread(target=self._join, args=(client, ours), daemon=True).start()

    def _join(self, client, server):
        with client, server:
            back = threading.Thread(target=self._copy, args=(server, client), daemon=True)
            back.start()
            self._copy(client, server)
            back.join()

    def _copy(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 18)) and self._flowing.wait():
                target.sendall(data)
        self._flowing.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def _server_command(folder):
    """Return the words that start sshd. One that was fetched needs what installing it sets up."""
    sshd = needs.program("sshd")
    if sshd != str(tools.BIN / "sshd"):
        return [sshd]
    root = tools.root_of("sshd")
    command = [sshd]
    # From OpenSSH 9.8 on, the server is several programs.
    for option, name in (("SshdSessionPath", "sshd-session"), ("SshdAuthPath", "sshd-auth")):
        if (helper := root / "usr/lib/openssh" / name).exists():
            command.append(f'-o{option}="{helper}"')
    if os.geteuid() != 0:
        return command
    # Started by root, it insists on an account named sshd, which only this server is shown.
    accounts = [":".join(map(str, pwd.getpwuid(0))), "sshd:*:65534:65534::/run/sshd:/bin/false"]
    (folder / "passwd").write_text("\n".join(accounts) + "\n")
    library = tools.libraries_of(root) / "libnss_wrapper.so"
    files = (f"NSS_WRAPPER_PASSWD={folder}/passwd", "NSS_WRAPPER_GROUP=/etc/group")
    return ["env", f"LD_PRELOAD={library}", *files, *command]


def require_ssh():
    """Skip the test unless a server can start here, and a login finds Python."""
    quick.needs_server()
    needs.account()
    needs.program("ssh")
    needs.program("sshd")
    if not shutil.which("python3", path=_LOGIN_PATH):
        needs.lacking("an SSH login to this machine finds no python3", tools.INSTALL_ALL)


@contextmanager
def running_sshd(folder, **env):
    """`env` is what logins get. Changes to the server's `env` reach later connections."""
    require_ssh()
    if os.geteuid() == 0:
        # Where a server that root starts confines itself.
        os.makedirs("/run/sshd", 0o755, exist_ok=True)
    server = Sshd(folder, env)
    try:
        yield server
    finally:
        server.close()
