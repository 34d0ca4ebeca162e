"""Line and bar charts. Each is a canvas that carries its own data, and `charts.js` draws it with Chart.js."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from lendstream.reports import tables

Series = tuple[Iterable[float], Iterable[float]]
"""The x values and the y values. A point with a NaN is left out."""

_MOST_POINTS = 300
_LINE_HEIGHT_PX, _BAR_AXIS_PX, _BAR_PX_PER_LINE = 300, 56, 15
# A phone has room for this much beside a bar.
_LABEL_CHARACTERS, _LABEL_LINES = 22, 3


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
    chart = {
        "kind": "line",
        "series": [{"name": name, "points": _points(*values)} for name, values in series.items()],
        "x": {"label": x_label, "percent": x_percent, "names": list(x_names)},
        "y": {"label": y_label, "percent": y_percent, "includes": list(y_includes)},
        "diagonal": diagonal,
    }
    return _figure(title, chart, _LINE_HEIGHT_PX)


def bars(title: str, values: Mapping[str, float], *, percent: bool = False, digits: int = 3, label: str = "") -> Markup:
    """Horizontal bars, in the order given. `label` says what their length is."""
    names = [textwrap.wrap(name, _LABEL_CHARACTERS, max_lines=_LABEL_LINES, placeholder="…") for name in values]
    chart = {
        "kind": "bars",
        "names": names,
        "values": [_short(value) if math.isfinite(value) else None for value in values.values()],
        "texts": [tables.percent(value) if percent else tables.number(value, digits) for value in values.values()],
        "x": {"label": label, "percent": percent},
    }
    row_px = 9 + _BAR_PX_PER_LINE * max(map(len, names), default=1)
    return _figure(title, chart, _BAR_AXIS_PX + row_px * len(values))


def _points(xs: Iterable[float], ys: Iterable[float]) -> list[dict[str, float]]:
    points = [(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(x) and math.isfinite(y)]
    return [{"x": _short(x), "y": _short(y)} for x, y in points[: -1 : 1 + len(points) // _MOST_POINTS] + points[-1:]]


def _short(number: float) -> float:
    return float(f"{number:.6g}")


def _figure(title: str, chart: dict[str, Any], height_px: int) -> Markup:
    return Markup(
        '<figure><figcaption>{0}</figcaption><div class="chart" style="height:{1}px">'
        '<canvas role="img" aria-label="{0}" data-chart="{2}"></canvas></div></figure>'
    ).format(title, height_px, json.dumps(chart, separators=(",", ":")))
