"""Tables as plain text, for a command's standard output."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table


def text_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The first `text_columns` are set to the left, the rest to the right. No cell is cut or read as markup."""
    columns = (Column(name, justify="left" if at < text_columns else "right") for at, name in enumerate(headers))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=10_000, markup=False, emoji=False, color_system=None).print(table)
    return "\n".join([title, *map(str.rstrip, text.getvalue().splitlines())])
