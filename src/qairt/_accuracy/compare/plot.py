"""Line plots of SQNR, as inline SVG."""

import math
from collections.abc import Collection, Sequence
from html import escape
from typing import NamedTuple

from qairt._accuracy.compare.report import format_db

_WIDTH, _HEIGHT = 1000, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 14, 44
_LOWEST_DB, _HIGHEST_DB = -20, 100


class Series(NamedTuple):
    """One line of a plot."""

    title: str
    style: str
    """CSS classes: the stage, and `line` or `dots`."""
    values: Sequence[float]


class _Axes:
    def __init__(self, count: int, values: Sequence[float]) -> None:
        shown = [min(max(v, _LOWEST_DB), _HIGHEST_DB) for v in values if v != math.inf] or [0]
        self.count = count
        self.low = min(0, 10 * math.floor(min(shown) / 10))
        self.high = 10 * math.floor(max(*shown, 0) / 10) + 10

    def to_x(self, index: float) -> float:
        return round(_LEFT + (index + 0.5) / self.count * (_WIDTH - _LEFT - _RIGHT), 1)

    def to_y(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low)
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def draw_grid(self, axis_title: str) -> list[str]:
        parts = []
        for level in range(self.low, self.high + 1, 10):
            y = self.to_y(level)
            parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_WIDTH - _RIGHT}"/>')
            parts.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{level}</text>')
        for index in range(0, self.count, math.ceil(self.count / 16)):
            x, y = self.to_x(index), _HEIGHT - _BOTTOM + 18
            parts.append(f'<text x="{x}" y="{y}">{index}</text>')
        middle = self.to_y((self.low + self.high) / 2)
        parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}">{axis_title}</text>')
        parts.append(f'<text transform="translate(14 {middle}) rotate(-90)">SQNR, dB</text>')
        return parts


def plot(
    series: Sequence[Series],
    axis_title: str,
    names: Sequence[str] = (),
    wrong: Collection[int] = (),
) -> str:
    """Draw a figure with its legend. Each named position links to the element `layer-<index>`."""
    axes = _Axes(len(series[0].values), [value for one in series for value in one.values])
    parts = axes.draw_grid(axis_title)
    for one in series:
        points = [(axes.to_x(index), axes.to_y(value)) for index, value in enumerate(one.values)]
        if "line" in one.style and len(points) > 1:
            path = " ".join(f"{x},{y}" for x, y in points)
            parts.append(f'<polyline class="{one.style}" points="{path}"/>')
        else:
            parts += [f'<circle class="{one.style}" cx="{x}" cy="{y}" r="3"/>' for x, y in points]
    width, height = round((_WIDTH - _LEFT - _RIGHT) / axes.count, 2), _HEIGHT - _TOP - _BOTTOM
    for index, name in enumerate(names):
        figures = "".join(f"\n{one.title}: {format_db(one.values[index])}" for one in series)
        parts.append(
            f'<a href="#layer-{index}" tabindex="-1"><title>{escape(name + figures)}</title>'
            f'<rect class="{"wrong" if index in wrong else "column"}" '
            f'x="{axes.to_x(index - 0.5)}" y="{_TOP}" width="{width}" height="{height}"/></a>'
        )
    legend = "".join(f'<span><i class="{one.style}"></i>{one.title}</span>' for one in series)
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" text-anchor="middle" role="group" '
        f'aria-label="SQNR by {axis_title.lower()}">{"".join(parts)}</svg>'
        f"<figcaption>{legend}</figcaption></figure>"
    )
