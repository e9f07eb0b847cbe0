"""Writes down how each of pytest's tests ends. It runs in the cell, on Python 3.7 or newer.

It prints nothing, raises nothing, and wraps none of pytest's hooks. It only watches, except that a
trial of `blame` may have it leave tests out.

Each session has a file, with a JSON list to a line. `judge/cases/pytest_sessions.py` reads it.

    ["session", {...}]              first
    ["start", id, file]             `file` is empty if the id begins with it
    ["failure", id, {...}]          of a running test, or of a module that cannot be collected
    ["retry", id, {...}]            a failure after which a plugin runs the test again
    ["end", id, status, seconds, reason for a skip]
    ["exit", status]                last, unless pytest was killed

A pytest that never gets as far as a session leaves a file with only the last of those.
"""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import time
from contextlib import suppress
from functools import wraps
from typing import Any

# Holds a process id and the results folder while a session runs, for the pytests that it starts.
_SESSION_VARIABLE = "MATRIXKIT_PYTEST_SESSION"
# Its value in a service's `ready` and in the teardown.
_UNCOUNTED = "uncounted"
# In a trial of `blame`: the node ids of the tests that failed, as JSON.
_ONLY_VARIABLE = "MATRIXKIT_PYTEST_ONLY"
_USAGE_ERROR = 4
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
# With one of these options, pytest runs no test.
_LISTING_OPTIONS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "cacheshow",
)
# Far more than is shown, so that a secret is still whole where the text is cut for showing.
_LONGEST_TEXT = 12_000
_MOST_FRAMES = 100
# Out of the way of tests that use small numbers by name.
_DESCRIPTOR = 200
_DEFINITION = re.compile(r"[>\s]*(?:async )?def (\w+)")
_NATIVE_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?:Error|Exception)\b")


class _Real:
    """What tests may mock while we are called."""

    write = os.write
    getpid = os.getpid
    now = time.time
    quote = json.encoder.encode_basestring_ascii
    encode = json.JSONEncoder().encode
    environ = os.environ


def install(results_folder: str) -> None:
    """Have every plugin manager that pytest makes from now on get a watcher."""
    with suppress(Exception):
        from pluggy import PluginManager

        original = PluginManager.__init__

        @wraps(original)
        def with_watcher(manager: PluginManager, *args: Any, **kwargs: Any) -> None:
            original(manager, *args, **kwargs)
            with suppress(Exception):
                if manager.project_name == "pytest" and _SessionWatcher.running is None:
                    _register(manager, _SessionWatcher(results_folder), "matrixkit")
                    if _ONLY_VARIABLE in _Real.environ:
                        _register(manager, _Selector(), "matrixkit-selector")

        PluginManager.__init__ = with_watcher  # type: ignore[method-assign,assignment]


def _register(manager: Any, plugin: object, name: str) -> None:
    from pluggy import PluginManager

    # pytest's own method would announce it to every other plugin.
    PluginManager.register(manager, plugin, name)


def _first(hook: Any) -> Any:
    """Do what `pytest.hookimpl(tryfirst=True)` does. pytest cannot be imported yet."""
    from pluggy import HookimplMarker

    return HookimplMarker("pytest")(tryfirst=True)(hook)


class _Selector:
    """A session that has none of the tests runs whole, since they may have been renamed."""

    def pytest_collection_modifyitems(self, config: Any, items: list[Any]) -> None:
        with suppress(Exception):
            wanted = set(json.loads(_Real.environ[_ONLY_VARIABLE]))
            if kept := [item for item in items if item.nodeid in wanted]:
                others = [item for item in items if item.nodeid not in wanted]
                config.hook.pytest_deselected(items=others)
                items[:] = kept


