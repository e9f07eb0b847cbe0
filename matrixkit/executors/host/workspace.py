"""Copying the source into a workspace that is a folder of this machine."""

from __future__ import annotations

import fnmatch
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from matrixkit.executors.file_times import PROJECT_FILES, FileTimes, StepOutput, await_next_second
from matrixkit.executors.host import trees
from matrixkit.source.frozen import MICROSECONDS, Files

# Beside the workspace, and so in its snapshots.
_STEP_OUTPUT, _WARNINGS = "step-output.json", "warnings"


def copy_source(files: Files, live: Path) -> None:
    if (live / _STEP_OUTPUT).exists():
        output = StepOutput.parse((live / _STEP_OUTPUT).read_bytes())
        files = output.newer(files)
        if warning := output.warning(files):
            with (live / _WARNINGS).open("a", encoding="utf-8") as warnings:
                warnings.write(f"warning {warning}\n")
        renew_project_files(live / "workspace")
    trees.write_files(files, live / "workspace")


def save_step_output(live: Path) -> None:
    workspace = live / "workspace"
    paths = [path.relative_to(workspace).as_posix() for path in _files_under(workspace)]
    output = StepOutput(await_next_second(time.time()), paths)
    (live / _STEP_OUTPUT).write_bytes(output.to_bytes())


def warning_lines(live: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return list(dict.fromkeys((live / _WARNINGS).read_text(encoding="utf-8").splitlines()))
    return []


def renew_project_files(workspace: Path) -> None:
    """Give them a new ctime, and nothing else."""
    for name in PROJECT_FILES:
        with suppress(OSError):
            status = (workspace / name).stat()
            os.utime(workspace / name, ns=(status.st_atime_ns, status.st_mtime_ns))


def set_times(times: FileTimes, workspace: Path, build_folders: Iterable[Path]) -> None:
    """Give the files their chosen times. `build_folders` are the caches in the workspace."""
    for microseconds, paths in times.exactly.items():
        for path in paths:
            _set_time(workspace / path, microseconds)
    for microseconds, paths in times.at_least.items():
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                if (workspace / path).stat().st_mtime < microseconds // MICROSECONDS:
                    _set_time(workspace / path, microseconds)
    time.sleep(times.wait_seconds)
    for folder in build_folders:
        if times.has_changes:
            _age_files_from_the_future(folder)
        if times.leftovers:
            _remove_leftovers(folder, times.leftovers)


def _remove_leftovers(folder: Path, patterns: Iterable[str]) -> None:
    leftover = re.compile("|".join(map(fnmatch.translate, patterns)))
    for path in _files_under(folder):
        inside = path.relative_to(folder.parent)
        if "site-packages" not in inside.parts and leftover.match(inside.as_posix()):
            path.unlink(missing_ok=True)


def _age_files_from_the_future(folder: Path) -> None:
    for path in _files_under(folder):
        with suppress(OSError):
            # Another job may be writing here, by a file server's clock.
            if path.lstat().st_mtime > max(time.time(), path.lstat().st_ctime + 1):
                _set_time(path, MICROSECONDS)


def _files_under(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _set_time(path: Path, microseconds: int) -> None:
    # Set-up may have removed it.
    if path.is_file() and not trees.is_link(path):
        os.utime(path, ns=(microseconds * 1000, microseconds * 1000))
