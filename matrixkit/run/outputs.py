"""What cells leave for the cells that need them. It is kept beside the records, as it is large."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from matrixkit.agent.cleanup import remove_quietly
from matrixkit.executors.outputs import is_inside, link_tree, unpack
from matrixkit.model.errors import MachineError
from matrixkit.model.text import digest, file_name
from matrixkit.record.store import RunStore

# Holds what a run needs only while it lasts. No cell's folder has this name.
_WORK = "work"


def _all_runs(store: RunStore) -> Path:
    return store.state / "outputs"


def kept_outputs(store: RunStore, run_id: str, cell_ids: Iterable[str]) -> dict[str, Path] | None:
    """Find the outputs that these cells had in that run. None unless all are still there."""
    found = {each: _all_runs(store) / run_id / file_name(each) for each in cell_ids}
    return found if all(path.is_dir() for path in found.values()) else None


def remove_outputs(store: RunStore, *, dry_run: bool = False) -> list[str]:
    """Remove those of all runs that have ended, and name them."""
    removed = []
    for folder in _ended_runs(store):
        removed.append(f"the outputs of run {folder.name}")
        if not dry_run:
            remove_quietly(folder)
    return removed


def _ended_runs(store: RunStore) -> list[Path]:
    return [each for each in sorted(_all_runs(store).glob("*")) if not store.is_live(each.name)]


class RunOutputs:
    """One run's outputs. Any thread may use it."""

    def __init__(self, store: RunStore, run_id: str) -> None:
        self._store = store
        self._folder = _all_runs(store) / run_id
        self._drafts = itertools.count()
        self._locks: dict[Path, threading.Lock] = {}

    def save(self, cell_id: str, chunks: Iterator[bytes], *, even_if_empty: bool) -> list[str]:
        """Keep a cell's output, which `Sandbox.output` gave. Returns warnings."""
        first = next(chunks, None)
        if first is None and not even_if_empty:
            return []
        draft = self._new_draft()
        warnings = []
        try:
            if first is None:
                draft.mkdir()
                draft.chmod(0o755)
            else:
                warnings = unpack(itertools.chain([first], chunks), draft)
            target = self._folder / file_name(cell_id)
            # An attempt may be repeated after it got this far.
            remove_quietly(target)
            draft.rename(target)
        finally:
            remove_quietly(draft)
        return warnings

    def adopt(self, cell_id: str, output: Path) -> None:
        """Take an earlier run's output for that of a cell which this run does not have."""
        draft = self._new_draft()
        link_tree(output, draft)
        draft.rename(self._folder / file_name(cell_id))

    def inputs(self, cell_ids: Sequence[str]) -> Path:
        """Return a folder that has each of these cells' outputs under its id."""
        folder = self._folder / _WORK / f"inputs-{digest(sorted(cell_ids))}"
        with self._locks.setdefault(folder, threading.Lock()):
            if not folder.exists():
                draft = self._new_draft()
                self._gather(cell_ids, draft)
                draft.rename(folder)
        return folder

    def _gather(self, cell_ids: Sequence[str], folder: Path) -> None:
        for cell_id in sorted(cell_ids):
            output, target = self._folder / file_name(cell_id), folder / cell_id
            if not output.is_dir():
                fix = "leave .matrixkit/outputs alone while a run goes on"
                raise MachineError(f"the output of {cell_id} is gone", fix, cause="disk")
            if os.path.lexists(target) or not is_inside(target, folder):
                problem = f"the output of {cell_id} has the same path as a part of another input"
                raise MachineError(problem, "rename one of the two", cause="host")
            link_tree(output, target)
            # Whatever the umask, a container's user must get there.
            for parent in target.relative_to(folder).parents:
                (folder / parent).chmod(0o755)

    def _new_draft(self) -> Path:
        # Outputs may hold secrets, and their own permissions are for the users of containers.
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        (self._folder / _WORK).mkdir(parents=True, exist_ok=True)
        return self._folder / _WORK / f"draft-{next(self._drafts)}"

    def close(self, *, keep: bool) -> None:
        """Remove this run's outputs, or else those of the same cells in earlier runs."""
        remove_quietly(self._folder / _WORK if keep else self._folder)
        newer: set[str] = set()
        for folder in reversed(_ended_runs(self._store)):
            names = {path.name for path in folder.glob("*")}
            outdated = names & {_WORK, *newer}
            for name in outdated:
                remove_quietly(folder / name)
            if outdated == names:
                remove_quietly(folder)
            newer |= names
