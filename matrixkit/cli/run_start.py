"""Noting that a run was asked for, before anything can keep it from starting."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from matrixkit.cli.arguments import Parser, split_arguments
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.possible_secrets import possible_secrets
from matrixkit.model.text import one_line
from matrixkit.plan.project import config_path
from matrixkit.record.store import RunStore, Start
from matrixkit.source.listing import STATE_FOLDER


class RunStart:
    """A context manager around whatever leads up to a run. It may be entered many times.

    If no record follows the first entry, `report` says that the last run did not start, and gives
    the error that left the block, if one did. It raises nothing, and swallows nothing.
    """

    def __init__(
        self, words: Sequence[str], here: Path, config: str | os.PathLike[str] | None = None
    ) -> None:
        """`words` are the arguments of `matrixkit run`, valid or not, as typed in `here`."""
        self._words = words
        self._here = here
        self._config = config
        self._was_entered = False
        self._start: Start | None = None

    def __enter__(self) -> None:
        if not self._was_entered:
            self._was_entered = True
            # The run itself will say what is wrong with the project's folder.
            with suppress(UsageError, OSError):
                self._start = self._mark()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._start and isinstance(error, MatrixkitError):
            self._start.set_problem(one_line(possible_secrets().mask_text(error.problem)))
        elif self._start and isinstance(error, Exception):
            self._start.set_problem("matrixkit crashed")

    def _mark(self) -> Start | None:
        words, arguments = split_arguments(self._words)
        # None of these ever leaves a record that counts.
        if {"-h", "--help", "--shell"} & set(words) or arguments:
            return None
        parser = Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config", nargs="?")
        parser.add_argument("--output", nargs="?")
        args, _ = parser.parse_known_args(words)
        config = config_path(Path(self._config) if self._config else args.config)
        state = config.parent / STATE_FOLDER
        if not os.path.lexists(config) and not state.is_dir():
            return None
        output = (self._here / args.output).resolve() if args.output else None
        return RunStore(state).mark_start(output)
