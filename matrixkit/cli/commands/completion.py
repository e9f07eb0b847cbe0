"""`matrixkit completion`, and the answers to the script that it prints."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from argcomplete import CompletionFinder, shellcode
from argcomplete.completers import DirectoriesCompleter, FilesCompleter

from matrixkit.cli.arguments import Parser
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.model.errors import ExitCode, MatrixkitError
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project, load_project
from matrixkit.record.store import RunStore


def script(args: Namespace) -> int:
    print(shellcode(["matrixkit"], use_defaults=False, shell=args.shell))
    return ExitCode.GREEN


def complete(parser: Parser) -> None:
    """Give the shell its completions, and exit."""
    folders = DirectoriesCompleter()
    cell_ids = _of_project(lambda project: project.cells)
    run_ids = _of_project(lambda project: RunStore(project.state).ids())

    def runs(prefix: str, **args: Any) -> list[str]:
        return [*run_ids(prefix, **args), *folders(prefix, **args)]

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
        "clear_cache": _of_settings(lambda settings: settings.caches),
    }
    for command in parser.all_commands().values():
        # argparse has no public list of these. Without one, only values are not completed.
        for action in getattr(command, "_actions", ()):
            if completer := by_name.get(action.dest) or by_metavar.get(action.metavar):
                action.completer = completer
    CompletionFinder()(parser, always_complete_options=False, default_completer=_nothing)  # type: ignore[arg-type]


def _nothing(**_: Any) -> list[str]:
    return []


def _of_project(words: Callable[[Project], Iterable[str]]) -> Callable[..., list[str]]:
    def completer(prefix: str, parsed_args: Namespace, **_: Any) -> list[str]:
        config = getattr(parsed_args, "config", None)
        try:
            return sorted(set(words(load_project(config and os.path.expanduser(config)))))
        except MatrixkitError:
            # The command itself will say what is wrong.
            return []

    return completer


def _of_settings(words: Callable[[Settings], Iterable[str]]) -> Callable[..., list[str]]:
    return _of_project(lambda p: (w for cell in p.cells.values() for w in words(cell.settings)))
