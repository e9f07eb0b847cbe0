"""From what the user calls a RUN to its record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.plan.project import config_path
from matrixkit.record.merge import read_shards, record_folders
from matrixkit.record.record import Record
from matrixkit.record.store import RunStore
from matrixkit.source.listing import STATE_FOLDER


@dataclass(frozen=True)
class Runs:
    # Folders are named from `here`. The config is looked for only to find a run by its id.
    here: Path
    config: str | Path | None = None

    def read(self, names: Sequence[str], against: str | None = None) -> Record:
        """Run ids, record folders or folders of shards, as one run; with none, the latest."""
        wanted: Sequence[str | None] = [*names] or [None]
        folders = [folder for name in wanted for folder in self._folders(name)]
        record = read_shards(list(dict.fromkeys(folders)))
        return record.against(self.read([against])) if against is not None else record

    def _folders(self, name: str | None) -> list[Path]:
        if name == "":
            raise UsageError("the name of a run is empty", "name a run id or a record folder")
        if name and (path := self.here / name).is_dir():
            if found := list(record_folders(path.resolve())):
                return found
            raise UsageError(f"{name} holds no record", "name a record folder, or one of shards")
        if name and "/" in name:
            raise UsageError(f"there is no folder {name}", "name a run id or a record folder")
        store = RunStore(config_path(self.config).parent / STATE_FOLDER)
        store.touch(folder := store.find(name))
        return [folder]
