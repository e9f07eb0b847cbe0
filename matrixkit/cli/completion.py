"""`matrixkit completion`, and the answers to the script that it prints."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from typing import Any

from matrixkit.cli.help import every_command
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.model.errors import ExitCode, MatrixkitError
from matrixkit.model.settings import Settings
from matrixkit.plan.project import Project, load_project

SUMMARY = "print the script that completes commands, options and cell ids in a shell"
# What a shell's script sets when it asks for completions.
ASKING = "_ARGCOMPLETE"


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="your shell")


def shell_script(args: Namespace) -> int:
    from argcomplete import shellcode

    print(shellcode(["matrixkit"], use_defaults=False, shell=args.shell))
    return ExitCode.GREEN


def answer(parser: ArgumentParser) -> None:
    """Gives the shell its completions, and exits."""
    from argcomplete import CompletionFinder
    from argcomplete.completers import DirectoriesCompleter, FilesCompleter

    folders = DirectoriesCompleter()

    def runs(prefix: str, **args: Any) -> list[str]:
        return [*_of_project(_run_ids)(prefix, **args), *folders(prefix, **args)]

    by_metavar: dict[Any, Callable[..., Iterable[str]]] = {
        "FILE": FilesCompleter(),
        "DIR": folders,
        "RUN": runs,
        "KEY=VALUE": lambda **_: [f"{name}=" for name in SETTING_KINDS],
        **dict.fromkeys(("CELL", "PATTERN"), _of_project(lambda project: project.cells)),
    }
    by_name = {
        "runtime": _of_project(lambda project: project.config.runtimes),
        "tags": _of_settings(lambda settings: settings.tags),
        "runner": _of_settings(lambda settings: filter(None, [settings.runner])),
        "clear_cache": _of_settings(lambda settings: settings.caches),
    }
    for command in every_command(parser).values():
        # argparse has no public list of these. Without one, only values are not completed.
        for action in getattr(command, "_actions", ()):
            if completer := by_name.get(action.dest) or by_metavar.get(action.metavar):
                action.completer = completer
    CompletionFinder()(parser, always_complete_options=False, default_completer=_nothing)  # type: ignore[arg-type]


def _nothing(**_: Any) -> list[str]:
    return []


def _of_project(words: Callable[[Project], Iterable[str]]) -> Callable[..., list[str]]:
    def complete(prefix: str, parsed_args: Namespace, **_: Any) -> list[str]:
        config = getattr(parsed_args, "config", None)
        try:
            return sorted(set(words(load_project(config and os.path.expanduser(config)))))
        except MatrixkitError:
            # The command itself will say what is wrong.
            return []

    return complete


def _of_settings(words: Callable[[Settings], Iterable[str]]) -> Callable[..., list[str]]:
    return _of_project(lambda p: (w for cell in p.cells.values() for w in words(cell.settings)))


def _run_ids(project: Project) -> Iterable[str]:
    from matrixkit.record.store import RunStore

    return RunStore(project.state).ids()
