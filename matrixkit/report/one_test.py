"""The arguments that make a cell's pytest run one failed test, and no other."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from matrixkit.agent.log import tail
from matrixkit.agent.masking import MASK
from matrixkit.model.result import Result, Status
from matrixkit.model.settings import Settings
from matrixkit.model.shell import step_arguments, takes_arguments
from matrixkit.model.text import plain, without_colour
from matrixkit.record.cases import read_cases
from matrixkit.record.record import Record

# As pytest wrote it: not a module, and not a name that was cut short or told from its twin.
_NODE_ID = re.compile(r"[^:]+(?:::\w+)+(?:\[.*\])?")
_KEYWORD = re.compile(r"[\w:+.\[\]/-]+")
_PYTEST = re.compile(r"(?:\S*/)?py\.?test")
_BEFORE_A_PROGRAM = re.compile(r"-m|run|exec|time|env|&&|\w+=.*|.*;")
_RUNNERS = ("uv", "poetry", "pdm", "pixi", "hatch", "xvfb-run", "timeout")
_ALL_ARGUMENTS = re.compile(r"\$\{?@")
_ANY_ARGUMENT = re.compile(r"\$\{?[@*1-9]")
_SUMMARY = re.compile(r"\b\d+ (?:failed|passed|errors?)\b.* in \d+\.\d\ds")
_LEFT_SOME_OUT = re.compile(r"stopping after \d+ failures|Interrupted|\d+ deselected")
_MOST_EXCLUDED = 2


def narrowing(record: Record, settings: Settings, result: Result) -> list[str]:
    """Return nothing unless the cell's arguments reach one pytest, in which a test failed."""
    tests = result.tests
    if not (tests and tests.failures and result.status.is_failure and settings.collect_tests):
        return []
    if record.plan.arguments and tests.passed + tests.failed == 1:
        return []
    words = _pytest_command(settings)
    failures = sorted(tests.failures, key=lambda failure: failure.trend != "new")
    node_id = next((each.name for each in failures if _is_node_id(each.name)), None)
    if words is None or node_id is None:
        return []
    # A second -k would replace the first, and bring back tests of which nothing is known.
    has_keywords = any(word.startswith("-k") for word in (*words, *settings.args))
    if not has_keywords and _ran_every_test(record, result):
        names = [case.name for case in read_cases(record.file(tests.file))]
        if node_id in names and (expression := _expression(node_id, names)):
            return ["-k", expression]
    return ["-p", "matrixkit_only", f"--only-test={node_id}"]


def _is_node_id(name: str) -> bool:
    return bool(_NODE_ID.fullmatch(name)) and plain(name) == name and MASK.decode() not in name


def _pytest_command(settings: Settings) -> list[str] | None:
    """Return the words of the cell's only pytest command, if no other gets its arguments."""
    if settings.shell not in ("bash", "sh"):
        return None
    if settings.steps:
        given = step_arguments(settings.steps, settings.shell, ["-k"])
        takers = [step.run for step, args in zip(settings.steps, given, strict=True) if args]
    else:
        takers = [settings.run] if takes_arguments(settings.run, settings.shell) else []
    every_line = [line for script in settings.main_scripts for line in _lines(script)]
    commands = [line for line in every_line for _ in range(_count_pytests(_words(line)))]
    if len(commands) != 1 or len(takers) != 1 or commands[0] not in _lines(takers[0]):
        return None
    naming = [line for line in _lines(takers[0]) if _ANY_ARGUMENT.search(line)]
    if naming and (naming != commands or not _ALL_ARGUMENTS.search(commands[0])):
        return None
    return _words(commands[0])


def _lines(script: Sequence[str]) -> list[str]:
    return "\n".join(script).replace("\\\n", " ").splitlines()


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line, comments=True)
    except ValueError:
        return []


def _count_pytests(words: Sequence[str]) -> int:
    """Count where pytest is the program, and not a word as in `pip install pytest`."""
    is_runner = bool(words) and words[0] in _RUNNERS and not {"install", "add"} & set(words)
    count = 0
    for before, word in zip(["exec", *words], words, strict=False):
        is_program = _BEFORE_A_PROGRAM.fullmatch(before) or (is_runner and before != "--with")
        count += bool(is_program and _PYTEST.fullmatch(word))
    return count


def _ran_every_test(record: Record, result: Result) -> bool:
    attempt = result.deciding_attempt
    log = record.file(attempt.log) if attempt else None
    if log is None or result.status is Status.TIMEOUT:
        return False
    end = without_colour(tail(log, 16 << 10))
    return bool(_SUMMARY.search(end)) and not _LEFT_SOME_OUT.search(end)


def _expression(node_id: str, names: Iterable[str]) -> str | None:
    """Find a short `-k` that only this test fits. pytest looks for each word within any name."""
    *places, test = _keywords(node_id)
    rivals = [_keywords(name) for name in names if name != node_id and test.lower() in name.lower()]
    terms = [test]
    for place in reversed(places):
        if any(not _fits(place, rival) for rival in rivals):
            terms.insert(0, place)
            rivals = [rival for rival in rivals if _fits(place, rival)]
    excluded: list[str] = []
    for rival in rivals:
        if not any(_fits(word, rival) for word in excluded):
            excluded.append(rival[-1].partition("[")[0])
        if len(excluded) > _MOST_EXCLUDED:
            return None
    if any(_fits(word, [*places, test]) for word in excluded):
        return None
    if not all(_KEYWORD.fullmatch(word) and word[0] != "-" for word in (*terms, *excluded)):
        return None
    return " and ".join([*terms, *(f"not {word}" for word in excluded)])


def _keywords(node_id: str) -> list[str]:
    """Return the names of its file, its classes and itself. Not every pytest matches folders."""
    address, bracket, parameters = node_id.partition("[")
    path, *inside = address.split("::")
    names = [path.rpartition("/")[2], *inside]
    return [*names[:-1], names[-1] + bracket + parameters]


def _fits(word: str, keywords: Iterable[str]) -> bool:
    return any(word.lower() in each.lower() for each in keywords)
