"""The runs that a project keeps in `.matrixkit`, under ids that sort in the order of the runs."""

from __future__ import annotations

import calendar
import os
import posixpath
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from matrixkit.agent.locks import open_folder_lock, try_lock
from matrixkit.model.errors import UsageError
from matrixkit.model.text import digest, some
from matrixkit.record.format import RECORD_PARTS
from matrixkit.record.progress import is_held
from matrixkit.record.record import read_plan
from matrixkit.source.listing import STATE_FOLDER, list_source
from matrixkit.source.record_files import IGNORE_FILE, IGNORE_RULES, PLAN_FILE

RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
LATEST = "latest"
# A run that has no record after this long is taken to have been killed.
STARTING_SECONDS = 15.0
_SECOND = "%Y%m%d-%H%M%S"
# Three hexadecimal digits hold the fraction of a second, and three more are random.
_TICKS_PER_SECOND = 0x1000
_MAX_STARTS = 200
# Beside the records, a file with this ending says where `--output` put one.
_POINTER_SUFFIX = ".elsewhere"
_EARLIER = "this is an earlier run"


def new_run_id(now: float, after: Iterable[str] = ()) -> str:
    """Return an id for the time `now`, or just past the latest of `after` if that is later."""
    ticks = int(now * _TICKS_PER_SECOND)
    latest = max(filter(RUN_ID.fullmatch, after), default="")
    if latest[:-3] >= _time_part(ticks):
        ticks = _ticks(latest) + 1
    return _time_part(ticks) + secrets.token_hex(2)[:3]


def ids_matching(name: str, ids: Iterable[str]) -> list[str]:
    return [each for each in ids if each.startswith(name) or each.endswith(name)]


def _time_part(ticks: int) -> str:
    seconds, fraction = divmod(ticks, _TICKS_PER_SECOND)
    return f"{time.strftime(_SECOND, time.gmtime(seconds))}-{fraction:03x}"


def _ticks(run_id: str) -> int:
    second, _, rest = run_id.rpartition("-")
    try:
        seconds = calendar.timegm(time.strptime(second, _SECOND))
    except ValueError:
        # Someone has given a folder a name that only looks like an id.
        return int(time.time() * _TICKS_PER_SECOND)
    return seconds * _TICKS_PER_SECOND + int(rest[:3], 16)


@dataclass(frozen=True)
class Start:
    """Marks a run that was asked for, so that one that leaves no record is still known.

    Its name says all that is needed, as a full disk may only take an empty file.
    """

    path: Path

    @property
    def id(self) -> str:
        """It sorts before the id of the run's own record, and after those of all earlier runs."""
        return self.path.stem

    def is_for(self, output: Path | None) -> bool:
        return self.path.suffix == _suffix(output)

    def problem(self) -> str:
        """Return why the run could not start. Empty if it was killed, or has not got that far."""
        try:
            return self.path.read_text("utf-8", errors="replace")
        except OSError:
            return ""

    def set_problem(self, problem: str) -> None:
        with suppress(OSError):
            self.path.write_text(problem, "utf-8", errors="replace")

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()


def _suffix(output: Path | None) -> str:
    return f".{digest(str(output))}" if output else ".runs"


def _acquire(lock: int, folder: Path) -> None:
    # Someone who is asking whether it is live holds the lock for an instant.
    for _ in range(100):
        if try_lock(lock):
            return
        time.sleep(0.01)
    raise UsageError(f"another run is writing to {folder}", "name another folder")


def ignore_in_git(folder: Path) -> None:
    rules = folder / IGNORE_FILE
    # A full disk leaves it empty.
    if not rules.exists() or not rules.stat().st_size:
        rules.write_text("*\n")


