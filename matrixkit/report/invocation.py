"""The command line that runs one cell again."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.plan.patterns import as_argument, session_name
from matrixkit.record.format import Plan
from matrixkit.record.record import Record
from matrixkit.report import one_test
from matrixkit.source.listing import STATE_FOLDER


@dataclass(frozen=True)
class Invocation:
    """How the user reaches matrixkit, up to the point where a cell is named."""

    program: tuple[str, ...] = ("matrixkit",)
    words: tuple[str, ...] = ("run",)
    through_nox: bool = False
    # The file that the report goes to, if that is known. Links in it start from there.
    destination: Path | None = None

    def commands(self, record: Record, cell_id: str) -> dict[str, str]:
        """Return lines to paste into a shell, by what they do."""
        found = {"rerun": self.rerun(record.plan, cell_id)}
        if narrowing := self._narrowing(record, cell_id):
            found["1 test"] = self.rerun(record.plan, cell_id, narrowing)
        if record.plan.origin.in_ci and not record.plan.replay_of:
            found["repro"] = _repro(record.plan, cell_id)
        return found

    def page(self, folder: str) -> str:
        """Return the command that writes the HTML report of the record in that folder."""
        program = ("matrixkit",) if self.through_nox else self.program
        return f"{shlex.join([*program, 'report', folder, '--format', 'html'])} > report.html"

    def _narrowing(self, record: Record, cell_id: str) -> list[str]:
        result = record.results.get(cell_id)
        # `repro` takes no arguments.
        if not (result and result.tests and result.tests.failed) or record.plan.replay_of:
            return []
        cell = next(cell for cell in record.cells if cell.id == cell_id)
        return one_test.narrowing(record, RecordedCell(record, cell, result).settings, result)

    def rerun(self, plan: Plan, cell_id: str, more: Sequence[str] = ()) -> str:
        options = [word for each in plan.assignments for word in ("--set", each)]
        if plan.runtime:
            options += ["--runtime", plan.runtime]
        if arguments := [*plan.arguments, *more]:
            options += ["--", *arguments]
        if self.through_nox:
            options = ["-s", session_name(cell_id), *(["--"] if options else []), *options]
        else:
            options = [as_argument(cell_id), *options]
        # The values of a CI machine, such as its paths, would not fit the reader's.
        variables = {} if plan.origin.in_ci else plan.variables
        given = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        return " ".join([*given, shlex.join([*self.program, *self.words, *options])])


def _repro(plan: Plan, cell_id: str) -> str:
    """Return the commands for the reader's own machine, which has yet to get the record."""
    origin = plan.origin
    repro = ["matrixkit", "repro", as_argument(cell_id), "--from"]
    if not (origin.url and "/actions/runs/" in origin.url and (origin.pipeline or "").isdigit()):
        return shlex.join([*repro, "FOLDER_OF_ARTIFACTS" if origin.url else plan.run_id])
    # Named, as in a fork's clone gh would otherwise have to ask which repository is meant.
    repository = origin.url.partition("/actions/runs/")[0].partition("://")[2]
    folder = f"{STATE_FOLDER}/downloads/{origin.pipeline}"
    fetch = ["gh", "run", "download", str(origin.pipeline), "-R", repository, "-p", "*shard*"]
    # Not `&&`: gh refuses to download over what an earlier paste left.
    return f"{shlex.join([*fetch, '-D', folder])}; {shlex.join([*repro, folder])}"
