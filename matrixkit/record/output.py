"""Keeping `--output` away from the project's source."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.model.text import some
from matrixkit.record.format import RECORD_PARTS
from matrixkit.source.listing import list_source
from matrixkit.source.record_files import IGNORE_FILE, IGNORE_RULES, PLAN_FILE


def refuse_source(root: Path, output: Path) -> None:
    """Raise if the folder holds source. Reports that were left beside a record may stay."""
    if not (output.is_relative_to(root) and output.is_dir() and os.listdir(output)):
        return
    source = list_source(root)
    prefix = f"{output.relative_to(root).as_posix()}/"
    has_record = (output / PLAN_FILE).exists()

    def is_in_the_way(path: str) -> bool:
        # Making way for the new record would move it.
        if path.removeprefix(prefix).split("/")[0] in RECORD_PARTS:
            return has_record
        # Such as a .gitkeep, or the file that this run's own output is going to.
        if posixpath.basename(path) == IGNORE_FILE or not (root / path).lstat().st_size:
            return False
        return path not in source.untracked or not has_record

    if found := [path for path in source.files if path.startswith(prefix) and is_in_the_way(path)]:
        raise UsageError(
            f"--output {output} holds source: {some(found, 3)}",
            "name a new or empty folder, or one that git ignores",
        )


def ignore_record(output: Path) -> None:
    """Have git ignore the record's files there, and no others."""
    if not os.path.lexists(output / IGNORE_FILE):
        (output / IGNORE_FILE).write_text(IGNORE_RULES)
