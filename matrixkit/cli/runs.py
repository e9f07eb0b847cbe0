"""Finding and reading the records that the user names as a RUN."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from msgspec import Struct

from matrixkit.model.errors import MatrixkitError, UsageError, suggest
from matrixkit.model.result import Status
from matrixkit.plan.project import config_path
from matrixkit.record.history import History
from matrixkit.record.merge import for_runner, read_history, read_shards, record_folders
from matrixkit.record.origin import in_ci
from matrixkit.record.record import Record, read_plan, read_record
from matrixkit.record.store import LATEST, STARTING_SECONDS, RunStore, later_run, later_run_into
from matrixkit.source.listing import STATE_FOLDER

_log = logging.getLogger(__name__)


class Runs(Struct, frozen=True, dict=True):
    # Folders are named from `here`. Records in them can be read where there is no config.
    here: Path
    config: str | Path | None = None

    def read(
        self,
        names: Sequence[str],
        against: str | None = None,
        *,
        one_offs: bool = False,
        runner: str | None = None,
    ) -> Record:
        """Read run ids, record folders or folders of shards as one run; by default the latest."""
        if list(names) == [LATEST] and not (self.here / LATEST).is_dir():
            names = []
        if names:
            named = (self._folders(name, one_offs=one_offs) for name in names)
            folders = list(dict.fromkeys(chain.from_iterable(named)))
            outdated = later_run_into(self._store, folders) if self._own_store else None
        else:
            folders = [self._latest(one_offs=one_offs)]
            outdated = later_run(self._store, folders[0])
        _log.debug("reading %s", ", ".join(map(str, folders)))
        record = read_shards(folders)
        if runner is not None:
            _check_runner(runner, record)
            record = for_runner(record, runner)
        elif len(folders) == 1 and self._is_meant_alone(record, names):
            record = for_runner(record, record.plan.runner)
        record = replace(record, outdated=outdated, must_be_current=in_ci())
        return self.compare(record, against)[0]

    def failed(self, name: str | None) -> set[str]:
        """Return the cells that `--failed` selects: by that run, or each by its latest result."""
        if name is not None:
            fine = (Status.PASSED, Status.FLAKY, Status.SKIPPED)
            return {cell.id for cell, result in self.read([name]).rows if result.status not in fine}
        history = History(self._store)
        if not history.run_ids():
            # An error if there has been no run at all.
            self._find(None, one_offs=True)
        # History takes a run in only once it has ended.
        for run_id in filter(self._store.is_live, self._store.ids()):
            if folder := self._store.folder(run_id):
                history.add(read_record(folder))
        return history.failed()

    def compare(self, record: Record, against: str | None) -> tuple[Record, Record | None]:
        """Apply `--against`. Returns the record with that history, and the history, if any."""
        earlier = None if against is None else read_history(self._folders(against), record)
        if earlier:
            record = record.against(earlier)
        return record, earlier

    def newest_first(self, name: str | None) -> list[Path]:
        """Return the records under that name; by default the project's runs, less its repros.

        There, runs with arguments come after all others.
        """
        folders = self.all_folders() if name is None else self._folders(name, one_offs=True)
        order = {}
        for folder in folders:
            plan = read_plan(folder)
            if plan and (name or not plan.replay_of):
                order[folder] = (not plan.arguments, plan.run_id)
        return sorted(order, key=order.__getitem__, reverse=True)

    def wait_for_starting_run(self) -> None:
        """Give a run that was started a moment ago the time to write its plan."""
        deadline = time.monotonic() + STARTING_SECONDS
        while self._own_store and self._store.is_starting() and time.monotonic() < deadline:
            time.sleep(0.05)

    def outdated(self, latest: Path) -> str | None:
        """Say what became of the last run, if it is not the one with the latest record."""
        return later_run(self._store, latest)

    def all_folders(self) -> list[Path]:
        """Return the records of the project's runs of every kind, newest first."""
        return list(filter(None, map(self._store.folder, reversed(self._store.ids()))))

    @cached_property
    def _store(self) -> RunStore:
        return RunStore(config_path(self.config).parent / STATE_FOLDER)

    @cached_property
    def _own_store(self) -> RunStore | None:
        """None outside any project."""
        try:
            return self._store
        except UsageError:
            return None

    def _is_meant_alone(self, record: Record, names: Sequence[str]) -> bool:
        """Whether one runner's record was asked for, and is not just all that is left of many."""
        store = self._own_store
        if any(self._is_above(name, record.folder) for name in names):
            return False
        # A CI job that downloads every shard's record may unpack a lone one in the folder itself.
        was_written_here = store is not None and store.folder(record.plan.run_id) == record.folder
        return was_written_here or not in_ci()

    def _is_above(self, name: str, folder: Path) -> bool:
        path = self.here / name
        return os.path.isdir(path) and path.resolve() != folder

    def _latest(self, *, one_offs: bool) -> Path:
        try:
            return self._find(None, one_offs=one_offs)
        except UsageError:
            if self._own_store and (why := later_run(self._store, None)):
                kind = MatrixkitError if in_ci() else UsageError
                raise kind(f"there is no record: {why}", "run it again") from None
            raise

    def _find(self, name: str | None, *, one_offs: bool) -> Path:
        folder = self._store.find(name, one_offs=one_offs)
        if folder.name in self._store.ids():
            self._store.touch(folder.name)
        return folder

    def _folders(self, name: str, *, one_offs: bool = False) -> list[Path]:
        if name == "":
            raise UsageError("the name of a run is empty", "name a run id or a record folder")
        if os.path.isdir(path := self.here / name):
            if found := list(record_folders(path.resolve())):
                return found
            if name != LATEST:
                raise UsageError(
                    f"{name} holds no record", "name a record folder, or one of shards"
                )
        if "/" in name:
            raise UsageError(f"there is no folder {name}", "name a run id or a record folder")
        return [self._find(name, one_offs=one_offs)]


def scratch_store(folder: Path) -> RunStore:
    """Return a store apart from the project's history, emptied of the runs that have ended."""
    store = RunStore(folder)
    for run_id in store.ids():
        if not store.is_live(run_id):
            store.remove(run_id)
    return store


def _check_runner(runner: str, record: Record) -> None:
    labels = {cell.runner for cell in record.plan.cells}
    if labels and runner not in labels:
        raise UsageError(f"no cell of that run has the runner {runner!r}", suggest(runner, labels))
