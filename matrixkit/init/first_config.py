"""Writing a repository's first config."""

from __future__ import annotations

import os
from pathlib import Path

from matrixkit.config.document import ConfigError
from matrixkit.config.file import FILE_NAMES, find_config, parse_config
from matrixkit.init.draft import Draft
from matrixkit.init.installers import installer_for
from matrixkit.init.repository import Repository
from matrixkit.init.runtimes import add_runtimes
from matrixkit.init.suite_setup import add_suite_setup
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


def write_config(path: Path) -> Draft:
    """Write a config, unless it would not load."""
    repository = Repository(list_source(path.parent))
    try:
        draft = _draft_for(repository)
        text = draft.text()
        Planner(parse_config(text, path.name), repository.listing).cells()
    except ConfigError as error:
        # The file is not written, so its line numbers would mean nothing.
        problem = f"no config fits this repository as it is: {error.mistake}"
        raise UsageError(problem, error.fix) from None
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return draft


def _draft_for(repository: Repository) -> Draft:
    installer = installer_for(repository)
    draft = Draft(launcher=installer.launcher)
    add_suites(draft, repository, is_package=installer.package is not None)
    installer.add_steps(draft)
    add_suite_setup(draft, installer)
    add_runtimes(draft, repository)
    return draft
