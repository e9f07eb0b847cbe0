"""The command line that runs one cell again."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from matrixkit.plan.patterns import session_name
from matrixkit.record.format import Plan


@dataclass(frozen=True)
class Invocation:
    """How the user reaches matrixkit, up to the point where a cell is named."""

    words: tuple[str, ...] = ("matrixkit", "run")
    through_nox: bool = False

    def rerun(self, plan: Plan, cell_id: str) -> str:
        options = [word for each in plan.assignments for word in ("--set", each)]
        options += ["--runtime", plan.runtime] if plan.runtime else []
        if self.through_nox:
            named = ["-s", session_name(cell_id), *(["--"] if options else [])]
        else:
            named = [session_name(cell_id) if cell_id.startswith("-") else cell_id]
        return shlex.join([*self.words, *named, *options])
