"""Taking off what launchers and loggers put before each line, and telling who wrote it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_TIME = r"(?:\d{2,4}[-/]\d\d(?:[-/]\d\d)?[T _])?\d\d:\d\d:\d\d(?:[.,:]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LEVEL = r"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_KNOWN = (
    # torchrun, Open MPI, Horovod, MPICH, xdist and the like.
    r"\[(?:\d+,)?\d+\] ?<std(?:out|err)>: ?",
    r"\[(?:[Rr]ank|RANK|default|gw)? ?\d{1,6}\]:? ?",
    r"\[[\w.-]{1,80}@\d+,\d+\] ?<std(?:out|err)>: ?",
    # srun --label
    r" {0,3}\d{1,5}:(?: |$)",
    # Ray, vLLM and SkyPilot.
    r"\((?:[^()]{0,120}[ ,])?pid=\d+[^()]{0,80}\)(?: |$)",
    r"\((?:raylet|autoscaler)[^()]{0,80}\) ",
    rf"{_LEVEL} \d\d-\d\d [\d:.]+ \[?[\w./-]{{1,120}}:\d+\](?: |$)",
    # glog's format, as torch's own loggers have it. A fatal line keeps it, to be known by it.
    r"[IWE]\d{4} [\d:.]+ +\d+ [^\] ]{1,200}:\d+\](?: \[\d+/\d+(?:_\d+)?\])?(?: |$)",
    r"\[[IWE](?:\d{3,4} [\d:.]+)? [\w./]{1,80}:\d+\] ",
    # Docker Compose, BuildKit, kubectl and CI services.
    r"[a-z][\w.-]{0,60}(?:[-_]\d+ +| {2,})\|(?: |$)",
    r"#\d+ \d+\.\d+(?: |$)",
    r"\[pod/[^\] ]{1,200}\] ",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z(?: |$)",
    # The margin of an exception group.
    r" {2,12}(?:\|(?: |$)|\+ (?=Exception Group))",
)
# A progress bar does not end its line, so the next message follows it there.
_BAR = re.compile(r".*(?:it/s|s/it|B/s|s/s)(?:, [^\]]{0,200})?\] *(?=[^\s\]])|.*\d(?=curl: \()")
_HEADER = re.compile(r"(?:Traceback|Stack|(?:Current t|T)hread 0x\w+) \(most recent call ")
_FRAME = re.compile(r'  File "')
_HOST = re.compile(r"(localhost|[a-z\d][a-z\d]*(?:[.-][a-z\d]+)+|[a-z]+\d+):(?: |$)")
_FILE_NAME = re.compile(
    r"\.(?:py|sh|cc?|cpp|cu|h|so|txt)$|^(?:python|pip|apt|git|nvidia|ld\b|cc1|py\d)"
)
_STAMP = re.compile(rf"\[?(?:[A-Z][a-z]{{2}} [ \d]\d )?{_TIME}\]?(?: |$)")
_NOT_IDENTITY = re.compile(
    rf"\[[IWE][\d :.]+[\w./]+:\d+\]|[A-Z][a-z]{{2}} [ \d]\d |"
    rf"[IWE]\d{{4}} [\d:.]+ +\d+ \S+\]( \[[\d/_]+\])?|{_TIME}|{_LEVEL}|\[?[\w./-]+\.py:\d+\]?"
    r"|(?<=\d) \d+\.\d+|\d+\.\d+s\b|<std\w+>|[\s|+:\[\]]"
)
# In the order of trust: a launcher's own number may count nodes, or the ranks of one node.
_RANKS = (
    re.compile(r"\[rank ?(\d{1,6})\]", re.IGNORECASE),
    re.compile(r"(?:\brank[=_ :]?|Worker\w{0,12}_[TP]P|\bTP)(\d{1,6})(?!\d)", re.IGNORECASE),
    re.compile(r"\[default(\d{1,6})\]|,(\d{1,6})\] ?<std"),
    re.compile(r"^ *\[?(\d{1,5})(?:\]|: |:$)"),
)
_MOST_SHAPES = 16
_LONGEST = 200


class Prefix(NamedTuple):
    length: int
    # The same for all lines of one process, as far as the prefix tells. Empty if it does not.
    source: str
    rank: int | None


class Prefixes:
    """Knows the common prefixes, and learns others from the log's own tracebacks."""

    def __init__(self, lines: Sequence[str] = ()) -> None:
        shapes = [*_learnt_shapes(lines), *_KNOWN, *_hosts(lines), *_stamps(lines)]
        self._pattern = re.compile(f"(?:{'|'.join(shapes)}){{0,6}}")

    def of(self, line: str) -> Prefix:
        bar = _BAR.match(line) if "/s" in line or "s/it" in line or "curl: (" in line else None
        start = bar.end() if bar else 0
        found = self._pattern.match(line, start)
        assert found
        return Prefix(found.end(), *_writer(found[0]))


@lru_cache(maxsize=256)
def _writer(prefix: str) -> tuple[str, int | None]:
    ranks = (found for pattern in _RANKS if (found := pattern.search(prefix)))
    rank = next((int(found[found.lastindex or 0]) for found in ranks), None)
    source = _NOT_IDENTITY.sub("", prefix)
    # `torchrun --tee` and the rank's own hook both name it, and not on every line.
    return (source if rank is None else f"rank {rank}"), rank


def _learnt_shapes(lines: Sequence[str]) -> list[str]:
    """Whatever stands both before a traceback's first line and before a frame is a prefix."""
    headers = _shapes_before(_HEADER, lines)
    frames = _shapes_before(_FRAME, lines)
    shapes = [shape for shape in headers if shape in frames][:_MOST_SHAPES]
    return sorted(shapes, key=len, reverse=True)


def _shapes_before(pattern: re.Pattern[str], lines: Sequence[str]) -> dict[str, None]:
    starts = (line[: found.start()] for line in lines if (found := pattern.search(line)))
    return {_shape(start): None for start in starts if start.strip() and len(start) <= _LONGEST}


def _shape(prefix: str) -> str:
    """Make a pattern for the prefix, with any numbers in place of its own."""
    words = re.split(r" *\d+", prefix.rstrip())
    # One space belongs to the prefix. More are the line's own indentation.
    ending = "(?: |$)" if prefix.endswith(" ") else ""
    return r" {0,8}\d{1,20}".join(map(re.escape, words)) + ending


def _stamps(lines: Sequence[str]) -> list[str]:
    """A time on nearly every line is a prefix. On fewer, it starts a logger's record."""
    count = sum(bool(_STAMP.match(line)) for line in lines)
    return [_STAMP.pattern] if count > max(2, 0.9 * len(lines)) else []


def _hosts(lines: Sequence[str]) -> list[str]:
    """Find the names that pdsh puts first. Tools put their own names there, but not as often."""
    counts = Counter(found[1] for line in lines if (found := _HOST.match(line)))
    names = [name for name, count in counts.most_common(256) if count >= 3]
    return [rf"{re.escape(name)}:(?: |$)" for name in names if not _FILE_NAME.search(name)]
