"""From what the user calls a RUN to its record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.plan.project import config_path
from matrixkit.record.merge import read_history, read_shards, record_folders
from matrixkit.record.record import Record, read_plan
from matrixkit.record.store import RunStore
from matrixkit.source.listing import STATE_FOLDER


@dataclass(frozen=True)
class Runs:
    # Folders are named from `here`. The config is looked for only to find a run by its id.
    here: Path
    config: str | Path | None = None

    def read(
        self, names: Sequence[str], against: str | None = None, *, repros: bool = False
    ) -> Record:
        """Run ids, record folders or folders of shards, as one run; with none, the latest."""
        wanted: Sequence[str | None] = [*names] or [None]
        folders = [folder for name in wanted for folder in self._folders(name, repros=repros)]
        return self.compare(read_shards(list(dict.fromkeys(folders))), against)[0]

    def compare(self, record: Record, against: str | None) -> tuple[Record, Record | None]:
        """For `--against`: the record with that history, and the history if there is any."""
        earlier = None if against is None else read_history(self._folders(against), record)
        return record.against(earlier) if earlier else record, earlier

    def each(self, name: str | None) -> list[Path]:
        """The records under that name, newest first; with none, the project's own runs."""
        folders = (
            self._folders(name) if name is not None else map(self._store.folder, self._store.ids())
        )
        plans = {folder: plan for folder in filter(None, folders) if (plan := read_plan(folder))}
        wanted = (folder for folder, plan in plans.items() if name or not plan.replay_of)
        return sorted(wanted, key=lambda folder: plans[folder].started, reverse=True)

    @cached_property
    def _store(self) -> RunStore:
        return RunStore(config_path(self.config).parent / STATE_FOLDER)

    def _folders(self, name: str | None, *, repros: bool = False) -> list[Path]:
        if name == "":
            raise UsageError("the name of a run is empty", "name a run id or a record folder")
        if name and (path := self.here / name).is_dir():
            if found := list(record_folders(path.resolve())):
                return found
            raise UsageError(f"{name} holds no record", "name a record folder, or one of shards")
        if name and "/" in name:
            raise UsageError(f"there is no folder {name}", "name a run id or a record folder")
        self._store.touch(folder := self._store.find(name, repros=repros))
        return [folder]
