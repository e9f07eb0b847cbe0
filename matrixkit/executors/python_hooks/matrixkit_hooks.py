"""Runs in every Python of a cell, from 3.7 on. Nothing that goes wrong here may reach the cell."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

# From matrixkit_startup.py.
_FOLDER: str = globals()["_FOLDER"]
_JOB_FOLDER = os.path.dirname(_FOLDER)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# Out of the way of programs that use small numbers by name.
_DESCRIPTOR = 200


class _PytestWatcher:
    """A finder that finds nothing. It only notices when pytest is imported."""

    has_seen_pytest = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("pytest", "_pytest") and not self.has_seen_pytest:
            self.has_seen_pytest = True
            with suppress(Exception):
                _install_plugin()


def _install_plugin() -> None:
    plugin = type(sys)("matrixkit_pytest")
    with open(os.path.join(_FOLDER, "matrixkit_pytest.py"), "rb") as source:
        exec(compile(source.read(), "<matrixkit>", "exec"), vars(plugin))
    plugin.install(os.path.join(_JOB_FOLDER, "results"))


def _dump_stacks_on_signal() -> None:
    """Have SIGURG write this process's stacks to a file of its own, named PID or PID-RANK.

    That signal ends no process, and the file is found even if standard error leads elsewhere.
    """
    with suppress(Exception):
        import faulthandler
        import fcntl
        import signal

        ranks = [os.environ[name] for name in _RANK_VARIABLES if name in os.environ]
        name = "-".join([str(os.getpid()), *ranks[:1]])
        path = os.path.join(_JOB_FOLDER, "stacks", name)
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        try:
            descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTOR)
        finally:
            os.close(opened)
        faulthandler.register(signal.SIGURG, descriptor)


sys.meta_path.insert(0, _PytestWatcher())
if sys.platform == "linux":
    _dump_stacks_on_signal()
    os.register_at_fork(after_in_child=_dump_stacks_on_signal)
