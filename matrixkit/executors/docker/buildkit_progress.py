"""Reading BuildKit's plain progress: which step is at work, and which failed."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from matrixkit.executors.protocol import Task
from matrixkit.model.text import one_line

_LINE = re.compile(r"#([1-9]\d*) (.*)", re.DOTALL)
# What a step prints follows its time in seconds, so it cannot pass for BuildKit's own words.
_PRINTED = re.compile(r"\d+\.\d+ (.*)", re.DOTALL)
_ENDING = re.compile(r"DONE [\d.]+s|CACHED|CANCELED")
_LAST_WORDS = re.compile(r"(?:ERROR|error): (?:failed to (?:build|solve)[^:]*: )*(.*)")
_KEPT_LINES = 400
_LONGEST_LINE = 1 << 16


@dataclass
class Step:
    """A vertex of the build: an instruction, or work of BuildKit's own."""

    name: str
    lines: deque[str] = field(default_factory=lambda: deque(maxlen=_KEPT_LINES))
    is_done: bool = False
    error: str | None = None


class BuildKitProgress:
    """Turns the output into a log and one line of progress."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._rest = b""
        self._steps: dict[str, Step] = {}
        # The step that was last heard of.
        self.current: Step | None = None
        # The first step that failed. BuildKit then cancels the others.
        self.failed: Step | None = None
        # The client's own summary of a failure, or else its last line.
        self.summary = ""
        self.has_summary = False

    def __call__(self, data: bytes) -> None:
        self._task.log.write(data)
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[:_LONGEST_LINE]
        for line in lines:
            self._read(line.decode(errors="replace").removesuffix("\r"))

    @property
    def has_begun(self) -> bool:
        """Whether BuildKit got as far as reading the Dockerfile."""
        return any(step.is_done for step in self._steps.values())

    def _read(self, line: str) -> None:
        if found := _LINE.fullmatch(line):
            self._read_step(self._steps.setdefault(found[1], Step(found[2])), found[2])
        elif found := _LAST_WORDS.fullmatch(line):
            self.summary, self.has_summary = found[1], True
        elif line.strip() and not self.has_summary:
            self.summary = line

    def _read_step(self, step: Step, text: str) -> None:
        if printed := _PRINTED.fullmatch(text):
            step.lines.append(printed[1])
        elif text.startswith("ERROR: "):
            step.error = text.removeprefix("ERROR: ")
            if self.failed is None and "context canceled" not in text:
                self.failed = step
        elif _ENDING.fullmatch(text):
            step.is_done = text != "CANCELED"
        elif text == step.name:
            self.current = step
            self._task.progress(one_line(self._task.log.secrets.mask_text(text), 100))
