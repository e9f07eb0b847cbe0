"""Ending a job whose output has failed `forbid` or a metric's bounds, as it is lost anyway."""

from __future__ import annotations

import json
import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from matrixkit.agent.supervise import Stop
from matrixkit.executors.monitor import JobMonitor
from matrixkit.judge.live_search_process import FOUND
from matrixkit.judge.output_checks import curve_rules
from matrixkit.judge.search import search_command
from matrixkit.model.settings import Settings

_log = logging.getLogger(__name__)
# A job that is over sooner pays for no process.
_FIRST_SECONDS = 1.0
_POLL_SECONDS = 0.25
# A program that is dying of an error gets to say so, and is then judged by that.
_GRACE_SECONDS = 1.5


class LiveSearch:
    """If anything goes wrong here, the job runs on, and the search at its end decides."""

    def __init__(self, monitor: JobMonitor, settings: Settings) -> None:
        self._monitor = monitor
        bounded = [(each.pattern, each.min, each.max) for each in curve_rules(settings)]
        self._is_needed = bool(settings.forbid or bounded)
        self._request = json.dumps([settings.forbid, bounded]).encode() + b"\n"
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._found_at: float | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        workers = range(len(self._monitor.logs)) if self._is_needed else ()
        threads = [threading.Thread(target=self._follow, args=[n], daemon=True) for n in workers]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._ended.set()
            for process in self._processes:
                process.kill()
            for thread in threads:
                thread.join()

    def check(self) -> Stop | None:
        if self._found_at is None or time.monotonic() < self._found_at + _GRACE_SECONDS:
            return None
        return Stop.FAILED_CHECK

    def _follow(self, worker: int) -> None:
        self._ended.wait(_FIRST_SECONDS)
        if (process := self._start()) is None:
            return
        assert process.stdin
        with suppress(OSError), process.stdin as pipe:
            pipe.write(self._request)
            self._feed(worker, process, pipe)
        if process.wait() == FOUND:
            self._found_at = self._found_at or time.monotonic()

    def _start(self) -> subprocess.Popen[bytes] | None:
        with self._lock:
            if self._ended.is_set():
                return None
            try:
                process = subprocess.Popen(
                    search_command("live_search_process"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    # Out of reach of the terminal's Ctrl-C.
                    start_new_session=True,
                )
            except OSError as error:
                _log.debug("the output is not searched live: %s", error)
                return None
            self._processes.append(process)
        return process

    def _feed(self, worker: int, process: subprocess.Popen[bytes], pipe: IO[bytes]) -> None:
        log = self._monitor.logs[worker]
        fed, block = 0, b"\n"
        while process.poll() is None:
            for start, end in self._monitor.script_output(worker):
                if start > fed and not block.endswith(b"\n"):
                    # The last step ended in the middle of a line.
                    block = b"\n"
                    pipe.write(block)
                for block in log.printed(max(start, fed), end):
                    pipe.write(block)
                fed = max(fed, end)
            pipe.flush()
            if self._ended.wait(_POLL_SECONDS):
                return
