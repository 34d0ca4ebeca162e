"""Reads numbers as people write them: what `values.as_number` reads, and also thousands marks, commas and signs."""

from collections.abc import Sequence
from functools import cache

import polars as pl

from lendstream.events.values import Scalar, comparable

_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def _spelling(decimal: str, thousands: str) -> str:
    # As in 12,34,567.
    lakhs = "(,[0-9]{2})*" if thousands == "," else ""
    grouped = f"[1-9][0-9]{{0,2}}{lakhs}([{thousands}{_SPACES}][0-9]{{3}})+"
    return f"^[+-]?(([0-9]+|{grouped})([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?$"


SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
# In place of a decimal mark, where none is declared or borne out: only what `values.as_number` reads is a number.
PLAIN = "plain"


def without_signs(text: pl.Expr, strip: Sequence[str]) -> pl.Expr:
    """Removes the signs in `strip`, and puts a plain minus for a typographic one."""
    text = text.str.replace("\N{MINUS SIGN}", "-", literal=True)
    return text.str.replace_many(list(strip), [""] * len(strip)).str.strip_chars() if strip else text


def _minus_first(bare: pl.Expr) -> pl.Expr:
    """Respells "(12)", "12-" and "- 12" as "-12"."""
    return bare.str.replace(r"^\((.*)\)$|^(.*)-$", "-${1}${2}").str.replace(r"^([+-])\s*(.*?)\s*$", "${1}${2}")


def _number(bare: pl.Expr, decimal: str) -> pl.Expr:
    """The value, or null where the text is not a number with that decimal mark."""
    if decimal == PLAIN:
        value = bare.cast(pl.Float64, strict=False)
        return pl.when(value.is_finite()).then(value)
    digits = bare.str.replace_all(f"[^0-9eE+\\-{decimal}]", "").str.replace(",", ".", literal=True)
    value = digits.cast(pl.Float64, strict=False)
    return pl.when(bare.str.contains(SPELLINGS[decimal]) & value.is_finite()).then(value)


@cache
def _readings(decimal: str) -> tuple[pl.Expr, pl.Expr]:
    return _number(pl.col("text"), decimal), _number(_minus_first(pl.col("text")), decimal)


def read_numbers(text: pl.Series, decimal: str, strip: Sequence[str]) -> pl.Series:
    plain, respelt = _readings(decimal)
    bare = text.to_frame("text").select(without_signs(pl.col("text"), strip))
    values = bare.select(plain).to_series()
    # Respelling is slow, and seldom needed.
    if decimal != PLAIN and values.count() < text.count():
        again = bare.select(pl.when(values.is_null()).then("text")).select(respelt)
        values = values.fill_null(again.to_series())
    return values


def as_plain_number(text: pl.Expr, decimal: str | None, strip: Sequence[str]) -> pl.Expr:
    """Respells "$1,200.50" as "1200.5" for a formula. Cells with none of the signs, or with no sure value, stay."""
    bare = _minus_first(without_signs(text, strip))
    first, second = (_number(bare, decimal or mark) for mark in SPELLINGS)
    sure = pl.when((first == second).fill_null(True)).then(pl.coalesce(first, second))
    plain = sure.cast(pl.String).str.strip_suffix(".0")
    return pl.coalesce(pl.when(text.str.contains_any(list(strip))).then(plain), text)


def number_codes(codes: list[str], decimal: str) -> list[Scalar]:
    """The missing codes of a number, as a live event would hold them: -9999 for "-9.999,00"."""
    numbers = read_numbers(pl.Series(codes, dtype=pl.String), decimal, [])
    read = (comparable(code) if number is None else number for code, number in zip(codes, numbers, strict=True))
    return [
        int(code) if isinstance(code, float) and code.is_integer() and abs(code) < 2**53 else code
        for code in read
        if code is not None
    ]
