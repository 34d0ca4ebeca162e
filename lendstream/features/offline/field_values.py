"""Reads one field of a scanned history, whose values are spread over a column for each kind."""

from collections.abc import Iterable
from functools import reduce

import polars as pl

from lendstream.events.values import Value
from lendstream.features.fields import MAX_TEXT_LENGTH, OWN_FIELDS, entity_key
from lendstream.history.columns import KINDS, Kind, attribute_column
from lendstream.history.reader import History
from lendstream.history.typed_columns import map_distinct

# Most identifiers match both. Such a text is no placeholder, and its other spellings differ only in letter case.
_PLAIN, _DIGIT = f"^[0-9A-Za-z_+-]{{6,{MAX_TEXT_LENGTH}}}$", "[1-8]"


def scan_fields(history: History, topic: str, fields: Iterable[str]) -> pl.LazyFrame:
    """A topic's events with their own fields, and only the attributes among `fields`."""
    return history.scan(topic, [field for field in dict.fromkeys(fields) if field not in OWN_FIELDS[topic]])


def field_columns(topic: str, field: str, schema: pl.Schema) -> dict[Kind, pl.Expr]:
    """The field's values of each kind."""
    if field in OWN_FIELDS[topic]:
        return {"number": pl.col(field).cast(pl.Float64)} if field == "period" else {"text": pl.col(field)}
    return {kind: pl.col(name) for kind in KINDS if (name := attribute_column(kind, field)) in schema}


def sent_values(events: pl.DataFrame, topic: str, field: str) -> list[pl.Series]:
    """The field's values as they were sent, in at least one column. Each event has a value in at most one."""
    sent = [events.select(column).to_series() for column in field_columns(topic, field, events.schema).values()]
    return sent or [pl.Series(dtype=pl.String).clear(len(events))]


def field_kinds(history: History, topic: str, field: str) -> set[Kind]:
    """The kinds of value that the field takes. Reads only as far as the first value of each."""
    events = scan_fields(history, topic, [field])
    columns = field_columns(topic, field, events.collect_schema())
    if field in OWN_FIELDS[topic]:
        return set(columns)
    return {kind for kind, column in columns.items() if len(events.select(column).drop_nulls().head(1).collect())}


def entity_keys(sent: Iterable[pl.Series]) -> pl.Series:
    """Each event's `entity_key`, as text. Null for a placeholder."""

    def read(value: Value) -> str | None:
        return None if (key := entity_key(value)) is None else key.decode()

    def keys_of(column: pl.Series) -> pl.Series:
        if column.dtype != pl.String:
            return map_distinct(column, read, pl.String())
        is_plain = (column.str.contains(_PLAIN) & column.str.contains(_DIGIT)).fill_null(False)
        others = map_distinct(column.set(is_plain, None), read, pl.String())
        return ("s" + column.str.to_lowercase()).zip_with(is_plain, others)

    return reduce(pl.Series.fill_null, map(keys_of, sent))
