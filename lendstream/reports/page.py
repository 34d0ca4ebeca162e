"""The page, its sections and its text blocks."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup, escape

Block = str | Markup
"""Plain text becomes an escaped paragraph. `Markup` comes from this package's helpers."""

_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
content="default-src 'none'; style-src 'unsafe-inline'; script-src {hashes}">
<title>{title}</title><style>{style}</style></head>
<body><header><h1>{title}</h1><p>{subtitle}</p><nav>{links}</nav></header><main>{sections}</main>
{scripts}</body></html>
""")


@dataclass(frozen=True)
class Section:
    """One titled part of a report. Charts that follow one another in it sit side by side."""

    title: str
    blocks: Sequence[Block]


def each(template: str, rows: Iterable[Sequence[object]]) -> Markup:
    """`template` filled with each row's escaped values."""
    return Markup("").join(Markup(template).format(*row) for row in rows)


def warning(text: str) -> Markup:
    return Markup('<p class="warning">{}</p>').format(_with_code(text))


def heading(title: str, text: str) -> Markup:
    """A heading within a section, with a line under it."""
    return Markup("<hgroup><h3>{}</h3><p>{}</p></hgroup>").format(title, text)


def bullets(items: Iterable[str]) -> Markup:
    return Markup("<ul>{}</ul>").format(each("<li>{}</li>", zip(map(_with_code, items))))


def figures(values: Mapping[str, str]) -> Markup:
    """A row of headline figures, by their labels. What follows a line break in one is set small."""
    rows = ((label, *value.partition("\n")[::2]) for label, value in values.items())
    return Markup('<dl class="figures">{}</dl>').format(
        each("<div><dt>{}</dt><dd>{}<small>{}</small></dd></div>", rows)
    )


def render_report(title: str, sections: Sequence[Section], subtitle: str = "") -> str:
    numbered = [
        (number, section.title, Markup("").join(map(_block, section.blocks)))
        for number, section in enumerate(sections, 1)
    ]
    scripts = [_asset("vendor/chart.umd.min.js"), _asset("charts.js")]
    return _PAGE.format(
        title=title,
        subtitle=subtitle,
        style=_asset("style.css"),
        scripts=each("<script>{}</script>", zip(scripts)),
        hashes=" ".join(f"'sha256-{base64.b64encode(hashlib.sha256(s.encode()).digest()).decode()}'" for s in scripts),
        links=each('<a href="#s{0}">{1}</a>', numbered),
        sections=each('<section id="s{0}"><h2>{1}</h2>{2}</section>\n', numbered),
    )


def write_report(path: Path, title: str, sections: Sequence[Section], subtitle: str = "") -> None:
    path.write_text(render_report(title, sections, subtitle), encoding="utf-8")


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _block(block: Block) -> Markup:
    return block if isinstance(block, Markup) else Markup("<p>{}</p>").format(_with_code(block))


def _with_code(text: str) -> Markup:
    """The escaped text, with what stands between backticks set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))
