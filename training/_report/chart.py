"""Curves as inline SVG. No text from a run goes in, so nothing here needs escaping."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from training._report.curves import Values

Point = tuple[float, float]

COLOURS = 6
_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 496, 14, 230
_MOST_DOTS = 40


@dataclass(frozen=True)
class _Axis:
    """Maps values onto pixels. With `log`, `low` and `high` are powers of ten."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    def pixel(self, value: float) -> float:
        value = math.log10(value) if self.log else value
        span = self.high / 2 - self.low / 2  # halved, since the whole could overflow
        share = (value / 2 - self.low / 2) / span if span else 0.5
        return self.start + share * (self.end - self.start)

    def ticks(self, *, whole: bool = False) -> list[tuple[float, str]]:
        """Return a few round values, and their labels."""
        rough = self.high / 6 - self.low / 6
        if rough <= max(abs(self.low) * 1e-9, 1e-300):
            return [(self.low, f"{self.low:.{15 if whole else 5}g}")]
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * size for size in (1, 2, 5, 10) if power * size >= rough)
        if whole or self.log:
            step = max(step, 1)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = [10.0 ** (n * step) if self.log else n * step for n in steps]
        return [(value, _label(value)) for value in values if value or not self.log]


def chart(
    places: Sequence[float],
    series: list[Values],
    marked: float | None,
    axis: str = "epoch",
    *,
    from_zero: bool = False,
) -> str:
    """Draw each series against the `places`, which rise, with a line at the `marked` one."""
    finite = [y for values in series for y in values if y is not None and math.isfinite(y)]
    if not finite:
        return '<p class="empty">No finite value to draw.</p>'
    across = _Axis(places[0], places[-1], _LEFT, _RIGHT)
    up = _value_axis(min(*finite, 0) if from_zero else min(finite), max(finite))
    parts = list(_grid(across, up, axis))
    if marked is not None:
        parts.append(f'<path class="best" d="M{across.pixel(marked):.1f} {_TOP}V{_BOTTOM}"/>')
    xs = [across.pixel(place) for place in places]
    for index, values in enumerate(series):
        parts.append(f'<g class="c{index % COLOURS}">{"".join(_curve(xs, values, up))}</g>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def _value_axis(low: float, high: float) -> _Axis:
    if low > 0 and high >= low * 100:  # A falling loss would otherwise lie flat on the axis.
        return _Axis(math.log10(low), math.log10(high), _BOTTOM - 6, _TOP, log=True)
    if high - low <= abs(low) * 1e-8:  # Rounding noise is not a curve.
        high = low
    return _Axis(low, high, _BOTTOM - 6, _TOP)


def _label(value: float) -> str:
    return f"{value:,.10g}" if not value or 1e-4 <= abs(value) < 1e7 else _scientific(value)


def _scientific(value: float) -> str:
    digits, exponent = f"{value:.8e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"


def _grid(across: _Axis, up: _Axis, axis: str) -> Iterator[str]:
    for value, label in up.ticks():
        y = up.pixel(value)
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 7}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'
    for value, label in across.ticks(whole=axis == "epoch"):
        x = across.pixel(value)
        yield f'<path class="axis" d="M{x:.1f} {_BOTTOM}v4"/>'
        yield f'<text x="{x:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{label}</text>'
    yield f'<path class="axis" d="M{_LEFT} {_BOTTOM}H{_RIGHT}"/>'
    yield f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 4}" text-anchor="middle">{axis}</text>'
    if up.log:
        yield f'<text x="{_LEFT}" y="{_HEIGHT - 4}">log scale</text>'


def _curve(xs: list[float], values: Values, up: _Axis) -> Iterator[str]:
    """An empty cell is passed over. NaN and infinity break the line, and get a cross."""
    runs: list[list[Point]] = [[]]
    crosses: dict[int, None] = {}
    points = ((x, y) for x, y in zip(xs, values, strict=True) if y is not None)
    # Each pixel column keeps its extremes, so a spike shows however long the run is.
    for column, group in itertools.groupby(points, key=lambda point: round(point[0])):
        within = list(group)
        finite = [point for point in within if math.isfinite(point[1])]
        if finite:
            ends = {min(finite, key=lambda p: p[1]), max(finite, key=lambda p: p[1])}
            runs[-1] += [(x, up.pixel(y)) for x, y in sorted(ends)]
        elif runs[-1]:
            runs.append([])
        if len(finite) < len(within):
            crosses[column] = None
    sparse = sum(map(len, runs)) <= _MOST_DOTS
    for run in runs:
        if len(run) > 1:
            yield f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in run)}"/>'
        if sparse or len(run) == 1:
            yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in run)
    if crosses:
        marks = "".join(f"M{x - 3} 2l6 6m0 -6l-6 6" for x in crosses)
        yield f'<path class="cross" d="{marks}"><title>NaN or infinite</title></path>'
