"""Charts of metrics against their golden values, within a size that a browser opens quickly."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from matrixkit.model.result import Result
from matrixkit.model.text import counted
from matrixkit.model.tolerance import exact
from matrixkit.record.curves import Curve, read_curves
from matrixkit.record.record import Record

# Lines are drawn in a square of this size, which the page stretches.
SIZE = 1000
_MAX_CHARTS = 400
# A long curve is cut into columns. The charts share this many, and each gets a number in the range.
_ALL_COLUMNS = 20_000
_FEWEST_COLUMNS, _MOST_COLUMNS = 50, 400
# The plot of the difference shows this many tolerances each way.
_TOLERANCES_SHOWN = 3
# Beyond this, the difference of two values might not be finite.
_LARGEST = 1e300

Values = Sequence[float | None]
# A label, and where it stands in percent.
Tick = tuple[str, float]


@dataclass(frozen=True)
class Plot:
    # SVG paths.
    values: str
    golden: str
    band: str
    # In percent from the top.
    ticks: list[Tick]
    bounds: list[Tick]
    # Of the first point that is off, if that has a value.
    mark: float | None


@dataclass(frozen=True)
class Chart:
    name: str
    # What it shows, in words.
    summary: str
    tolerance: str | None
    plot: Plot
    # The distance from the golden values, on which a narrow tolerance can be seen.
    difference: Plot | None
    # In percent from the left.
    ticks: list[Tick]
    mark: Tick | None


@dataclass(frozen=True)
class CellCharts:
    shown: list[Chart]
    left_out: int


class Charts:
    """The cells that are asked for first get their charts."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._room = _MAX_CHARTS
        wanted = sum(len(cell.settings.metrics) for cell, result in record.rows if _file(result))
        self._columns = min(_MOST_COLUMNS, max(_FEWEST_COLUMNS, _ALL_COLUMNS // max(1, wanted)))

    def of(self, result: Result) -> CellCharts:
        stored = read_curves(self._record.file(_file(result)))
        named = stored.curves.items() if stored else ()
        curves = [(name, curve) for name, curve in named if curve.values or curve.golden]
        shown = [chart(name, curve, self._columns) for name, curve in curves[: self._room]]
        self._room -= len(shown)
        return CellCharts(shown, len(curves) - len(shown))


def _file(result: Result) -> str | None:
    attempt = result.deciding_attempt
    return attempt.curves if attempt else None


def chart(name: str, curve: Curve, columns: int) -> Chart:
    length = max(len(curve.values), len(curve.golden))
    off = None if curve.first_off is None else curve.first_off - 1
    axis = _PointAxis(length, columns, off)
    steps = [round(each) for each in _round_numbers(1, length) if each == round(each)]
    return Chart(
        name=name,
        summary=_summary(curve),
        tolerance=curve.tolerance if curve.golden else None,
        plot=_plot(curve, axis),
        difference=_difference_plot(curve, axis) if curve.golden else None,
        ticks=[(str(point), axis.percent(point - 1)) for point in steps],
        mark=None if off is None else (f"point {off + 1}", axis.percent(min(off, length - 1))),
    )


def _summary(curve: Curve) -> str:
    points = counted(curve.points, "point")
    if len(curve.values) < curve.points:
        points += f", of which the first {len(curve.values)} are drawn"
    if curve.first_off is None:
        return f"{points}, all within {curve.tolerance} of golden" if curve.golden else points
    value, golden = (_at(each, curve.first_off - 1) for each in (curve.values, curve.golden))
    if curve.first_off > curve.points:
        found = "absent"
    elif value is not None:
        found = exact(value)
    elif curve.holds_secret or curve.first_off > len(curve.values):
        found = "not recorded"
    else:
        found = "not a finite number"
    wanted = "" if golden is None else f"; golden is {exact(golden)} ± {curve.tolerance}"
    if curve.golden and golden is None:
        wanted = f"; golden ends at point {len(curve.golden)}"
    return f"{points}; the first that is off is point {curve.first_off}: {found}{wanted}"


def _at(values: Values, index: int | None) -> float | None:
    return values[index] if index is not None and 0 <= index < len(values) else None


@dataclass(frozen=True)
class _PointAxis:
    length: int
    columns: int
    # The index of the first point that is off.
    off: int | None

    def percent(self, index: int) -> float:
        share = index / (self.length - 1) if self.length > 1 else 0.5
        # With room for a mark on the first or the last point.
        return round(1 + 98 * share, 1)

    def cut(self, count: int) -> list[range]:
        """Split the indexes of a curve with that many points into columns."""
        width = math.ceil(self.length / self.columns)
        return [range(start, min(count, start + width)) for start in range(0, count, width)]

    def telling(self, values: Values) -> list[int]:
        """Pick the points to draw: each column's extremes and first gap, the ends, and `off`."""
        kept = {0, len(values) - 1, self.off or 0}
        for column in self.cut(len(values)):
            known = [(value, at) for at in column if (value := values[at]) is not None]
            if known:
                kept |= {min(known)[1], max(known)[1]}
            if len(known) < len(column):
                kept.add(next(at for at in column if values[at] is None))
        return sorted(at for at in kept if 0 <= at < len(values))


@dataclass(frozen=True)
class _Scale:
    axis: _PointAxis
    low: float
    high: float

    @classmethod
    def around(cls, axis: _PointAxis, values: Sequence[float]) -> _Scale:
        low, high = (_clamped(each(values, default=0.0), _LARGEST) for each in (min, max))
        # Of a flat curve, or one whose differences are too small to divide.
        least = max(abs(high) * 1e-12, 1 / _LARGEST)
        margin = (high - low) * 0.08 if high - low > least else max(abs(high) * 0.1, 0.1)
        return cls(axis, low - margin, high + margin)

    def percent(self, value: float) -> float:
        """From the top. What is beyond the scale stays just out of sight."""
        share = (self.high - value) / (self.high - self.low)
        return round(50 + _clamped(100 * share - 50, 55), 1)

    def mark(self, values: Values) -> float | None:
        value = _at(values, self.axis.off)
        return None if value is None else 50 + _clamped(self.percent(value) - 50, 50)

    def line(self, values: Values) -> str:
        points = [(at, values[at]) for at in self.axis.telling(values)]
        path = ""
        for _, stretch in groupby(points, key=lambda point: point[1] is None):
            if places := self._places(stretch):
                # The `h0` makes a dot of a point that stands alone.
                path += f"M{' '.join(places)}h0"
        return path

    def band(self, lows: Sequence[float], highs: Sequence[float]) -> str:
        upper = self._places((at, highs[at]) for at in self.axis.telling(highs))
        lower = self._places((at, lows[at]) for at in self.axis.telling(lows))
        return f"M{' '.join(upper + lower[::-1])}z" if upper else ""

    def _places(self, points: Iterable[tuple[int, float | None]]) -> list[str]:
        known = [(at, self.percent(value)) for at, value in points if value is not None]
        if self.axis.length == 1:
            # A single value is drawn as a level.
            places = [(x, y) for _, y in known for x in (30.0, 70.0)]
        else:
            places = [(self.axis.percent(at), y) for at, y in known]
        return [f"{round(x * SIZE / 100)},{round(y * SIZE / 100)}" for x, y in places]


def _plot(curve: Curve, axis: _PointAxis) -> Plot:
    tolerance = curve.limit
    lows = [golden - tolerance.around(golden) for golden in curve.golden]
    highs = [golden + tolerance.around(golden) for golden in curve.golden]
    scale = _Scale.around(axis, [*lows, *highs, *(v for v in curve.values if v is not None)])
    return Plot(
        values=scale.line(curve.values),
        golden=scale.line(curve.golden),
        band=scale.band(lows, highs),
        ticks=[(f"{n:.8g}", scale.percent(n)) for n in _round_numbers(scale.low, scale.high)],
        bounds=[
            (f"{name} {exact(bound)}", scale.percent(bound))
            for name, bound in (("min", curve.min), ("max", curve.max))
            if bound is not None and scale.low <= bound <= scale.high
        ],
        mark=scale.mark(curve.values),
    )


def _difference_plot(curve: Curve, axis: _PointAxis) -> Plot:
    tolerance = curve.limit
    differences = [
        None if value is None else _clamped(tolerance.distance(value, golden), _LARGEST)
        for value, golden in zip(curve.values, curve.golden, strict=False)
    ]
    largest = max((abs(each) for each in differences if each is not None), default=0.0)
    reach = _TOLERANCES_SHOWN * tolerance.amount or largest
    scale = _Scale.around(axis, [-reach, reach])
    edge, count = tolerance.amount or largest, len(curve.golden)
    unit = "%" if tolerance.is_relative else ""
    ends = _Scale(_PointAxis(axis.length, 1, None), scale.low, scale.high)
    return Plot(
        values=scale.line(differences),
        golden=ends.line([0.0] * count),
        band=ends.band([-tolerance.amount] * count, [tolerance.amount] * count),
        ticks=[(f"{n:+.3g}{unit}", scale.percent(n)) for n in (edge, -edge) if n],
        bounds=[],
        mark=scale.mark(differences),
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """Return up to six numbers in the range, 1, 2 or 5 times a power of ten apart."""
    if high <= low:
        return [low]
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _clamped(value: float, most: float) -> float:
    return max(-most, min(most, value))
