"""An error that a log shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from matrixkit.judge.logs.log_lines import Line

# More of what follows an error is shown than is trusted to be its message.
_MESSAGE_LINES = 4


@dataclass(slots=True)
class Frame:
    path: str
    number: int
    function: str
    line: Line
    # The statement that the traceback quotes.
    code: str = ""


class Fate(Enum):
    """What the way in which an error was printed tells of its effect."""

    # Python says that it ignored it, or it was logged as a warning.
    IGNORED = auto()
    # A line of some tool or logger, with no traceback.
    MENTIONED = auto()
    # Its traceback starts below the top of the program, so something caught and printed it.
    CAUGHT = auto()
    # Its traceback starts at the top of the program or a thread, or it is a native crash.
    UNCAUGHT = auto()
    ENDED_WORKER = auto()
    FAILED_TEST = auto()


# How an exception is tied to the one printed before it: raised from it, while handling it, or
# quoted in its message.
Link = Literal["cause", "context", "inner"]


@dataclass(eq=False)
class LogError:
    # The line that names it, and where in that line's text.
    line: Line
    fate: Fate
    column: int = 0
    # The lines that follow, and may be more of its message.
    more: list[Line] = field(default_factory=list)
    # Outermost first.
    frames: list[Frame] = field(default_factory=list)
    # The frames of the processes that passed it on, and of the exceptions that it led to.
    outer_frames: list[Frame] = field(default_factory=list)
    # The indexes of the first and last lines of all that was printed for it.
    first: int = -1
    last: int = -1
    # The lines just above its traceback.
    heading: str = ""
    link: Link | None = None
    # The errors that it was turned into, in order.
    led_to: list[LogError] = field(default_factory=list)
    # What then went wrong in handling it. It is shown, and has no say in whose fault it was.
    in_handler: LogError | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        self.first = self.line.index if self.first < 0 else self.first
        self.last = max(self.last, self.line.index)
        self.rank = self.line.rank if self.rank is None else self.rank

    @property
    def title(self) -> str:
        return self.line.text[self.column :].strip()

    @property
    def message(self) -> str:
        return "\n".join([self.title, *(line.text for line in self.more[:_MESSAGE_LINES])])

    @property
    def chain(self) -> list[LogError]:
        return [self, *self.led_to]

    @property
    def all_frames(self) -> list[Frame]:
        return [*self.outer_frames, *self.frames]