class _SessionWatcher:
    """Records a session, unless it is an xdist worker's or a test started it."""

    running: _SessionWatcher | None = None

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._recorder: _Recorder | None = None
        self._mark: str | None = None
        self._false_start: str | None = None

    # No hook is called if a conftest.py cannot be imported or an option is unknown. So that is
    # written down beforehand, and taken back.
    @_first
    def pytest_load_initial_conftests(self, early_config: Any) -> None:
        with suppress(Exception):
            if _only_lists(early_config.known_args_namespace) or self._is_uncounted():
                return
            self._false_start = _new_file(self._folder)
            with open(self._false_start, "w", encoding="ascii") as file:
                file.write(f'["exit",{_USAGE_ERROR}]\n')

    @_first
    def pytest_cmdline_main(self, config: Any) -> None:
        with suppress(Exception):
            if self._false_start:
                os.unlink(self._false_start)

    # Before xdist starts its workers.
    @_first
    def pytest_sessionstart(self, session: Any) -> None:
        with suppress(Exception):
            if _SessionWatcher.running:
                return
            _SessionWatcher.running = self
            config = session.config
            if hasattr(config, "workerinput") or self._is_uncounted():
                return
            self._recorder = _Recorder(self._folder, config)
            if _only_lists(config.option):
                self._recorder.pytest_sessionfinish(0)
            else:
                _register(config.pluginmanager, self._recorder, "matrixkit-recorder")
            _Real.environ[_SESSION_VARIABLE] = f"{os.getpid()}:{self._folder}"
            self._mark = self._mark_of(os.getpid())
            os.close(os.open(self._mark, os.O_WRONLY | os.O_CREAT, 0o644))

    def pytest_unconfigure(self) -> None:
        with suppress(Exception):
            if _SessionWatcher.running is self:
                _SessionWatcher.running = None
            if self._recorder and self._recorder.is_own_process():
                _Real.environ.pop(_SESSION_VARIABLE, None)
                self._recorder.close()
                if self._mark:
                    os.unlink(self._mark)

    def _is_uncounted(self) -> bool:
        """Whether it runs below another session, or outside the cell's script."""
        owner, _, folder = _Real.environ.get(_SESSION_VARIABLE, "").partition(":")
        if owner == _UNCOUNTED:
            return True
        # A session that replaces itself with `exec` keeps its process id.
        if folder == self._folder and owner != str(os.getpid()):
            return True
        # A test may give its pytest an environment of its own. Only Linux shows the ancestors.
        with suppress(OSError, ValueError, IndexError):
            process = os.getppid()
            while process:
                if os.path.exists(self._mark_of(process)):
                    return True
                process = int(_process_status(process)[1])
        return False

    def _mark_of(self, process: int) -> str:
        """Name the file that exists while a process runs a session. Ids are used again."""
        started = _process_status(process)[19]
        return os.path.join(self._folder, f"running-{process}-{started}")


def _only_lists(options: Any) -> bool:
    return any(getattr(options, name, False) for name in _LISTING_OPTIONS)


def _new_file(folder: str) -> str:
    return os.path.join(folder, f"pytest-{os.urandom(8).hex()}.jsonl")


def _process_status(process: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the program's name."""
    with open(f"/proc/{process}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].decode().split()


class _Test:
    """What is known of a running test. Its failures are in the file already."""

    status = ""
    seconds = 0.0
    reason = ""


class _Recorder:
    """Its hooks run for every test, where `suppress` would cost more than their work."""

    def __init__(self, folder: str, config: Any) -> None:
        self._process = os.getpid()
        self._running: dict[str, _Test] = {}
        self._exit_status: int | None = None
        # Why the session was cut short, if the running tests are to blame.
        self._stopped_by: str | None = None
        self._path = _new_file(folder)
        self._descriptor = _open(self._path)
        header = {
            "started": _Real.now(),
            "root": str(getattr(config, "rootpath", None) or config.rootdir),
            "directory": os.getcwd(),
            "rank": _rank(),
            "junit_prefix": getattr(config.option, "junitprefix", None) or "",
        }
        self._write_event("session", header)

    def is_own_process(self) -> bool:
        """A child that a test forks may run on into the rest of the session."""
        return _Real.getpid() == self._process

    def close(self) -> None:
        if self._exit_status is not None:
            for name in list(self._running):
                if self._stopped_by and self._exit_status:
                    self._write_event("failure", name, _plain_failure(self._stopped_by))
                self._end(name)
            self._write_event("exit", self._exit_status)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def pytest_collectreport(self, report: Any) -> None:
        with suppress(Exception):
            if report.failed:
                self._write_event("failure", report.nodeid, _failure(report))
            if report.failed or report.skipped:
                reason = _skip_reason(report) if report.skipped else ""
                self._write_event("end", report.nodeid, "uncollected", 0.0, reason)

    def pytest_runtest_logstart(self, nodeid: str, location: Any) -> None:
        try:
            self._running[nodeid] = _Test()
            file = "" if nodeid.startswith(location[0]) else location[0]
            self._write(f'["start",{_Real.quote(nodeid)},{_Real.quote(file)}]\n')
        except Exception:
            return

    def pytest_runtest_logreport(self, report: Any) -> None:
        try:
            test = self._running.get(report.nodeid)
            if test is None:
                test = self._running[report.nodeid] = _Test()
            if report.outcome != "passed" or report.when == "call":
                self._take(report, test)
            else:
                test.seconds += report.duration
        except Exception:
            return

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        try:
            self._end(nodeid)
        except Exception:
            return

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        with suppress(Exception):
            # That is how -x stops xdist, whose other workers are then in the middle of a test.
            if excinfo.typename != "Interrupted":
                self._stopped_by = f"pytest was stopped: {excinfo.exconly(tryshort=True)}"

    def pytest_internalerror(self, excinfo: Any) -> None:
        with suppress(Exception):
            self._stopped_by = f"pytest itself failed: {excinfo.exconly()}"

    # Another plugin's hook may raise, or end the process.
    @_first
    def pytest_sessionfinish(self, exitstatus: Any) -> None:
        with suppress(Exception):
            self._exit_status = int(exitstatus)

    def _take(self, report: Any, test: _Test) -> None:
        name, outcome = report.nodeid, report.outcome
        is_subtest = type(report).__name__ in ("SubtestReport", "SubTestReport")
        if not is_subtest:
            test.seconds += report.duration
        if outcome == "failed":
            self._write_event("failure", name, _failure(report))
        elif outcome not in ("passed", "skipped"):
            test.status = ""
            self._write_event("retry", name, _failure(report))
        elif is_subtest:
            return
        elif outcome == "passed":
            test.status = "passed"
        elif not test.status:
            is_expected = hasattr(report, "wasxfail") and report.when == "call"
            test.status = "xfailed" if is_expected else "skipped"
            test.reason = _skip_reason(report)
        if report.when not in ("setup", "call", "teardown"):
            # Its xdist worker crashed, or its fork did.
            self._end(name)

    def _end(self, name: str) -> None:
        test = self._running.pop(name, None)
        if test is not None:
            quoted, reason = _Real.quote(name), _Real.quote(test.reason)
            self._write(f'["end",{quoted},"{test.status}",{test.seconds:.4f},{reason}]\n')

    def _write_event(self, *parts: object) -> None:
        self._write(_Real.encode(parts) + "\n")

    def _write(self, line: str) -> None:
        if _Real.getpid() != self._process:
            return
        try:
            _Real.write(self._descriptor, line.encode())
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            # A test closed every descriptor.
            self._descriptor = _open(self._path)
            _Real.write(self._descriptor, line.encode())


def _open(path: str) -> int:
    opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            moved = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, _DESCRIPTOR)
            os.close(opened)
            return moved
    return opened


def _rank() -> int | None:
    names = list(_RANK_VARIABLES)
    # Every job under Slurm is its task 0.
    if _Real.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        names.append("SLURM_PROCID")
    values = (_Real.environ.get(name, "") for name in names)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,9}", value)), None)


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        reason = f"expected to fail: {report.wasxfail}".rstrip(": ")
    elif isinstance(report.longrepr, (tuple, list)):
        reason = re.sub("^Skipped(?:: |$)", "", str(report.longrepr[-1]))
    else:
        reason = str(report.longrepr or "")
    return reason[:_LONGEST_TEXT]


