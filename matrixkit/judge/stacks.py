"""Where each Python process was when its time ran out, from the stacks that faulthandler wrote."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from matrixkit.agent.diagnosis import DIAGNOSIS_MARK
from matrixkit.executors.multi_node.process import PID_STRIDE
from matrixkit.judge.frames import describe, is_users
from matrixkit.model.result import Outcome, Stack
from matrixkit.model.text import one_line, some

_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):$", re.M)
_FRAME = re.compile(r'^ +File "(.*)", line (\d+) in (.*)$', re.M)
_IN_LOG = re.compile(rf"^{DIAGNOSIS_MARK} Python stacks of process (\d{{1,18}}) ---$", re.M)
_LIBRARY_FOLDER = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3[\d.]+t?)/")
_MOST_STACKS, _MOST_FRAMES, _MOST_PLACES = 256, 12, 4


@dataclass(frozen=True)
class Dump:
    """All threads of one process. The text is masked."""

    # Such as "rank 1" or "process 412".
    process: str
    text: str
    # Of several, the one that the process is on.
    worker: int | None = None

    @classmethod
    def of_process(cls, pid: int, text: str, worker: int | None) -> Dump:
        where = "" if worker is None else f" of worker {worker}"
        return cls(f"process {pid}{where}", text, worker)

    @property
    def for_log(self) -> str:
        return f"{DIAGNOSIS_MARK} Python stacks of {self.process} ---\n{self.text.rstrip()}"


def dumps_in_log(text: str, *, has_several_workers: bool = False) -> Iterator[Dump]:
    """Find those of the processes that lacked our hooks, and so printed theirs."""
    _, *pieces = _IN_LOG.split(text)
    for number, dumped in zip(pieces[::2], pieces[1::2], strict=True):
        worker, pid = (
            divmod(int(number), PID_STRIDE) if has_several_workers else (None, int(number))
        )
        yield Dump.of_process(pid, dumped, worker)


def stacks_of(dumps: Sequence[Dump], workspace: str) -> tuple[Stack, ...]:
    """Return one thread of each process. Those that are in the user's code come first."""
    stacks = [stack for dump in dumps if (stack := _stack(dump, workspace))]
    return tuple(sorted(stacks, key=lambda stack: stack.own_frame is None)[:_MOST_STACKS])


def _stack(dump: Dump, workspace: str) -> Stack | None:
    threads = [_FRAME.findall(text) for text in _THREAD.split(dump.text)[1:]]
    # The main thread is printed last. In a server or an actor, another may do the work.
    threads = [frames for frames in reversed(threads) if frames]
    own = [frames for frames in threads if any(is_users(path) for path, _, _ in frames)]
    if not threads:
        return None
    frames = (own or threads)[0]
    names = [
        one_line(describe(_LIBRARY_FOLDER.sub("", path), int(line), name, workspace))
        for path, line, name in frames
    ]
    own_names = (name for name, frame in zip(names, frames, strict=True) if is_users(frame[0]))
    return Stack(
        process=dump.process, frames=tuple(names[:_MOST_FRAMES]), own_frame=next(own_names, None)
    )


def with_stacks(outcome: Outcome, stacks: Sequence[Stack]) -> Outcome:
    """Add to a timeout's reason where in the user's code its processes were."""
    places = defaultdict(list)
    # Ranks first, as a process without one is often their launcher or a data loader.
    for stack in sorted(stacks, key=lambda stack: "rank" not in stack.process):
        if stack.own_frame:
            places[stack.own_frame].append(stack.process)
    if not places:
        return outcome
    phrases = [f"{some(processes, 3)} at {frame}" for frame, processes in places.items()]
    reason = "; ".join([outcome.reason or "", *phrases[:_MOST_PLACES]])
    detail = outcome.detail or outcome.reason
    return replace(outcome, reason=reason, detail=detail, frame=outcome.frame or next(iter(places)))
