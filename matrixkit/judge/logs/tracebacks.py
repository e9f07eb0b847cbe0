"""Reading Python's tracebacks by their structure: frames, and then the line that ends them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from matrixkit.judge.logs import phrases
from matrixkit.judge.logs.log_error import Fate, Frame, Link, LogError
from matrixkit.judge.logs.log_lines import Line

_HEADER = re.compile(r"Traceback(?: of TorchScript[^(]{0,40})? \(most recent call last\)")
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9})(?:, in (\S+)|$)')
# As rich and IPython print them.
_OTHER_FRAME = re.compile(r"(?:│ |File )(\S{1,500}):(\d{1,9}),? in ([\w.<>]+)")
_START_OF_PATH = re.compile(r"│ (/\S+) │$")
_BOX = ("│", "╰", "╭")
_NAME = r"(?:[A-Za-z_]\w{0,80}\.|<locals>\.){0,12}[A-Za-z_]\w{0,120}"
_EXCEPTION = re.compile(rf"({_NAME})(?:\([\w.()]{{1,120}}\))?(?::(?: |$)|$)")
_SURELY_A_CLASS = re.compile(
    r"(?:Error|Exception|Exit|Interrupt|Group|Iteration|[a-z]Timeout|NotFound|Failure)$|\.[A-Z_]"
)
_NO_CLASS = re.compile(r"[A-Z_\d]+$|(?:wandb|note|hint|Warning|Node|Epoch|Step|step|epoch|loss)$")
_LONE_CLASS = re.compile(r"(?:\wError|Exception|[a-z]Timeout|\.\w+Traceback)$")
# Ranks that write at once, unbuffered, give "KeyErrorKeyError: : 'a''a'".
_SHUFFLED = re.compile(r"([A-Za-z][\w.]{0,80}?(?:Error|Exception))(?:: )?(?=\1)")
LINK = re.compile(
    r"(The above exception was the direct cause)|During handling of the above exception"
)
_ENTRY_POINT = re.compile(r"<module>|_run_module_as_main|_bootstrap(?:_inner)?")
_IMPORTED = re.compile(r"-packages/(?!.*__main__)")
_IGNORED = re.compile(
    r"Exception ignored (?:in|on|while|when)|Error in atexit|--- Logging error ---"
    r"|Error in sys\.excepthook|Error processing line \d+ of"
)
_IGNORED_IN = re.compile(r"__del__|_exitfunc|_run_finalizers")
_WORKER = re.compile(
    r"\bProcess [\w :-]{1,60}:$|Process \d+ (?:terminated|exited) with"
    r"|(?<!non-)(?<!non)\b[Ff]atal (?:error|exception)|hit an exception|failed to start\.$"
)
_TEST = re.compile(r"^(?:ERROR|FAIL): \S+ \(.*\n(?:.*\n)?-{20,}$", re.M)
_TEST_RESULT = re.compile(r"(?:ERROR|FAIL|FAILED)$")
# The message of such an exception goes on with another's traceback.
_QUOTES_ANOTHER = re.compile(
    r"Caught \w+ in |ray::|RemoteTraceback|sub-exceptions?\)|TorchScript interpreter"
    r"|Traceback \(most recent|Original Traceback|Error Snippet|worker errors|CheckpointException"
)
_MOST_MESSAGE_LINES = 12
# Other output may come between the lines of a traceback, but not this much.
_MOST_STRAY_LINES = 24


def read_tracebacks(lines: Iterable[Line]) -> list[LogError]:
    """Find each exception. Those of one writer are in order, with their links set."""
    readers: dict[str, _Reader] = defaultdict(_Reader)
    for line in lines:
        if line.follows_gap:
            for reader in readers.values():
                reader.interrupt()
        readers[line.source].read(line)
    for reader in readers.values():
        reader.interrupt()
    return [error for reader in readers.values() for error in reader.errors]


@dataclass
class _Open:
    """A traceback whose exception has not come yet."""

    first: Line
    heading: str
    has_header: bool
    link: Link | None
    frames: list[Frame] = field(default_factory=list)
    indent: int = 0
    # The lines since the last frame that are not part of it.
    strays: list[Line] = field(default_factory=list)


class _Reader:
    """Reads the lines of one writer, or of several that no prefix tells apart."""

    def __init__(self) -> None:
        self.errors: list[LogError] = []
        self._open: _Open | None = None
        # The error whose message may go on.
        self._current: LogError | None = None
        self._link: Link | None = None
        self._above: list[str] = []
        # Tracebacks that began while another was open, and the error that ended that one.
        self._overlapping = 0
        self._mixed_with: LogError | None = None

    def read(self, line: Line) -> None:
        text = line.text.strip()
        if link := LINK.match(text):
            self.interrupt()
            self._link = "cause" if link[1] else "context"
        elif _HEADER.search(text) and not phrases.QUOTED_TRACEBACK.search(text):
            self._read_header(line)
            if frame := _FRAME.search(text):
                self._read_frame(line, frame)
        elif frame := _FRAME.search(text) or _OTHER_FRAME.match(text):
            self._read_frame(line, frame)
        elif self._open:
            self._read_inside(line, self._open)
        else:
            self._read_outside(line)
        self._above = [*self._above[-2:], text]

    def interrupt(self) -> None:
        """End the open traceback. Any name will do for its exception, as no sure one came."""
        opened, self._open = self._open, None
        self._current = None
        if not (opened and opened.frames):
            return
        if not opened.has_header:
            # TensorFlow's message has the frames that made an operation, and then what it did.
            said = [line for line in opened.strays if not line.text.startswith("Node: ")]
            if said and opened.link == "inner" and "Detected at node" in opened.heading:
                self._add(said[0], opened)
            return
        for at, line in enumerate(opened.strays):
            name = _EXCEPTION.match(line.text.strip())
            if name and not _NO_CLASS.match(name[1]):
                self._add(line, opened)
                for later in opened.strays[at + 1 :]:
                    self._read_outside(later)
                return

    def _read_header(self, line: Line) -> None:
        if self._open and self._open.has_header and not self._open.strays:
            self._overlapping += 1
            return
        if self._open:
            self.interrupt()
        name = _EXCEPTION.match(line.text.strip())
        if name and _SURELY_A_CLASS.search(name[1]):
            self._add(line, None)
        self._begin(line, has_header=True)

    def _begin(self, line: Line, *, has_header: bool) -> _Open:
        link = self._link or ("inner" if self._is_quoted(line) else None)
        before_header = _HEADER.split(line.text)[0].strip() if has_header else ""
        heading = "\n".join(filter(None, [*self._above, before_header]))
        self._open = _Open(line, heading, has_header, link)
        self._link = self._current = None
        return self._open

    def _is_quoted(self, line: Line) -> bool:
        outer = self._current
        if outer is None or len(outer.more) > 4 or "ChildFailedError" in outer.title:
            return False
        if line.text.lstrip().startswith("Original Traceback"):
            return True
        if _QUOTES_ANOTHER.search(outer.title):
            return True
        said = [line.text for line in outer.more if re.search(r"\w", line.text)]
        last = said[-1] if said else outer.title
        return outer.title.endswith(":") and (last.endswith(":") or "most recent call" in last)

    def _read_frame(self, line: Line, found: re.Match[str]) -> None:
        opened = self._open or self._begin(line, has_header=False)
        # rich wraps a long path.
        start = _START_OF_PATH.match(self._above[-1]) if self._above else None
        path = start[1] + found[1] if start else found[1]
        opened.frames.append(Frame(path, int(found[2]), found[3] or "", line))
        # A frame may have been written onto the end of another line.
        opened.indent = _indent(line) or (2 if found.start() else 0)
        opened.strays.clear()

    def _read_inside(self, line: Line, opened: _Open) -> None:
        text = line.text.strip()
        is_code = opened.frames and not opened.strays and _indent(line) > opened.indent
        if is_code or text.startswith(_BOX):
            if opened.frames and (is_code or "❱" in text):
                opened.frames[-1].code = opened.frames[-1].code or text.strip("│❱ 0123456789")
            return
        name = _EXCEPTION.match(text)
        if name and _SURELY_A_CLASS.search(name[1]):
            self._open = None
            self._add(line, opened)
            return
        opened.strays.append(line)
        first = _EXCEPTION.match(opened.strays[0].text.strip())
        is_named = first and not _NO_CLASS.match(first[1])
        if len(opened.strays) > (2 if is_named or not opened.has_header else _MOST_STRAY_LINES):
            self.interrupt()

    def _read_outside(self, line: Line) -> None:
        text = line.text.strip()
        name = _EXCEPTION.match(text)
        current = self._current
        if name and _LONE_CLASS.search(name[1]) and (":" in text or name[1] == "AssertionError"):
            is_inner = current and not current.more and current.title.endswith(":")
            self._add(line, None).link = "inner" if is_inner else self._link
            self._link = None
        elif current and _TEST_RESULT.match(text) and len(current.more) < 4:
            current.fate = Fate.FAILED_TEST if current.frames else current.fate
            self._current = None
        elif current and len(current.more) < _MOST_MESSAGE_LINES and phrases.may_go_on(text):
            current.more.append(line)
        else:
            self._current = None

    def _add(self, line: Line, opened: _Open | None) -> LogError:
        column = _indent(line)
        while shuffled := _SHUFFLED.match(line.text, column):
            column = shuffled.end()
        is_assertion = phrases.ASSERTION.match(line.text, column)
        error = LogError(line, Fate.UNCAUGHT if is_assertion else Fate.MENTIONED, column)
        if opened:
            error.frames, error.heading, error.link = opened.frames, opened.heading, opened.link
            error.first = opened.first.index
            error.fate = _fate(error, opened)
        self._untangle(error)
        self.errors.append(error)
        self._current = error
        return error

    def _untangle(self, error: LogError) -> None:
        """Where tracebacks were shuffled together, a frame may belong to any of them."""
        other, self._mixed_with = self._mixed_with, None
        if other and error.first - other.last <= _MOST_STRAY_LINES:
            error.fate, error.link = other.fate, None
            if error.title != other.title:
                error.frames, other.frames = [], []
        if self._overlapping:
            self._overlapping -= 1
            self._mixed_with = error


def _indent(line: Line) -> int:
    return len(line.text) - len(line.text.lstrip())


def _fate(error: LogError, opened: _Open) -> Fate:
    just_above = "\n".join(opened.heading.split("\n")[-1:])
    top = error.frames[0].function if error.frames else ""
    prefix = error.line.prefix
    if _IGNORED.search(just_above) or _IGNORED_IN.fullmatch(top) or phrases.is_warning(prefix, ""):
        return Fate.IGNORED
    if _TEST.search(opened.heading):
        return Fate.FAILED_TEST
    if _WORKER.search(just_above):
        return Fate.ENDED_WORKER
    # By chance, a warning often comes right before an uncaught error.
    is_import = error.frames and error.frames[0].code.startswith(("import ", "from "))
    if phrases.logs_a_failure(just_above) and (is_import or "WARN" not in just_above):
        return Fate.CAUGHT
    if top == "<module>" and _IMPORTED.search(error.frames[0].path) and "[rank" not in prefix:
        return Fate.CAUGHT
    # A syntax error in the main script has one frame, with no function.
    if error.frames and (not top or _ENTRY_POINT.fullmatch(top)):
        # torch's hook for uncaught exceptions writes this prefix.
        return Fate.ENDED_WORKER if re.search(r"\[rank\d+\]: $", prefix) else Fate.UNCAUGHT
    return Fate.CAUGHT
