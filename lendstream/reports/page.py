"""The page, its sections and its text blocks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from markupsafe import Markup

Block = str | Markup
"""Plain text becomes an escaped paragraph. `Markup` comes from this package's helpers."""

_PAGE = Markup("""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head>
<body><header><h1>{title}</h1><p>{subtitle}</p><nav>{links}</nav></header><main>{sections}</main></body></html>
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
    return Markup('<p class="warning">{}</p>').format(text)


def bullets(items: Iterable[str]) -> Markup:
    return Markup("<ul>{}</ul>").format(each("<li>{}</li>", zip(items)))


def figures(values: Mapping[str, str]) -> Markup:
    """A row of headline figures, by their labels."""
    return Markup('<dl class="figures">{}</dl>').format(each("<div><dt>{}</dt><dd>{}</dd></div>", values.items()))


def render_report(title: str, sections: Sequence[Section], subtitle: str = "") -> str:
    numbered = [
        (number, section.title, Markup("").join(map(_block, section.blocks)))
        for number, section in enumerate(sections, 1)
    ]
    return _PAGE.format(
        title=title,
        subtitle=subtitle,
        style=Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
        links=each('<a href="#s{0}">{1}</a>', numbered),
        sections=each('<section id="s{0}"><h2>{1}</h2>{2}</section>\n', numbered),
    )


def write_report(path: Path, title: str, sections: Sequence[Section], subtitle: str = "") -> None:
    path.write_text(render_report(title, sections, subtitle), encoding="utf-8")


def _block(block: Block) -> Markup:
    return block if isinstance(block, Markup) else Markup("<p>{}</p>").format(block)