class RunStore:
    def __init__(self, state: Path) -> None:
        self.state = state
        self._starts = state / "starts"
        self._runs = state / "runs"

    def ids(self) -> list[str]:
        """Return the run ids, oldest first."""
        names = os.listdir(self._runs) if self._runs.is_dir() else []
        ids = {name.removesuffix(_POINTER_SUFFIX) for name in names}
        return sorted(filter(RUN_ID.fullmatch, ids))

    def next_id(self, output: Path | None, after: Iterable[str] = ()) -> str:
        """Return an id that sorts after every earlier run's, whatever the clock says."""
        earlier = [*self.ids(), *(start.id for start in self.starts()), *after]
        # A record that is in the way will join this project's own.
        if output is not None and (plan := read_plan(output)):
            earlier.append(plan.run_id)
        return new_run_id(time.time(), earlier)

    def starts(self) -> list[Start]:
        """Return the start markers, oldest first."""
        try:
            names = sorted(os.listdir(self._starts))
        except OSError:
            return []
        starts = [Start(self._starts / name) for name in names]
        return [start for start in starts if RUN_ID.fullmatch(start.id)]

    def is_starting(self) -> bool:
        """Tell whether a run was asked for just now, and has neither a record nor an error yet."""
        for start in self.starts()[-1:]:
            has_record = any(self.folder(each) for each in self.ids() if each > start.id)
            with suppress(OSError):
                is_recent = abs(time.time() - start.path.stat().st_mtime) < STARTING_SECONDS
                return is_recent and not has_record and not start.problem()
        return False

    def mark_start(self, output: Path | None) -> Start:
        self._create()
        start = Start(self._starts / f"{self.next_id(output)}{_suffix(output)}")
        self._starts.mkdir(exist_ok=True)
        start.path.touch()
        self.remove_starts_before(start.id, output)
        for surplus in self.starts()[:-_MAX_STARTS]:
            surplus.remove()
        return start

    def remove_starts_before(self, run_id: str, output: Path | None) -> None:
        """Remove the markers that this run has superseded."""
        for start in self.starts():
            if start.id < run_id and start.is_for(output):
                start.remove()

    def folder(self, run_id: str) -> Path | None:
        """Return the record's folder, or None if it has gone or has no plan."""
        if (self._runs / run_id / PLAN_FILE).exists():
            return self._runs / run_id
        with suppress(OSError):
            folder = Path(os.fsdecode((self._runs / (run_id + _POINTER_SUFFIX)).read_bytes()))
            if (plan := read_plan(folder)) and plan.run_id == run_id:
                return folder
        return None

    def find(self, name: str | None, *, one_offs: bool = False) -> Path:
        """Return the record whose id starts or ends so, or else the latest.

        That is a repro or a run with arguments only with `one_offs`.
        """
        known = self.ids()
        if name is None or name == LATEST:
            problem = "this project has no run yet"
            for folder in filter(None, map(self.folder, reversed(known))):
                plan = None if one_offs else read_plan(folder)
                if not (plan and plan.is_one_off):
                    return folder
                problem = "this project has only repros and runs with arguments, which do not count"
            raise UsageError(problem, "start a run with 'matrixkit run'")
        found = {i: path for i in ids_matching(name, known) if (path := self.folder(i))}
        if len(found) > 1:
            raise UsageError(
                f"{name!r} fits {len(found)} runs: {some(sorted(found, reverse=True), 4)}",
                "give more of the id; its last six characters are enough",
            )
        if found:
            return found.popitem()[1]
        latest = f"the latest run is {known[-1]}" if known else "this project has no run yet"
        raise UsageError(f"{name!r} is neither a run id nor a folder", latest)

    def create_folder(self, run_id: str, output: Path | None) -> tuple[Path, int]:
        """Return a new record's folder, and the lock that marks it as live until it is closed."""
        if output is not None:
            self._check_output(output)
        self._create()
        folder = output or self._runs / run_id
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as on_failure:
            lock = open_folder_lock(folder, create=True)
            on_failure.callback(os.close, lock)
            _acquire(lock, folder)
            if output is not None:
                self._prepare_output(output)
                (self._runs / (run_id + _POINTER_SUFFIX)).write_bytes(os.fsencode(output))
            on_failure.pop_all()
        return folder, lock

    def touch(self, run_id: str) -> None:
        """Mark a run as the one used last, so that it is kept for longer."""
        # The clock may have been set back since another was used.
        when = max([time.time(), *(self.last_used(each) + 0.001 for each in self.ids())])
        for name in (run_id, run_id + _POINTER_SUFFIX):
            with suppress(OSError):
                os.utime(self._runs / name, (when, when))

    def last_used(self, run_id: str) -> float:
        for name in (run_id, run_id + _POINTER_SUFFIX):
            with suppress(OSError):
                return (self._runs / name).stat().st_mtime
        return 0.0

    def is_live(self, run_id: str) -> bool:
        return is_held(self.folder(run_id) or self._runs / run_id)

    def remove(self, run_id: str) -> None:
        """Delete a record. One in an `--output` folder is the user's, and is only forgotten."""
        (self._runs / (run_id + _POINTER_SUFFIX)).unlink(missing_ok=True)
        (self._runs / run_id / PLAN_FILE).unlink(missing_ok=True)
        shutil.rmtree(self._runs / run_id, ignore_errors=True)

    def _create(self) -> None:
        self._runs.mkdir(parents=True, exist_ok=True)
        is_nested = self.state.parent.name == STATE_FOLDER
        ignore_in_git(self.state.parent if is_nested else self.state)

    def _check_output(self, output: Path) -> None:
        if output.exists() and not output.is_dir():
            raise UsageError(f"--output {output} is a file", "name a folder")
        if self.state.parent.resolve().is_relative_to(output):
            raise UsageError(f"--output {output} holds the project", "name a folder of its own")
        if output.is_relative_to(self._runs.resolve()):
            raise UsageError(f"--output {output} is among the kept runs", "name another folder")
        for part in (output, *output.parents):
            if part.name in RECORD_PARTS and (part.parent / PLAN_FILE).exists():
                raise UsageError(
                    f"--output {output} is part of the record {part.parent}", "name another folder"
                )
        _refuse_source(self.state.parent.resolve(), output)

    def _prepare_output(self, output: Path) -> None:
        present = [name for name in RECORD_PARTS if os.path.lexists(output / name)]
        if not present:
            # git is to ignore the record's files there, and no others.
            if not os.path.lexists(output / IGNORE_FILE):
                (output / IGNORE_FILE).write_text(IGNORE_RULES)
            return
        earlier = read_plan(output)
        if earlier is None or not RUN_ID.fullmatch(earlier.run_id):
            raise UsageError(
                f"--output {output} holds {present[0]}, which is not from a matrixkit record",
                "name a new or empty folder",
            )
        # The earlier record joins the others, so that it is not lost.
        self.remove(earlier.run_id)
        (self._runs / earlier.run_id).mkdir()
        for name in present:
            shutil.move(output / name, self._runs / earlier.run_id / name)


