"""Line and bar charts as inline SVG."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from lendstream.reports import tables
from lendstream.reports.page import each

Series = tuple[Iterable[float], Iterable[float]]
"""The x values and the y values. A point with a NaN is left out."""

_COLOURS = 8
_MOST_POINTS, _MOST_MARKERS, _MOST_X_NAMES = 300, 30, 5
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 456, 10, 256


@dataclass(frozen=True)
class Axis:
    """A chart's axis: round ticks, and the place of a value along it."""

    ticks: list[float]
    start_px: float
    end_px: float

    @classmethod
    def covering(cls, values: Iterable[float], start_px: float, end_px: float) -> "Axis":
        finite = [float(value) for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        if math.isclose(low, high):
            high = low + (abs(low) or 1)
        rough = (high - low) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([index * step for index in range(first, last + 1)], start_px, end_px)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start_px + float(share) * (self.end_px - self.start_px), 1)

    def labelled(self, percent: bool) -> list[tuple[float, str]]:
        return [(self.place(tick), f"{tick * 100:,.6g}%" if percent else f"{tick:,.10g}") for tick in self.ticks]


def line(
    title: str,
    series: Mapping[str, Series],
    x_label: str,
    y_label: str,
    *,
    x_percent: bool = False,
    y_percent: bool = False,
    diagonal: bool = False,
    y_includes: Sequence[float] = (),
    x_names: Sequence[str] = (),
) -> Markup:
    """A line chart. `diagonal` draws y = x. `x_names` label x = 0, 1, 2 and so on, for periods."""
    lines = {name: _points(*values) for name, values in series.items()}
    xs = [x for points in lines.values() for x, _ in points]
    ys = [*(y for points in lines.values() for _, y in points), *y_includes]
    x_axis = Axis.covering([*xs, *ys] if diagonal else xs, _LEFT, _RIGHT)
    y_axis = Axis.covering([*xs, *ys] if diagonal else ys, _BOTTOM, _TOP)
    x_ticks = x_axis.labelled(x_percent)
    if x_names:
        x_axis = Axis([-0.5, len(x_names) - 0.5], _LEFT, _RIGHT)
        x_ticks = [(x_axis.place(x), name) for x, name in enumerate(x_names)][:: -(-len(x_names) // _MOST_X_NAMES)]
    parts = [
        each(
            f'<path class="grid" d="M{_LEFT} {{0}}H{_RIGHT}"/><text class="end" x="{_LEFT - 6}" y="{{0}}">{{1}}</text>',
            y_axis.labelled(y_percent),
        ),
        each(f'<text class="middle" x="{{}}" y="{_BOTTOM + 14}">{{}}</text>', x_ticks),
        Markup('<text class="middle" x="259" y="290">{}</text>').format(x_label),
        Markup('<text class="middle" transform="translate(9 133) rotate(-90)">{}</text>').format(y_label),
    ]
    if diagonal:
        parts.append(Markup(f'<path class="guide" d="M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}"/>'))
    for index, points in enumerate(lines.values()):
        placed = [(x_axis.place(x), y_axis.place(y)) for x, y in points]
        markers = each('<circle cx="{}" cy="{}" r="2.5"/>', placed if len(placed) <= _MOST_MARKERS else [])
        drawing = Markup('<g class="c{}"><polyline points="{}"/>{}</g>')
        parts.append(drawing.format(index % _COLOURS, each("{},{} ", placed), markers))
    keys = [(index % _COLOURS, name) for index, name in enumerate(lines)] if len(lines) > 1 else []
    return _figure(title, "half", 480, 300, parts, each('<span><i class="c{}"></i>{}</span>', keys))


def bars(title: str, values: Mapping[str, float], *, percent: bool = False, digits: int = 3) -> Markup:
    """Horizontal bars, in the order given."""
    axis = Axis.covering([0, *values.values()], 410, 900)
    parts = []
    for row, (name, value) in enumerate(values.items()):
        left, right = sorted([axis.place(0), axis.place(value if math.isfinite(value) else 0)])
        parts.append(
            Markup(
                '<g transform="translate(0 {})"><title>{}</title><text class="end" x="402">{}</text>'
                '<rect class="c0" x="{}" y="-7" width="{:.1f}" height="14" rx="2"/><text x="{:.1f}">{}</text></g>'
            ).format(
                12 + 22 * row,
                name,
                name if len(name) <= 66 else textwrap.shorten(name, 66, placeholder="\N{HORIZONTAL ELLIPSIS}"),
                left,
                right - left,
                right + 6,
                tables.percent(value) if percent else tables.number(value, digits),
            )
        )
    return _figure(title, "whole", 980, 22 * len(values) + 4, parts, Markup(""))


def _points(xs: Iterable[float], ys: Iterable[float]) -> list[tuple[float, float]]:
    points = [(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(x) and math.isfinite(y)]
    return points[: -1 : 1 + len(points) // _MOST_POINTS] + points[-1:]


def _figure(title: str, size: str, width: int, height: int, parts: list[Markup], legend: Markup) -> Markup:
    return Markup(
        '<figure class="{1}"><figcaption>{0}</figcaption>'
        '<svg role="img" aria-label="{0}" viewBox="0 0 {2} {3}">{4}</svg><div class="legend">{5}</div></figure>'
    ).format(title, size, width, height, Markup("").join(parts), legend)
