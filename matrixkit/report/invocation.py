"""The command line that runs one cell again."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

from matrixkit.plan.patterns import session_name
from matrixkit.record.format import Plan
from matrixkit.record.record import Record


@dataclass(frozen=True)
class Invocation:
    """How the user reaches matrixkit, up to the point where a cell is named."""

    words: tuple[str, ...] = ("matrixkit", "run")
    through_nox: bool = False

    def commands(self, record: Record, cell_id: str) -> dict[str, str]:
        """Lines to paste into a shell, by what they do."""
        origin = record.plan.origin
        found = {"rerun": self.rerun(record.plan, cell_id)}
        if origin.in_ci and not record.plan.replay_of:
            # It is for the reader's own machine, to which the record has yet to be copied.
            folder, fetch = record.plan.run_id, ""
            if origin.url and "/actions/runs/" in origin.url and origin.pipeline:
                folder = f".matrixkit/downloads/{origin.pipeline}"
                fetch = (
                    shlex.join(
                        ["gh", "run", "download", origin.pipeline, "-p", "*shard*", "-D", folder]
                    )
                    + "; "
                )
            found["repro"] = fetch + shlex.join(["matrixkit", "repro", cell_id, "--from", folder])
        return found

    def rerun(self, plan: Plan, cell_id: str) -> str:
        options = [word for each in plan.assignments for word in ("--set", each)]
        options += ["--runtime", plan.runtime] if plan.runtime else []
        if self.through_nox:
            named = ["-s", session_name(cell_id), *(["--"] if options else [])]
        else:
            named = [session_name(cell_id) if cell_id.startswith("-") else cell_id]
        return shlex.join([*self.words, *named, *options])
