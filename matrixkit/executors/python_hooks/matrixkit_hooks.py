"""Runs in every Python of a cell, from 3.7 on. Nothing that goes wrong here may reach the cell."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from types import ModuleType

# Importing `typing` would slow down every Python of the cell.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

# From matrixkit_startup.py.
_FOLDER: str = globals()["_FOLDER"]
_JOB_FOLDER = os.path.dirname(_FOLDER)
_RESULTS = os.path.join(_JOB_FOLDER, "results")
# A set-up step has neither, as what it wrote would stay in its snapshot.
_PLUGIN = os.path.join(_FOLDER, "matrixkit_pytest.py")
_IS_IN_CELL = os.path.exists(_PLUGIN)
_SESSION_VARIABLE = "MATRIXKIT_PYTEST_SESSION"
_ENVIRONMENT = os.path.join(_FOLDER, "matrixkit_environment.py")
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# Out of the way of programs that use small numbers by name.
_DESCRIPTOR = 200


class _ImportWatcher:
    """A finder that notices when certain modules are imported. It finds only our own plugin."""

    has_seen_pytest = has_seen_ray = has_seen_site = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "matrixkit_only":
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, os.path.join(_FOLDER, f"{name}.py"))
        if name in ("pytest", "_pytest") and not self.has_seen_pytest:
            self.has_seen_pytest = True
            with suppress(Exception):
                _load(_PLUGIN).install(_RESULTS)
        elif name == "sitecustomize" and not self.has_seen_site:
            # By now, every .pth file has added its folders.
            self.has_seen_site = True
            with suppress(Exception):
                _load(_ENVIRONMENT).note_use(_RESULTS)
        elif name == "pip._internal":
            with suppress(Exception):
                _show_index_errors()
        elif name == "ray" and _IS_IN_CELL and not self.has_seen_ray:
            self.has_seen_ray = True
            _follow_rank()
        elif name == "tox" and _IS_IN_CELL:
            with suppress(Exception):
                sys.addaudithook(_pass_hooks_on)
        return None


def _pass_hooks_on(event: str, arguments: tuple[object, ...]) -> None:
    """Reach the commands of tox, which makes new environments and drops most variables."""
    if event != "subprocess.Popen":
        return
    env = arguments[-1]
    if not isinstance(env, dict) or _FOLDER in str(env.get("PYTHONPATH")):
        return
    own = env.get("PYTHONPATH")
    env["PYTHONPATH"] = f"{_FOLDER}{os.pathsep}{own}" if own else f"{_FOLDER}/"
    if _SESSION_VARIABLE in os.environ:
        env[_SESSION_VARIABLE] = os.environ[_SESSION_VARIABLE]


def _show_index_errors() -> None:
    """Have pip warn of an index that does not answer. By itself it only finds no versions.

    Its options for more output would also change what it shows of a failed build.
    """
    import logging

    def promote(record: logging.LogRecord) -> bool:
        is_failure = str(record.msg).startswith("Could not fetch URL")
        # It is usual for all indexes but one to lack a package, or to hide it.
        if is_failure and not any(f": {code} " in record.getMessage() for code in (401, 403, 404)):
            record.levelno, record.levelname = logging.WARNING, "WARNING"
        return True

    logger = logging.getLogger("pip._internal.index.collector")
    logger.setLevel(logging.DEBUG)
    logger.addFilter(promote)


def _load(path: str) -> ModuleType:
    module = type(sys)(os.path.basename(path)[: -len(".py")])
    with open(path, "rb") as source:
        exec(compile(source.read(), "<matrixkit>", "exec"), vars(module))
    return module


def _rank() -> str | None:
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), None)


def _note_rank(rank: str | None, error: str = "") -> None:
    """Most launchers do not say which rank printed a traceback, so each process notes its own."""
    if rank is not None:
        path = os.path.join(_JOB_FOLDER, "results", f"rank-{os.getpid()}")
        with suppress(Exception), open(path, "wb") as file:
            file.write(f"{rank}\n{error}".encode(errors="replace"))


def _note_uncaught_error() -> None:
    with suppress(Exception):
        error = sys.last_value
        message = str(error).partition("\n")[0][:200]
        _note_rank(_rank(), f"{type(error).__name__}: {message}".rstrip(": "))


def _follow_rank() -> None:
    """Ray catches its actors' errors, and an actor is often given its rank after it has started."""
    putenv = vars(os)["putenv"]

    def put_and_note(name: bytes, value: bytes) -> None:
        putenv(name, value)
        if name == b"RANK":
            _note_rank(os.fsdecode(value))

    _note_rank(_rank())
    vars(os)["putenv"] = put_and_note


def _dump_stacks_on_signal() -> None:
    """Have SIGURG write this process's stacks to a file of its own, named PID or PID-RANK.

    That signal ends no process, and the file is found even if standard error leads elsewhere.
    """
    if sys.platform != "linux":
        return
    with suppress(Exception):
        import faulthandler
        import fcntl
        import signal

        name = "-".join(filter(None, [str(os.getpid()), _rank()]))
        path = os.path.join(_JOB_FOLDER, "stacks", name)
        opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        try:
            descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTOR)
        finally:
            os.close(opened)
        faulthandler.register(signal.SIGURG, descriptor)


sys.meta_path.insert(0, _ImportWatcher())
if _IS_IN_CELL:
    atexit.register(_note_uncaught_error)
if _IS_IN_CELL and sys.platform == "linux":
    _dump_stacks_on_signal()
    os.register_at_fork(after_in_child=_dump_stacks_on_signal)
