"""A program in a pseudo-terminal of a given width."""

import fcntl
import os
import select
import struct
import subprocess
import termios
from contextlib import contextmanager, suppress

from support.checkout import TIMEOUT


class PseudoTerminal:
    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._unread = b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read(self, until=None):
        """What is printed up to and including `until`, or else up to the program's end."""
        while until is None or until.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], TIMEOUT)[0], self._unread
            chunk = b""
            with suppress(OSError):
                chunk = os.read(self._descriptor, 65536)
            if not chunk:
                assert until is None, self._unread
                break
            self._unread += chunk
        parts = self._unread.partition(until.encode()) if until else (self._unread, b"", b"")
        self._unread = parts[2]
        return b"".join(parts[:2]).decode(errors="replace").replace("\r\n", "\n")


@contextmanager
def in_terminal(command, checkout, columns=200, **env):
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, columns, 0, 0))
    inherited = {k: v for k, v in checkout.env.items() if k not in ("COLUMNS", "NO_COLOR")}
    process = subprocess.Popen(
        ["setsid", "--ctty", *map(str, command)],
        cwd=checkout.root,
        env={**inherited, "TERM": "xterm", **env},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)
    try:
        yield PseudoTerminal(ours)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
