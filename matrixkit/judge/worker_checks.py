"""`expect`, `forbid` and `metrics` for a job with any number of workers.

Each worker's output is searched by itself, so that their curves are not mixed. One worker is enough
to print an `expect` or a metric. Every worker that prints a metric is held to its rules.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from matrixkit.judge.output_checks import OutputChecks
from matrixkit.judge.search import Query
from matrixkit.model.result import Outcome
from matrixkit.record.curves import Curve

_WORKERS_DIFFER = (
    "each worker that prints the metric is compared with the golden values; "
    "if they are meant to differ, print it on one worker only"
)


@dataclass(frozen=True)
class WorkerChecks:
    # By worker.
    checks: Sequence[OutputChecks]

    @property
    def metrics(self) -> dict[str, float]:
        """Each from the first worker that printed it."""
        found: dict[str, float] = {}
        for name in self.checks[0].settings.metrics:
            printer = self.checks[self._first_printer(name)]
            if name in printer.metrics:
                found[name] = printer.metrics[name]
        return found

    @property
    def curves(self) -> dict[str, Curve]:
        """Each from the first worker that printed it."""
        names = self.checks[0].curve_checks
        printers = {name: self.checks[self._first_printer(name)].curve_checks for name in names}
        return {name: own[name].stored for name, own in printers.items() if name in own}

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for each in self.checks for text in each.warnings))

    @property
    def too_slow(self) -> Query | None:
        return next(filter(None, (each.findings.too_slow for each in self.checks)), None)

    def violation(self) -> Outcome | None:
        """Return the outcome for the first check that the output fails, but for golden values."""
        first, settings = self.checks[0], self.checks[0].settings
        if len(self.checks) == 1:
            return first.violation()
        for worker, own in enumerate(self.checks):
            if outcome := _only_what_it_printed(own).violation():
                return replace(outcome, worker=worker)
        printed = {query for each in self.checks for query in each.findings.found}
        absent = replace(
            settings,
            expect=tuple(each for each in settings.expect if ("expect", each) not in printed),
            metrics={
                n: m for n, m in settings.metrics.items() if ("metrics", m.pattern) not in printed
            },
        )
        return dataclasses.replace(first, settings=absent).violation()

    def early_violation(self) -> Outcome | None:
        for worker, own in enumerate(self.checks):
            if outcome := own.early_violation():
                return replace(outcome, worker=worker if len(self.checks) > 1 else None)
        return None

    def golden_violation(self, how_to_accept: str) -> Outcome | None:
        """Return the outcome if output that has no other violation is off the golden file."""
        if len(self.checks) == 1 or self.checks[0].golden.error:
            return self.checks[0].golden_violation(how_to_accept)
        for worker, own in enumerate(self.checks):
            if outcome := own.golden_violation(how_to_accept):
                off = next(name for name, check in own.curve_checks.items() if check.golden_fault())
                # Only the first printer's values are recorded, and so can be accepted.
                fix = outcome.fix if worker == self._first_printer(off) else _WORKERS_DIFFER
                return replace(outcome, worker=worker, fix=fix)
        return None

    def _first_printer(self, metric: str) -> int:
        printers = (worker for worker, own in enumerate(self.checks) if _has_printed(own, metric))
        return next(printers, 0)


def _has_printed(checks: OutputChecks, metric: str) -> bool:
    return ("metrics", checks.settings.metrics[metric].pattern) in checks.findings.found


def _only_what_it_printed(checks: OutputChecks) -> OutputChecks:
    metrics = {n: m for n, m in checks.settings.metrics.items() if _has_printed(checks, n)}
    settings = replace(checks.settings, expect=(), metrics=metrics)
    return dataclasses.replace(checks, settings=settings)
