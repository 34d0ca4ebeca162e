"""Tables, and the ways that numbers and dates are written in them."""

import math
import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from lendstream.reports import tables
from lendstream.reports.page import each
from lendstream.times import format_time

Cell = str | int | float | None
MISSING = "\N{EN DASH}"
_STARTS_AS_NUMBER = re.compile(rf"[-+]?[0-9]|{MISSING}$")


def number(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None or math.isnan(value) else f"{value:,.{digits}f}"


def percent(share: float | None, digits: int = 1) -> str:
    return MISSING if share is None or math.isnan(share) else f"{share:,.{digits}%}"


def with_interval(value: str, low: str, high: str) -> str:
    return value if MISSING in (value, low, high) else f"{value} ({low} to {high})"


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]], caption: str = "", *, half: bool = False) -> Markup:
    """An HTML table. Floats get three decimals, and columns of numbers are set to the right.

    A `half` table leaves room for a chart beside it.
    """
    texts = [[_text(cell) for cell in row] for row in rows]
    sides = [
        "right" if column and all(_STARTS_AS_NUMBER.match(row[column]) for row in texts) else "left"
        for column in range(len(headers))
    ]
    body = (each('<td class="{}">{}</td>', zip(sides, row, strict=True)) for row in texts)
    return Markup('<div class="{}"><table>{}<thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>').format(
        "table half" if half else "table",
        Markup("<caption>{}</caption>").format(caption) if caption else "",
        each('<th scope="col" class="{}">{}</th>', zip(sides, headers, strict=True)),
        each("<tr>{}</tr>", zip(body)),
    )


def folded(summary: str, content: Markup) -> Markup:
    """Content that shows only its summary until it is opened, such as a long table."""
    return Markup("<details><summary>{}</summary>{}</details>").format(summary, content)


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return number(cell, 0 if isinstance(cell, int) else 3)


def ranged(estimate: Iterable[float]) -> str:
    """A value, and the two ends of its interval."""
    return tables.with_interval(*map(tables.number, estimate))


def ranged_percent(estimate: Iterable[float]) -> str:
    return tables.with_interval(*map(tables.percent, estimate))


def day(time_ms: int) -> str:
    return format_time(time_ms)[:10]
