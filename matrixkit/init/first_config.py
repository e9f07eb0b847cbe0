"""Writing a repository's first config."""

from __future__ import annotations

import os
from pathlib import Path

from matrixkit.check.source_reader import SourceReader
from matrixkit.config.document import ConfigError
from matrixkit.config.file import FILE_NAMES, find_config, parse_config
from matrixkit.init.draft import Draft
from matrixkit.init.environment import add_runtimes, add_setup
from matrixkit.init.suites import add_suites
from matrixkit.model.errors import UsageError
from matrixkit.plan.expand import Planner
from matrixkit.source.listing import list_source


def config_for(here: Path) -> Path:
    """Find the repository's config, or else where its first belongs."""
    for folder in (here, *here.parents):
        if any(os.path.lexists(folder / name) for name in FILE_NAMES):
            return find_config(folder)
        if os.path.lexists(folder / ".git"):
            break
    return here / FILE_NAMES[0]


def write_config(path: Path) -> list[str]:
    """Write a config, unless it would not load, and return what was found."""
    reader, draft = SourceReader(list_source(path.parent)), Draft()
    add_suites(draft, reader)
    add_setup(draft, reader)
    add_runtimes(draft, reader)
    for name in reader.not_utf8:
        draft.found.append(f"{name}, which is not UTF-8 text and was not read")
    text = draft.text()
    try:
        Planner(parse_config(text, path.name), reader.files)
    except ConfigError as error:
        # The file is not written, so its line numbers would mean nothing.
        problem = f"no config fits this repository as it is: {error.mistake}"
        raise UsageError(problem, error.fix) from None
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return draft.found