def _plain_failure(error: str) -> dict[str, object]:
    return {"at": _Real.now(), "error": error[:_LONGEST_TEXT]}


def _failure(report: Any) -> dict[str, object]:
    failure = _plain_failure("it failed")
    # A plugin's report may have any shape, and the failure must be recorded all the same.
    with suppress(Exception):
        failure["phase"] = str(report.when)
        described = report.longrepr
        text = str(described or "")
        failure["details"] = text[-_LONGEST_TEXT:]
        failure["error"] = (_error(described, text) or "it failed")[:_LONGEST_TEXT]
        failure["cause"] = _cause(described)[:_LONGEST_TEXT]
        failure["frames"] = _frames(described, text)[-_MOST_FRAMES:]
    return failure


def _error(described: Any, text: str) -> str:
    crash = getattr(described, "reprcrash", None)
    if crash:
        return str(crash.message)
    # As for a failed import or an unknown fixture: the last run of lines that pytest marks.
    blocks = re.findall(r"(?:^E(?: .*)?(?:\n|\Z))+", text, re.MULTILINE)
    if not blocks:
        doctest = re.search(
            r"^(?:Expected(?::| nothing)$|UNEXPECTED EXCEPTION)", text, re.MULTILINE
        )
        return text[doctest.start() :] if doctest else text
    lines = [line[1:].strip() for line in blocks[-1].splitlines()]
    start = next((at for at, line in enumerate(lines) if _EXCEPTION.match(line)), 0)
    return "\n".join(lines[start:])


def _cause(described: Any) -> str:
    """The errors that the last one was raised `from`."""
    messages = []
    for _, crash, link in reversed(getattr(described, "chain", [])[:-1]):
        if not crash or "direct cause" not in link:
            break
        messages.append(crash.message)
    return "\n".join(messages)


def _frames(described: Any, text: str) -> list[tuple[str, int, str]]:
    """Give the path, line and function of each frame, outermost first, in any style of --tb."""
    frames = []
    for entry in getattr(getattr(described, "reprtraceback", None), "reprentries", ()):
        place = getattr(entry, "reprfileloc", None)
        if place:
            frames.append((str(place.path), place.lineno, _function(entry)))
    if frames:
        return frames
    printed = _NATIVE_FRAME.findall(text)
    printed = printed or re.findall(r"^(\S+\.py):(\d+): in (\S+)$", text, re.MULTILINE)
    frames = [(path, int(line), function) for path, line, function in printed]
    crash = getattr(described, "reprcrash", None)
    return frames or ([(str(crash.path), crash.lineno, "")] if crash else [])


def _function(entry: Any) -> str:
    if entry.reprfileloc.message.startswith("in "):
        return str(entry.reprfileloc.message[3:])
    definitions = filter(None, map(_DEFINITION.match, entry.lines))
    return next((found[1] for found in definitions), "")
