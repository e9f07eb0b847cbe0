"""Lines for a terminal about what happened inside cells: tests, steps, services and stacks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from rich.text import Text

from matrixkit.judge.logs.log_tail import lines_of
from matrixkit.model.result import Result
from matrixkit.model.text import counted, one_line, plain, some
from matrixkit.record.record import Record
from matrixkit.report import analysis, excerpts, failed_tests, inside, wording
from matrixkit.report.failed_tests import Hit, SharedError

_LABEL_WIDTH = 10
_MAX_ERRORS_IN_FULL = 6
_MAX_ERRORS = 16
# The errors share this many lines of names, and of tracebacks.
_NAME_LINES = 12
_TRACEBACK_LINES = 12
_MAX_PARTS = 6
_PART_LINES = 3
_MAX_STANDSTILLS = 6
_MAX_FLAKY = 5
# In a traceback: the marks under a line of code, and pytest's closing line with the place.
_REPEATS = re.compile(r"[\s^~]+|\S+:\d+: \w*")


def field(name: str, value: str | Text) -> Text:
    """Make a line with a label, or one that goes on under the last."""
    label = f"  {name}: " if name else ""
    return Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), value)


def quoted(lines: Iterable[str], indent: int = 2) -> Iterator[Text]:
    return (Text(f"{' ' * indent}| {line}", "dim") for line in lines)


def adds_to(reason: str, lines: Sequence[str]) -> bool:
    """Whether these lines of a log are more than the evidence that the reason quotes."""
    return len(lines) != 1 or one_line(lines[0]).rstrip("…") not in reason


def relative(path: Path, here: Path) -> str:
    return plain(str(path.relative_to(here) if path.is_relative_to(here) else path))


def where(record: Record, result: Result, here: Path) -> Iterator[Text]:
    """Yield the failed frame and command, the stacks, and the steps and services."""
    for name, value in wording.places(result.outcome).items():
        yield field(name, one_line(value))
    yield from _labelled("stacks", _stacks(result))
    yield from parts(record, result, here)


def parts(record: Record, result: Result, here: Path) -> Iterator[Text]:
    views = inside.parts(result)
    shown = views if len(views) <= _MAX_PARTS else inside.red_parts(result)[:_MAX_PARTS]
    untold = inside.untold_parts(result)
    width = max((len(one_line(view.title, 50)) for view in shown), default=0)
    for number, view in enumerate(shown):
        reason = one_line(view.reason, 200) if view in untold else ""
        line = Text.assemble(
            one_line(view.title, 50).ljust(width + 2),
            (view.status.value.ljust(9), wording.STYLES[view.status]),
            f"{view.time}  {reason}",
        )
        line.rstrip()
        yield field("" if number else "parts", line)
        lines = excerpts.of_part(record, view.part, _PART_LINES) if view in untold else []
        if adds_to(reason, lines):
            yield from quoted(lines, _LABEL_WIDTH)
        log = record.file(view.part.log)
        if log and view.kind == "service" and view.status.is_red:
            yield field("", Text(f"its log: {relative(log, here)}", "dim"))
    if rest := len(views) - len(shown):
        yield field("" if shown else "parts", Text(f"{rest} more are in the HTML report", "dim"))


def errors(record: Record, found: Sequence[SharedError], command: str) -> Iterator[Text]:
    """Yield the failed tests by error. `command` prints the page that has them all."""
    if not found:
        return
    yield from (Text(), Text(failed_tests.headline(found), "bold red"))
    in_full = found[:_MAX_ERRORS_IN_FULL]
    most_names = max(2, _NAME_LINES // len(in_full))
    most_lines = _TRACEBACK_LINES // len(in_full)
    tracebacks = failed_tests.tracebacks(record, (error.first for error in in_full), 8000)
    for error in in_full:
        traceback = tracebacks.get((error.first.cell.id, error.first.failure.name), "")
        yield Text()
        yield from _error(record, error, most_names, _gist(traceback, error.message, most_lines))
    if brief := found[_MAX_ERRORS_IN_FULL:_MAX_ERRORS]:
        yield Text()
        yield from map(_brief_error, brief)
    if rest := found[_MAX_ERRORS:]:
        tests = counted(sum(len(error.hits) for error in rest), "test")
        yield Text(f"and {counted(len(rest), 'more error')}, in {tests}")
    if brief or any(len(error.by_name) > most_names for error in in_full):
        yield Text.assemble(
            "\n", ("every failed test, with its traceback: ", "dim"), plain(command)
        )


def flaky(record: Record) -> Iterator[Text]:
    found = failed_tests.flaky(record)
    label = ("flaky".ljust(_LABEL_WIDTH), "yellow")
    for name, cells in islice(found.items(), _MAX_FLAKY):
        remark = f"  passed only when tried again, in {some(cells, 3)}"
        yield Text.assemble(label, failed_tests.short_name(name), (remark, "dim"))
    if len(found) > _MAX_FLAKY:
        yield Text.assemble(label, f"and {counted(len(found) - _MAX_FLAKY, 'more test')}")


def first_failure(result: Result) -> Iterator[Text]:
    """Yield a line for a cell that has just ended, with a new failure if there is one."""
    failures = failed_tests.failures_of(result)
    if failures:
        failure = min(failures, key=lambda each: each.trend != "new")
        name = failed_tests.short_name(failure.name)
        yield field("", Text(f"{name}  {one_line(failure.message, 120)}", "dim"))


def _error(
    record: Record, error: SharedError, most_names: int, traceback: Sequence[str]
) -> Iterator[Text]:
    yield Text(one_line(error.message, 400), "bold")
    yield from quoted(wording.narrowed(line, 200) for line in traceback)
    if other := error.other_wording:
        yield field("also", one_line(other, 200))
    if error.place:
        yield field("at", one_line(error.place))
    yield field("hits", Text.assemble(error.size, _tags(error.tags)))
    shared = analysis.values_of_error(record, error.cell_ids)
    remark = f"  ({one_line(shared)})" if shared else ""
    yield field("cells", Text.assemble(some(error.cell_ids, 4), (remark, "dim")))
    lines = [_test(name, hits, error) for name, hits in islice(error.by_name.items(), most_names)]
    if rest := len(error.by_name) - len(lines):
        lines[-1].append(f"  and {rest} more", "dim")
    yield from _labelled("tests", lines)


def _gist(traceback: str, message: str, most: int) -> list[str]:
    """Keep the code that failed, and what the message and the frame do not say already."""
    lines = [line for line in lines_of(traceback) if not _REPEATS.fullmatch(line)]
    lines = [line for line in lines if one_line(line.removeprefix("E ")) != one_line(message)]
    # pytest marks the line that failed, and explains below it.
    marked = [at for at, line in enumerate(lines) if line.startswith(">")]
    if not marked:
        return lines[-most:]
    # An assertion of plain values is its own message.
    kept = lines[marked[-1] :]
    return [line for line in kept if one_line(line.removeprefix(">")) != one_line(message)][:most]


def _test(name: str, hits: Sequence[Hit], error: SharedError) -> Text:
    own = failed_tests.tags([hit.failure for hit in hits])
    return Text.assemble(failed_tests.short_name(name), _tags([] if own == error.tags else own))


def _brief_error(error: SharedError) -> Text:
    name = failed_tests.short_name(error.first.failure.name, 100)
    example = f"  {name} in {plain(error.first.cell.id)}"
    size = f"{counted(len(error.hits), 'test')} ".ljust(_LABEL_WIDTH)
    return Text.assemble(size, (one_line(error.message, 100), "bold"), _tags(error.tags), example)


def _tags(tags: Sequence[str]) -> Text:
    words = (Text(tag, "bold red" if tag.endswith("new") else "dim") for tag in tags)
    return Text.assemble("  " if tags else "", Text(", ", "dim").join(words))


def _stacks(result: Result) -> Iterator[Text]:
    found = inside.main_standstills(result)
    for each in found[:_MAX_STANDSTILLS]:
        yield Text.assemble((one_line(each.who, 100), "bold"), f" at {one_line(each.place)}")
    if rest := found[_MAX_STANDSTILLS:]:
        yield Text(f"and {counted(len(rest), 'more place')}, in the HTML report", "dim")


def _labelled(name: str, lines: Iterable[Text]) -> Iterator[Text]:
    return (field("" if number else name, line) for number, line in enumerate(lines))