def _refuse_source(root: Path, output: Path) -> None:
    """Raise if the folder holds source. Reports that were left beside a record may stay."""
    if not (output.is_relative_to(root) and output.is_dir() and os.listdir(output)):
        return
    source = list_source(root)
    prefix = f"{output.relative_to(root).as_posix()}/"
    has_record = (output / PLAN_FILE).exists()

    def is_in_the_way(path: str) -> bool:
        # Moving the earlier record aside would take it too.
        if path.removeprefix(prefix).split("/")[0] in RECORD_PARTS:
            return has_record
        # Such as a .gitkeep, or the file that this run's own output is going to.
        if posixpath.basename(path) == IGNORE_FILE or not (root / path).lstat().st_size:
            return False
        return path not in source.untracked or not has_record

    found = [path for path in source.files if path.startswith(prefix) and is_in_the_way(path)]
    if found:
        raise UsageError(
            f"--output {output} holds source: {some(found, 3)}",
            "name a new or empty folder, or one that git ignores",
        )


def later_run(store: RunStore, latest: Path | None) -> str | None:
    """Say what became of the project's last run, if its latest record is not of that run."""
    plan = read_plan(latest) if latest else None
    shown = plan.run_id if plan else ""
    events = {start.id: f"the last run {_describe(start)}" for start in store.starts()}
    for run_id in store.ids():
        if run_id > shown and store.folder(run_id) is None:
            events[run_id] = f"the record of the last run, {run_id}, was moved or deleted"
    last = max(events, default="")
    if last <= shown:
        return None
    return f"{_EARLIER}: {events[last]}" if plan else events[last]


def later_run_into(store: RunStore, folders: Sequence[Path]) -> str | None:
    """Say what became of a run whose `--output` was to replace one of these records."""
    for start in store.starts():
        for folder in filter(start.is_for, folders):
            plan = read_plan(folder)
            if plan and plan.run_id < start.id:
                return f"{_EARLIER}: the last run for {folder.name} {_describe(start)}"
    return None


def _describe(start: Start) -> str:
    if problem := start.problem():
        return f"could not start: {problem}"
    return "did not start: it was stopped early, or is still starting"
