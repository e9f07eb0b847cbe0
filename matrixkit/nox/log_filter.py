"""Keeps Nox from printing the cells' results again, after each session and in its closing list.

It reads only Nox's log messages, so a Nox with other words just prints them as before.
"""

from __future__ import annotations

import logging
import re

from matrixkit.nox.cells import names_cells
from matrixkit.plan.patterns import SESSION

_STARTING = "Running session "
_LIST_HEADING = re.compile(r"Ran (\d+) sessions\b.*:")
# A name may hold any of these words, so each place where one begins is tried.
_AFTER_NAME = re.compile(r":? (?:was successful|success|failed|skipped|aborted)\b")


class RepeatFilter(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._reported: set[str] = set()
        self._needs_pointer = False

    def install(self) -> None:
        logging.getLogger("nox").addFilter(self)

    def reported(self, session_name: str) -> None:
        """Note that matrixkit prints the results of this session."""
        self._reported.add(session_name)

    def filter(self, record: logging.LogRecord) -> bool:
        message = str(record.msg)
        if message.startswith(_STARTING):
            return not names_cells(message.removeprefix(_STARTING))
        if heading := _LIST_HEADING.fullmatch(message):
            self._needs_pointer = int(heading[1]) > len(self._reported)
            if self._reported:
                # Its time is the sum of the sessions', but cells run side by side.
                record.msg = f"Ran {heading[1]} sessions:"
            return self._needs_pointer
        kind, _, rest = message.partition(" ")
        if kind not in ("Session", "*") or not self._is_about_cells(rest):
            return True
        if kind == "Session" or not self._needs_pointer:
            return False
        # Among the user's own sessions, one line stands for all the cells.
        self._needs_pointer = False
        record.msg = f"* {SESSION}: see the summary below"
        record.levelno, record.levelname = logging.INFO, "INFO"
        return True

    def _is_about_cells(self, text: str) -> bool:
        return any(text[: each.start()] in self._reported for each in _AFTER_NAME.finditer(text))
