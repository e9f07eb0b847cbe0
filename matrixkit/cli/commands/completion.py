"""`matrixkit completion`, and the answers to the script that it prints."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from argcomplete import CompletionFinder, shellcode
from argcomplete.completers import DirectoriesCompleter, FilesCompleter

from matrixkit.cli.arguments import Parser
from matrixkit.config.generator import run_generator
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.explain.cell_logs import step_names
from matrixkit.model.errors import ExitCode, MatrixkitError
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project, config_path, load_project
from matrixkit.record.store import LATEST, RunStore
from matrixkit.source.listing import STATE_FOLDER

# The shell takes no key while it waits for a command under include.
_run_briefly = partial(run_generator, seconds=2)


def script(args: Namespace) -> int:
    print(shellcode(["matrixkit"], use_defaults=False, shell=args.shell))
    return ExitCode.GREEN


def complete(parser: Parser) -> None:
    """Give the shell its completions, and exit."""
    typed = os.environ.get("COMP_LINE", "")[: int(os.environ.get("COMP_POINT") or 0)]
    if " -- " in typed and typed.split()[1:2] == ["run"]:
        # What follows is for the cell's own script.
        parser.exit()
    folders = DirectoriesCompleter()
    cell_ids = _of_project(lambda project: project.cells)

    def runs(prefix: str, parsed_args: Namespace, **args: Any) -> list[str]:
        return [*_run_names(prefix, parsed_args), *folders(prefix, **args)]

    by_metavar: dict[Any, Callable[..., Iterable[str]]] = {
        "FILE": FilesCompleter(),
        "DIR": folders,
        "RUN": runs,
        "KEY=VALUE": lambda **_: [f"{name}=" for name in SETTING_KINDS],
        "CELL": cell_ids,
        "PATTERN": cell_ids,
    }
    by_name = {
        "runtime": _of_project(lambda project: project.config.runtimes),
        "tags": _of_settings(lambda settings: settings.tags),
        "runner": _of_settings(lambda settings: filter(None, [settings.runner])),
        "run": _live_runs,
        "step": _of_named_cell(step_names),
        "service": _of_named_cell(lambda settings: settings.services),
        "clear_cache": _of_settings(lambda settings: [*settings.caches, "downloads"]),
    }
    for command in parser.all_commands().values():
        # argparse has no public list of these. Without one, only values are not completed.
        for action in getattr(command, "_actions", ()):
            if completer := by_name.get(action.dest) or by_metavar.get(action.metavar):
                action.completer = completer
    CompletionFinder()(parser, always_complete_options=False, default_completer=_nothing)  # type: ignore[arg-type]


def _nothing(**_: Any) -> list[str]:
    return []


def _store(parsed_args: Namespace) -> RunStore:
    config = getattr(parsed_args, "config", None)
    return RunStore(config_path(config and os.path.expanduser(config)).parent / STATE_FOLDER)


def _run_names(prefix: str, parsed_args: Namespace) -> list[str]:
    with suppress(MatrixkitError):
        return [LATEST, *_with_endings(prefix, _store(parsed_args).ids())]
    return []


def _live_runs(prefix: str, parsed_args: Namespace, **_: Any) -> list[str]:
    with suppress(MatrixkitError):
        store = _store(parsed_args)
        return _with_endings(prefix, list(filter(store.is_live, store.ids())))
    return []


def _with_endings(prefix: str, ids: list[str]) -> list[str]:
    """Offer the last parts of the ids to a user who has begun to type one of those."""
    if any(each.startswith(prefix) for each in ids):
        return ids[::-1]
    return [each.rpartition("-")[2] for each in reversed(ids)]


def _of_named_cell(words: Callable[[Settings], Iterable[str]]) -> Callable[..., list[str]]:
    def completer(parsed_args: Namespace, **args: Any) -> list[str]:
        def of_cell(project: Project) -> Iterable[str]:
            cell = project.cells.get(parsed_args.cell)
            return words(cell.settings) if cell else ()

        return _of_project(of_cell)(parsed_args=parsed_args, **args)

    return completer


def _of_project(words: Callable[[Project], Iterable[str]]) -> Callable[..., list[str]]:
    def completer(prefix: str, parsed_args: Namespace, **_: Any) -> list[str]:
        config = getattr(parsed_args, "config", None)
        try:
            project = load_project(config and os.path.expanduser(config), _run_briefly)
            return sorted(set(words(project)))
        except MatrixkitError:
            # The command itself will say what is wrong.
            return []

    return completer


def _of_settings(words: Callable[[Settings], Iterable[str]]) -> Callable[..., list[str]]:
    return _of_project(lambda p: (w for cell in p.cells.values() for w in words(cell.settings)))
