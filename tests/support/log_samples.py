"""Reads the sample logs in tests/judge/logs. All are model-written, and model-labelled.

A sample starts with `### NAME`. Then come `= CAUSE FAULT` if a rule must apply, `+ WORDS` that
the reason must hold, and `- WORDS` that it must not. The log follows an empty line.
In the log, `@top`, `@caught`, `@training` and `@torchrun` stand for the texts below, and each
line of those gets what stood before the `@`.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from support.logs import prefixed, torchrun

_HEADER = "Traceback (most recent call last):\n"
_IN_STEP = '  File "/workspace/train.py", line 52, in step\n    work()'
_SHORTHAND = {
    "top": f'{_HEADER}  File "/workspace/train.py", line 9, in <module>\n    main()\n{_IN_STEP}',
    "caught": _HEADER + _IN_STEP,
    "training": "".join(f"step {step} loss 2.{step}\n" for step in range(12)),
    "torchrun": torchrun(),
}


@dataclass(frozen=True)
class Sample:
    name: str
    log: str
    verdict: tuple[str, ...] | None
    held: list[str]
    absent: list[str]


def samples():
    for path in sorted(Path(__file__).parents[1].glob("judge/logs/*.txt")):
        for text in re.split(r"(?m)^### ", path.read_text(encoding="utf-8"))[1:]:
            yield _sample(text)


def _sample(text):
    head, _, log = text.partition("\n\n")
    name, *lines = head.splitlines()
    verdict, held, absent = ([line[2:] for line in lines if line[0] == mark] for mark in "=+-")
    log = re.sub(
        rf"(?m)^(.*)@({'|'.join(_SHORTHAND)})\n", lambda at: prefixed(at[1], _SHORTHAND[at[2]]), log
    )
    return Sample(name, log, tuple(verdict[0].split()) if verdict else None, held, absent)
