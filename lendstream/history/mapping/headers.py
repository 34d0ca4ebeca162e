"""Matches the columns that a mapping names with those that a file has."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from lendstream.errors import UserError


def plain_name(name: str) -> str:
    """Letter case, spaces, hyphens and underscores do not tell columns apart."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def header_index(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """The first row that names the most of the wanted columns, which passes over any title."""
    names = set(map(plain_name, wanted))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return max(
        range(len(rows)), key=lambda at: (len(names & set(map(plain_name, rows[at]))), filled[at] > max(filled) / 2)
    )


def locate(path: Path, header: Sequence[str], wanted: Collection[str] | None, hint: str = "") -> dict[str, int]:
    """The position of each wanted column, or of all. "#3" is the third, whatever its name."""
    if wanted is None:
        return {
            name.strip() if name.strip() and list(header).count(name) == 1 else f"#{at + 1}": at
            for at, name in enumerate(header)
        }
    positions = {}
    for name in wanted:
        found = (
            [at for at, cell in enumerate(header) if name in (cell.strip(), f"#{at + 1}")]
            or [at for at, cell in enumerate(header) if plain_name(cell) == plain_name(name)]
        )  # fmt: skip
        if not found:
            has = ", ".join(f'"{cell:.60}"' for cell in header[:60])
            raise UserError(f'{path} has no column "{name}"; found {has}. Correct the name in the mapping{hint}.')
        if len(found) > 1:
            raise UserError(
                f'{path} has {len(found)} columns named "{name}". Choose one by position, such as "#{found[0] + 1}".'
            )
        positions[name] = found[0]
    return positions
