"""The verdict on a metric that is followed at every point, and the words for its first fault."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from matrixkit.agent.masking import Secrets
from matrixkit.judge.curve_scan import MAX_POINTS, CurveRules, Point, ScannedCurve, finite_number
from matrixkit.judge.excerpt import masked_text
from matrixkit.model.text import one_line
from matrixkit.model.tolerance import exact
from matrixkit.record.curves import Curve


class Fault(NamedTuple):
    # The same for all cells that are off alike, at whichever point.
    detail: str
    evidence: str
    # The line of the log that shows it, masked.
    line: str = ""
    fix: str | None = None


class CurveCheck(Struct, frozen=True):
    rules: CurveRules
    scanned: ScannedCurve
    secrets: Secrets

    @property
    def stored(self) -> Curve:
        rules, scanned = self.rules, self.scanned
        numbers = [point.number for point in (scanned.first_invalid, scanned.first_off) if point]
        if scanned.points < len(rules.golden):
            numbers.append(scanned.points + 1)
        return Curve(
            points=scanned.points,
            values=scanned.values,
            holds_secret=scanned.holds_secret,
            golden=list(rules.golden),
            tolerance=rules.tolerance,
            min=rules.min,
            max=rules.max,
            first_off=min(numbers, default=None),
        )

    def own_fault(self) -> Fault | None:
        """Find a fault that no golden values could excuse. An earlier point that is off leads."""
        invalid, off = self.scanned.first_invalid, self.scanned.first_off
        if invalid and off and off.number < invalid.number:
            first = self._off_golden(off)
            later = self._invalid(invalid).evidence
            return first._replace(evidence=f"{first.evidence}; then {later}")
        if invalid:
            return self._invalid(invalid)
        if self.rules.tolerance and self.scanned.points > MAX_POINTS:
            return Fault(
                f"the metric {self.rules.name} has too many points to compare",
                f"it has {self.scanned.points:,}, and the limit is {MAX_POINTS:,}",
                fix="print it less often, or have its pattern match only some steps",
            )
        return None

    def golden_fault(self) -> Fault | None:
        if off := self.scanned.first_off:
            return self._off_golden(off)
        last, wanted = self.scanned.last, len(self.rules.golden)
        if last and last.number < wanted:
            evidence = (
                f"point {last.number + 1} of {wanted} is absent, "
                f"as the output ends with point {last.number}{self._step(last)}"
            )
            return self._fault("has fewer points than its golden values", evidence, last)
        return None

    def _invalid(self, point: Point) -> Fault:
        value, rules = finite_number(point.capture.unmasked), self.rules
        place, text = self._place(point), self._text(point)
        if value is None:
            evidence = f"{place} is '{text}'"
            return self._fault("has a value that is not a finite number", evidence, point)
        if rules.min is not None and value < rules.min:
            breach = f"below its min of {exact(rules.min)}"
        else:
            assert rules.max is not None
            breach = f"above its max of {exact(rules.max)}"
        return self._fault("leaves its bounds", f"{place} is {text}, {breach}", point)

    def _off_golden(self, point: Point) -> Fault:
        golden, tolerance = self.rules.golden, self.rules.tolerance
        found = f"{self._place(point)} is {self._text(point)}"
        if point.number > len(golden):
            evidence = f"{found}, but the golden values end with point {len(golden)}"
            return self._fault("has more points than its golden values", evidence, point)
        evidence = f"{found}, not within {tolerance} of {exact(golden[point.number - 1])}"
        return self._fault("is off its golden values", evidence, point)

    def _fault(self, problem: str, evidence: str, point: Point) -> Fault:
        line = one_line(masked_text(point.line, self.secrets))
        return Fault(f"the metric {self.rules.name} {problem}", evidence, line)

    def _place(self, point: Point) -> str:
        return f"point {point.number} of {self.scanned.points}{self._step(point)}"

    def _step(self, point: Point) -> str:
        return f" (step {one_line(point.step.masked(self.secrets), 30)})" if point.step else ""

    def _text(self, point: Point) -> str:
        return one_line(point.capture.masked(self.secrets), 50)
