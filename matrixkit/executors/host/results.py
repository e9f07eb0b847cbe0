"""What a host job needs for its tests to be seen: the Python hooks, and its JUnit files."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.executors.host.slot import HOOKS_FOLDER, HostSlot
from matrixkit.executors.host.system import SITE_PACKAGES
from matrixkit.executors.python_hooks import PTH_NAME, PythonHooks, hook_files, pth_text
from matrixkit.model.limits import MAX_JUNIT_BYTES

_BLOCK = 1 << 20


def add_python_hooks(slot: HostSlot, kind: PythonHooks, workdir: str) -> None:
    folder = slot.folder / HOOKS_FOLDER
    for name, text in hook_files(kind).items():
        (folder / name).write_text(text, encoding="utf-8")
    if kind == "set-up":
        return
    for environment in ("venv", "workspace/*", f"workspace/{glob.escape(workdir)}/.venv", "home/*"):
        for site in slot.live.glob(f"{environment}/{SITE_PACKAGES}"):
            # A link may lead to a cache, or to an environment that others use.
            if site.resolve().is_relative_to(slot.live.resolve()):
                with suppress(PermissionError):
                    (site / PTH_NAME).write_text(pth_text(str(folder)))


class JUnitFiles:
    """The files that match a job's globs. Make it before the job starts."""

    def __init__(self, workspace: Path, globs: Sequence[str]) -> None:
        self._workspace = workspace
        self._globs = globs
        self._earlier = self._list()

    def copy_new_ones(self, results: Path) -> None:
        new = sorted(self._list() - self._earlier)
        for number, (path, _, _) in enumerate(new):
            with (results / f"junit-{number}").open("wb") as copy:
                copy.write(os.fsencode(path.relative_to(self._workspace).as_posix()) + b"\n")
                # A file that cannot be read arrives empty, and so is not taken for a pass.
                with suppress(PermissionError), path.open("rb") as original:
                    for _ in range(0, MAX_JUNIT_BYTES + 1, _BLOCK):
                        copy.write(original.read(_BLOCK))

    def _list(self) -> set[tuple[Path, int, int]]:
        root = glob.escape(str(self._workspace))
        found = set()
        for pattern in self._globs:
            for path in map(Path, glob.iglob(f"{root}/{pattern}", recursive=True)):
                if path.is_file():
                    status = path.stat()
                    found.add((path, status.st_mtime_ns, status.st_size))
        return found
