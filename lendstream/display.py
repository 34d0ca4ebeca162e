"""A finished HTML report, as Python users get it."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path


@dataclass(frozen=True)
class Report:
    """A notebook displays it in a sandboxed frame, which keeps its styles and charts apart from the notebook's own."""

    html: str = field(repr=False)

    def save(self, path: Path | str) -> None:
        Path(path).write_text(self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        # In such a frame, a link to a section would otherwise lead to the notebook's own address.
        page = escape(str(self.html).replace("<head>", '<head><base href="about:srcdoc">', 1))
        return (
            f'<iframe title="Report" sandbox="allow-scripts" style="width:100%;height:40rem" srcdoc="{page}"></iframe>'
        )
