"""Reads one field of a scanned history, whose values are spread over a column for each kind."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import polars as pl

from lendstream.events.values import UnreadableError, Value, as_category, as_flag, comparable
from lendstream.features.fields import OWN_FIELDS, entity_key
from lendstream.features.program import quantity
from lendstream.history.columns import KIND_TYPES, KINDS, Kind, attribute_column
from lendstream.history.reader import History

# A field's values as they were sent. Each event has at most one.
Sent = Mapping[Kind, pl.Series]


def scan_fields(history: History, topic: str, fields: Iterable[str]) -> pl.LazyFrame:
    """A topic's events with their own fields, and only the attributes among `fields`."""
    return history.scan(topic, [field for field in dict.fromkeys(fields) if field not in OWN_FIELDS[topic]])


def field_columns(topic: str, field: str, schema: pl.Schema) -> dict[Kind, pl.Expr]:
    """The field's values of each kind."""
    if field in OWN_FIELDS[topic]:
        return {"number": pl.col(field).cast(pl.Float64)} if field == "period" else {"text": pl.col(field)}
    return {kind: pl.col(name) for kind in KINDS if (name := attribute_column(kind, field)) in schema}


def sent_values(events: pl.DataFrame, topic: str, field: str) -> Sent:
    columns = field_columns(topic, field, events.schema)
    sent = {kind: events.select(column).to_series() for kind, column in columns.items()}
    return sent or {"text": pl.Series(dtype=pl.String).clear(len(events))}


def field_kinds(history: History, topic: str, field: str) -> set[Kind]:
    """The kinds of value that the field takes. Reads only as far as the first value of each."""
    events = scan_fields(history, topic, [field])
    columns = field_columns(topic, field, events.collect_schema())
    if field in OWN_FIELDS[topic]:
        return set(columns)
    return {kind for kind, column in columns.items() if len(events.select(column).drop_nulls().head(1).collect())}


def map_distinct(column: pl.Series, read: Callable[[Value], object], dtype: pl.DataType) -> pl.Series:
    """Applies `read` to every value, calling it once for each distinct one."""
    distinct = column.drop_nulls().unique()
    if distinct.is_empty():
        return column.cast(pl.Null).cast(dtype)
    return column.replace_strict(distinct, pl.Series(map(read, distinct.to_list()), dtype=dtype), default=None)


def entity_keys(sent: Sent) -> pl.Series:
    """Each event's `entity_key`, as text. Null for a placeholder."""

    def read(value: Value) -> str | None:
        return None if (key := entity_key(value)) is None else key.decode()

    return _coalesce(map_distinct(column, read, pl.String()) for column in sent.values())


def as_commonest_kind(sent: Sent) -> pl.Series:
    """The values as one column, of the kind that most were sent in. Those that cannot be read as it are null.

    The spellings of a text all become its commonest one.
    """
    kind = max(sent, key=lambda kind: sent[kind].count())
    values = _coalesce(
        column if other == kind else map_distinct(column, _READERS[kind], KIND_TYPES[kind])
        for other, column in sent.items()
    )
    if kind != "text":
        return values
    # The type is part of the key because Python takes True for 1.
    spellings: dict[tuple[type, Value], str | None] = {(type(None), None): None}
    respelt = {}
    for text in commonest_first(values)["value"]:
        meaning = comparable(text)
        if (spelling := spellings.setdefault((type(meaning), meaning), text)) != text:
            respelt[text] = spelling
    return values.replace(respelt) if respelt else values


def commonest_first(values: pl.Series) -> pl.DataFrame:
    """Each distinct `value` with its `count`."""
    return values.drop_nulls().rename("value").value_counts().sort("count", "value", descending=[True, False])


def _flag_or_none(value: Value) -> bool | None:
    with suppress(UnreadableError):
        return as_flag(value)
    return None


_READERS: dict[Kind, Callable[[Value], Value]] = {"number": quantity, "flag": _flag_or_none, "text": as_category}


def _coalesce(columns: Iterable[pl.Series]) -> pl.Series:
    return pl.select(value=pl.coalesce(map(pl.lit, columns))).to_series()
