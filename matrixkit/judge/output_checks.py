"""Checks on the output of a cell: `expect`, `forbid`, `metrics` and crashes."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from matrixkit.agent.masking import MASK, Secrets
from matrixkit.judge.curve_checks import CurveCheck, Fault
from matrixkit.judge.curve_scan import SHORTEST_IN_NUMBER, CurveRules, finite_number
from matrixkit.judge.excerpt import Excerpt, masked_text
from matrixkit.judge.golden_file import NO_GOLDEN, GoldenValues
from matrixkit.judge.search import SLOW_FIX, Findings, search, slow_pattern
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Metric, Settings
from matrixkit.model.text import one_line
from matrixkit.record.curves import Curve

_TRACEBACK = b"Traceback (most recent call last)"
_CRASHES = (
    # Python, and the shell's words for a child that a signal killed.
    *(b"Fatal Python error", b"Windows fatal exception", b"Segmentation fault", b"Bus error"),
    *(b"Illegal instruction", b"Floating point exception", b"Abort trap", b"(core dumped)"),
    *(b" Aborted    ", b"\nAborted\n"),
    # C and C++, sanitizers, and the crash handlers of glog, Ray, UCX, Open MPI and Java.
    *(b"terminate called", b"double free or corruption", b"stack smashing detected"),
    *(b"free(): invalid", b"free(): double free", b"ERROR: AddressSanitizer"),
    *(b"*** SIGSEGV", b"*** SIGABRT", b"Caught signal 11", b"*** Process received signal"),
    b"A fatal error has been detected by the Java",
    # Rust and Go.
    *(b" panicked at ", b"\npanic: "),
)
_OVERLAP = 64


@dataclass(frozen=True)
class OutputChecks:
    """The result of searching one job's whole output for its patterns."""

    settings: Settings
    findings: Findings
    secrets: Secrets
    golden: GoldenValues
    curve_checks: dict[str, CurveCheck]

    @property
    def curves(self) -> dict[str, Curve]:
        return {name: check.stored for name, check in self.curve_checks.items()}

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that are numbers and hold no secret."""
        numbers = {}
        for name, capture in self._captures.items():
            number = finite_number(capture.unmasked)
            if number is not None and not self._is_secret(capture):
                numbers[name] = number
        return numbers

    @property
    def warnings(self) -> list[str]:
        of_last = [
            f"the metric {name} is not recorded, since its value holds a secret"
            for name, capture in self._captures.items()
            if self._is_secret(capture) and finite_number(capture.unmasked) is not None
        ]
        return of_last + [
            f"the points of the metric {name} that hold a secret are not recorded"
            for name, check in self.curve_checks.items()
            if check.scanned.holds_secret
        ]

    def violation(self) -> Outcome | None:
        """Return the outcome for the first check that the output fails, but for golden values."""
        if forbidden := self._forbidden():
            return forbidden
        if self.findings.too_slow:
            reason = slow_pattern(self.findings.too_slow)
            return Outcome(
                status=Status.ERROR, cause="pattern", reason=reason, fix=SLOW_FIX, exit_code=0
            )
        for pattern in self.settings.expect:
            if ("expect", pattern) not in self.findings.found:
                reason = f"it exited 0, but no output matches expect '{pattern}'"
                return self._failed("expect", reason)
        for name, metric in self.settings.metrics.items():
            if name in self.curve_checks and (fault := self.curve_checks[name].own_fault()):
                return self._metric_failure(fault)
            if problem := _metric_problem(metric, self._captures.get(name), self.secrets):
                return self._failed("metric", f"the metric {name} {problem}")
        return None

    def early_violation(self) -> Outcome | None:
        """As `violation`, for output that was cut short, and so may lack anything."""
        if forbidden := self._forbidden():
            return forbidden
        for check in self.curve_checks.values():
            if fault := check.own_fault():
                return self._metric_failure(fault)
        return None

    def _forbidden(self) -> Outcome | None:
        for pattern in self.settings.forbid:
            if excerpts := self.findings.found.get(("forbid", pattern)):
                line = masked_text(excerpts, self.secrets)
                return self._failed("forbid", f"the output matches forbid '{pattern}': {line}")
        return None

    def golden_violation(self, how_to_accept: str) -> Outcome | None:
        """Return the outcome if output that has no other violation is off the golden file."""
        if error := self.golden.error:
            fix = error.fix or f"to record these values, {how_to_accept}"
            if not self.settings.golden_metrics:
                fix = "give a metric a tolerance, or leave golden empty for this cell"
            return self._metric_failure(Fault(error.detail, error.evidence, fix=fix))
        for check in self.curve_checks.values():
            if fault := check.golden_fault():
                fix = f"if the change is intended, {how_to_accept}"
                return self._metric_failure(fault._replace(fix=fix))
        return None

    def _metric_failure(self, fault: Fault) -> Outcome:
        reason = f"{fault.detail}: {fault.evidence}"
        if fault.line:
            reason += f"; the log says: {fault.line}"
        return Outcome(
            status=Status.FAILED,
            cause="metric",
            reason=one_line(self.secrets.mask_text(reason), 700),
            detail=one_line(self.secrets.mask_text(fault.detail)),
            fix=fault.fix,
            exit_code=0,
            excerpt=(fault.line,) if fault.line else (),
        )

    @property
    def _captures(self) -> dict[str, Excerpt]:
        return {
            name: excerpt
            for name, metric in self.settings.metrics.items()
            for excerpt in self.findings.found.get(("metrics", metric.pattern), [])
        }

    def _is_secret(self, capture: Excerpt) -> bool:
        if capture.masked(self.secrets).strip() == MASK.decode():
            return True
        return self.secrets.mask_part(*capture, shortest=SHORTEST_IN_NUMBER) != capture.unmasked

    def _failed(self, cause: str, reason: str) -> Outcome:
        # Masked before it is cut, as the pattern itself may hold a secret.
        reason = one_line(self.secrets.mask_text(reason), 500)
        return Outcome(status=Status.FAILED, cause=cause, reason=reason, exit_code=0)


def check_output(
    output: Iterable[bytes],
    secrets: Secrets,
    settings: Settings,
    cancel: threading.Event | None = None,
    golden: GoldenValues = NO_GOLDEN,
) -> OutputChecks:
    """Search the output, as it was printed. Raises StoppedError soon after `cancel` is set."""
    queries = [("forbid", pattern) for pattern in settings.forbid]
    queries += [("expect", pattern) for pattern in settings.expect]
    queries += [("metrics", metric.pattern) for metric in settings.metrics.values()]
    rules = list(curve_rules(settings, golden))
    findings = search(queries, output, cancel, rules, secrets)
    curve_checks = {
        each.name: CurveCheck(each, findings.curves[each.name], secrets)
        for each in rules
        if each.name in findings.curves
    }
    return OutputChecks(settings, findings, secrets, golden, curve_checks)


def curve_rules(settings: Settings, golden: GoldenValues = NO_GOLDEN) -> Iterator[CurveRules]:
    """Yield the rules of each metric that is followed at every point."""
    compared = settings.golden_metrics
    for name, metric in settings.metrics.items():
        if metric.every or name in compared:
            low, high = (metric.min, metric.max) if metric.every else (None, None)
            tolerance = metric.tolerance if name in compared else None
            values = golden.by_metric.get(name, ())
            yield CurveRules(name, metric.pattern, low, high, values, tolerance)


def _metric_problem(metric: Metric, capture: Excerpt | None, secrets: Secrets) -> str | None:
    if capture is None:
        return f"was never printed: no output matches '{metric.pattern}'"
    text = capture.masked(secrets)
    if (number := finite_number(capture.unmasked)) is None:
        return f"is '{text[:50]}', which is not a finite number"
    if metric.min is not None and number < metric.min:
        return f"is {text.strip()}, below its min of {metric.min:.15g}"
    if metric.max is not None and number > metric.max:
        return f"is {text.strip()}, above its max of {metric.max:.15g}"
    return None


def crash_warnings(output: Iterable[bytes], cancel: threading.Event | None = None) -> list[str]:
    """Warn of a traceback or crash. The warnings quote only our list, and so no secret."""
    has_traceback = False
    crash: bytes | None = None
    overlap = b"\n"
    for block in output:
        data = overlap + block
        overlap = data[-_OVERLAP:]
        absent: set[int] = set()
        has_traceback = has_traceback or contains(data, _TRACEBACK, absent)
        for marker in _CRASHES:
            if crash is None and contains(data, marker, absent):
                crash = marker
        if cancel and cancel.is_set():
            break
    warnings = ["it passed, but its log holds a traceback"] if has_traceback else []
    if crash:
        words = crash.decode().strip(" \n*:")
        warnings.append(f"it passed, but its log shows that a process crashed: {words}")
    return warnings


def contains(data: bytes, marker: bytes, absent: set[int]) -> bool:
    """Whether the marker is in the data. `absent` collects the bytes that the data lacks."""
    if not absent.isdisjoint(marker):
        return False
    # A search for one byte is many times quicker, and most logs lack some letter.
    for byte in marker:
        if byte not in data:
            absent.add(byte)
            return False
    return marker in data
