"""Searching output for users' patterns, in a process of its own that can be ended at any time."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from matrixkit.agent.masking import Secrets
from matrixkit.judge.curve_scan import CurveRules, ScannedCurve
from matrixkit.judge.excerpt import Excerpt
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.text import one_line

_log = logging.getLogger(__name__)
# The key of the config that a pattern is under, and the pattern.
Query = tuple[str, str]

SLOW_FIX = "simplify it: put no repeat inside a repeat, as in (a+)+, and use fewer .*"
_START = "import sys; sys.path.append(sys.argv[1]); from matrixkit.judge.{} import main; main()"
# Once the run is stopped, this is enough for an ordinary log, whose cell then keeps its verdict.
_GRACE_SECONDS = 1.5
if sys.platform == "win32":
    _OUT_OF_TIME = 1
else:
    _OUT_OF_TIME = -signal.SIGPROF


@dataclass
class Findings:
    found: dict[Query, list[Excerpt]] = field(default_factory=dict)
    # The pattern that ran out of time. What has not been found may then still be there.
    too_slow: Query | None = None
    # By the metric's name.
    curves: dict[str, ScannedCurve] = field(default_factory=dict)


def slow_pattern(query: Query) -> str:
    key, pattern = query
    return f"the {key} pattern '{pattern}' takes too long on this output"


def search_command(module: str) -> list[str]:
    code = _START.format(module)
    return [sys.executable, "-ISB", "-Wignore", "-c", code, str(Path(__file__).parents[2])]


def search(
    queries: Sequence[Query],
    output: Iterable[bytes],
    cancel: threading.Event | None = None,
    curves: Sequence[CurveRules] = (),
    secrets: Secrets | None = None,
) -> Findings:
    """Search the output for the patterns. Raises StoppedError soon after `cancel` is set.

    Each curve's pattern is among the queries. Its values that hold one of `secrets` are left out.
    """
    if not queries:
        return Findings()
    secret_values = secrets.values if secrets and curves else ()
    request = json.dumps([list(dict.fromkeys(queries)), curves, secret_values])
    reader, writer = os.pipe()
    errors: list[OSError] = []
    feeder = threading.Thread(target=_feed, args=(writer, request, output, errors), daemon=True)
    feeder.start()
    try:
        process = subprocess.Popen(
            search_command("search_process"),
            stdin=reader,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            # Out of reach of the terminal's Ctrl-C.
            start_new_session=True,
        )
    finally:
        os.close(reader)
    stdout, stderr = _wait(process, cancel)
    feeder.join()
    _log.debug("the search for %d patterns exited with %d", len(queries), process.returncode)
    if errors:
        raise errors[0]
    if process.returncode not in (0, _OUT_OF_TIME):
        problem = one_line(os.fsdecode(stderr)[-200:]) or f"status {process.returncode}"
        raise MachineError(f"the search of its output failed: {problem}", cause="host")
    return _findings(stdout, timed_out=process.returncode == _OUT_OF_TIME)


def _feed(pipe: int, request: str, output: Iterable[bytes], errors: list[OSError]) -> None:
    try:
        with suppress(BrokenPipeError), open(pipe, "wb") as file:
            file.write(request.encode() + b"\n")
            file.writelines(output)
    except OSError as error:
        errors.append(error)


def _wait(process: subprocess.Popen[bytes], cancel: threading.Event | None) -> tuple[bytes, bytes]:
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.1)
        if deadline is None and cancel and cancel.is_set():
            deadline = time.monotonic() + _GRACE_SECONDS
    process.kill()
    process.communicate()
    raise StoppedError


def _findings(stdout: bytes, *, timed_out: bool) -> Findings:
    findings = Findings()
    for line in stdout.splitlines():
        event, key, pattern, *details = json.loads(line)
        if event == "found":
            findings.found[key, pattern] = [Excerpt(*each) for each in details[0]]
        elif event == "curve":
            findings.curves[details[0]] = ScannedCurve.decode(details[1])
        elif timed_out:
            findings.too_slow = (key, pattern)
    return findings
