"""Reading the last words of processes that crashed outside Python."""

from __future__ import annotations

import re
from collections.abc import Sequence

from matrixkit.judge.logs.log_error import Fate, Frame, LogError
from matrixkit.judge.logs.log_lines import Line

_CRASH = re.compile(
    r"Fatal Python error: |Windows fatal exception: |terminate called |terminating (?:with|due to)"
    r"|Check failed: |LLVM ERROR: | panicked at |Assertion [`'].* failed|Assertion failed: "
    r"|Segmentation fault|Bus error|Illegal instruction|Floating point exception"
    r"|Caught signal \d|\*\*\* SIG(?:SEGV|BUS|ILL|FPE)|ERROR: \w+Sanitizer"
    r"|double free or corruption|free\(\): |malloc\(\): |corrupted (?:size|double-linked)"
    r"|munmap_chunk\(\): |stack smashing detected|OMP: Error #|symbol lookup error"
    r"|_ASSERT\(.*\) failed"
)
_AT_START = re.compile(
    r" *(?:what\(\): |F\d{4} [\d:.]+ |\d{4}-[\d-]+ [\d:.]+: F |panic: |fatal error: [a-z ]+$"
    r'|Exception in thread "|--- FAIL: |\S+:\d+: Failure$)'
)
_HEAD = re.compile(
    r" *what\(\): +|(?:F\d{4} |\d{4}-[\d-]+ [\d:.]+: F )[^\]]*\] |.*?\] (?=Check failed)"
    r"|.*?(?=Fatal Python error)"
)
_OPENING = re.compile(r"terminate called|\*\*\* SIG")
_SAYS_MORE = re.compile(r"what\(\):|Fatal Python error: (?!Aborted)")
# After these, the message is on the next line.
_MESSAGE_FOLLOWS = re.compile(r"panicked at \S+:$|: Failure$|--- FAIL: ")
_THREAD = re.compile(r"(?:Current thread|Stack) .*\(most recent call first\)")
_FRAME = re.compile(r' *File "([^"]{1,500})", line (\d{1,9}) in (\S+)')
_MOST_DUMP_LINES = 2000
_MOST_CRASHES = 200


def read_crashes(lines: Sequence[Line]) -> list[LogError]:
    crashes: list[LogError] = []
    for at, line in enumerate(lines):
        if not (_AT_START.match(line.text) or _CRASH.search(line.text)):
            continue
        # A traceback may quote these words, and so may an exception's message.
        if re.match(r"    +\S.*[\"']|[\w.]+(?:Error|Exception): |.*\b(?:WARN|Warning)", line.text):
            continue
        following = [each for each in lines[at + 1 : at + 9] if each.source == line.source]
        if _OPENING.search(line.text) and any(_SAYS_MORE.search(each.text) for each in following):
            continue
        head = _HEAD.match(line.text)
        crash = LogError(line, Fate.UNCAUGHT, head.end() if head else 0)
        if _MESSAGE_FOLLOWS.search(line.text) or "what():" in line.text:
            crash.more = [each for each in following[:2] if not each.text.startswith("note: ")]
        crash.frames = _dumped_frames(lines[at + 1 : at + _MOST_DUMP_LINES], line.source)
        crashes.append(crash)
        if len(crashes) == _MOST_CRASHES:
            break
    return crashes


def _dumped_frames(lines: Sequence[Line], source: str) -> list[Frame]:
    """Read the stack of the thread that crashed, if faulthandler printed it."""
    own = [line for line in lines if line.source == source]
    if not any("(most recent call first)" in line.text for line in own[:6]):
        return []
    start = next((at for at, line in enumerate(own) if _THREAD.match(line.text)), len(own))
    frames = []
    for line in own[start + 1 :]:
        if found := _FRAME.match(line.text):
            frames.append(Frame(found[1], int(found[2]), found[3], line))
        elif not line.text.startswith(" "):
            break
    return frames[::-1]
