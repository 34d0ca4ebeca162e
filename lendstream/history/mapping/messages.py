"""Turns a nested message, from a file or from a topic, into a flat row. It opens Debezium's envelope."""

import base64
from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import polars as pl

from lendstream.history.mapping.files import plain_name
from lendstream.history.mapping.schema import TableSettings
from lendstream.history.mapping.unknown_cells import OBJECT, PLACEHOLDERS, UNAVAILABLE

Message = dict[str, Any]

# What a change record adds to its row: `c`, `r`, `u` or `d`, and when the database committed it.
OPERATION, CHANGED_AT = CHANGE_COLUMNS = "__op", "__ts_ms"
_PAIR = {"key", "value"}
_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
_DATES = ("io.debezium.time.Date", "org.apache.kafka.connect.data.Date")
# The types of a column that has no zone, with the nanoseconds in their unit.
_LOCAL_TIMES = {
    "org.apache.kafka.connect.data.Timestamp": 10**6,
    "io.debezium.time.Timestamp": 10**6,
    "io.debezium.time.MicroTimestamp": 10**3,
    "io.debezium.time.NanoTimestamp": 1,
}


class MessageReader:
    """Reads the messages of a table that has a topic. Only the parts that may hold a wanted column are flattened."""

    def __init__(self, settings: TableSettings, wanted: Collection[str]) -> None:
        self._is_local = settings.time_zone not in (None, "UTC")
        names = [f"{plain_name(name)}." for name in (*wanted, *CHANGE_COLUMNS)]
        self._is_wanted = lru_cache(4096)(lambda key: any(name.startswith(f"{plain_name(key)}.") for name in names))
        self._is_column = lru_cache(4096)(lambda key: f"{plain_name(key)}." in names)

    def row(self, message: object) -> Message | None:
        """None for a message that holds no row, such as a tombstone. Raises ValueError for one that is unreadable."""
        if isinstance(message, dict) and "payload" in message and message.keys() == {"schema", "payload"}:
            message = self._typed(message["payload"], message["schema"])
        if message is None:
            return None
        if not isinstance(message, dict):
            raise ValueError(f"expected an object, found {type(message).__name__}")
        if "op" in message and isinstance(source := message.get("source"), dict):
            if not isinstance(row := message.get("after") or message.get("before"), dict):
                return None
            message = message | row | {OPERATION: message["op"], CHANGED_AT: source.get("ts_ms", message.get("ts_ms"))}
        is_wanted = self._is_wanted
        return flatten({key: value for key, value in message.items() if is_wanted(key)}, self._is_column)

    def _typed(self, value: Any, schema: Any) -> Any:
        try:
            return self._logical(value, schema or {})
        except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise ValueError(f"its `payload` does not fit its `schema`: {error}") from None

    def _logical(self, value: Any, schema: Message) -> Any:
        """The value that Kafka Connect's schema says is meant."""
        name = schema.get("name")
        if value is None:
            return None
        if name == "org.apache.kafka.connect.data.Decimal" and isinstance(value, str | bytes):
            return _decimal(value, schema["parameters"]["scale"])
        if name == "io.debezium.data.VariableScaleDecimal":
            return _decimal(value["value"], value["scale"])
        if name in _DATES and isinstance(value, int):
            return date(1970, 1, 1) + timedelta(days=value)
        if name in _LOCAL_TIMES and self._is_local and isinstance(value, int):
            return _EPOCH + timedelta(microseconds=value * _LOCAL_TIMES[name] // 1000)
        if (fields := schema.get("fields")) and isinstance(value, dict):
            return value | {field["field"]: self._logical(value.get(field["field"]), field) for field in fields}
        return value


def connect_schema_of(avro: Any, named: dict[str, Message]) -> Message:
    """What an Avro schema says in Kafka Connect's terms. `named` collects its records, which later fields refer to."""
    if isinstance(avro, list):
        return next(filter(None, (connect_schema_of(each, named) for each in avro)), {})
    if not isinstance(avro, dict):
        return named.get(avro.rpartition(".")[2], {})
    schema = {"name": avro.get("connect.name"), "parameters": avro.get("connect.parameters")}
    schema["fields"] = [
        connect_schema_of(each["type"], named) | {"field": each["name"]} for each in avro.get("fields", ())
    ]
    if "name" in avro:
        named[avro["name"].rpartition(".")[2]] = schema
    return schema


def _decimal(unscaled: str | bytes, scale: int | str) -> Decimal:
    digits = base64.b64decode(unscaled) if isinstance(unscaled, str) else unscaled
    return Decimal(f"{int.from_bytes(digits, signed=True)}e{-int(scale)}")


def flatten(message: Message, is_column: Callable[[str], bool] | None = None, prefix: str = "") -> Message:
    """Joins nested keys with dots. A list of keys and values counts as an object.

    An object in place of a mapped column's value makes that cell unknown, so that it does not pass for an empty one.
    """
    flat: Message = {}
    for key, value in message.items():
        if isinstance(value, list) and value and all(isinstance(e, dict) and e.keys() == _PAIR for e in value):
            value = {str(item["key"]): _typed_value(item["value"]) for item in value}
        if isinstance(value, dict):
            flat |= flatten(value, is_column, f"{prefix}{key}.")
            if value and is_column and is_column(prefix + key):
                flat[prefix + key] = OBJECT
        else:
            flat[prefix + key] = value
    return flat


def _typed_value(value: Any) -> Any:
    """Google Analytics wraps each value in an object with a key for each type, such as `int_value`."""
    if not isinstance(value, dict) or not any(key.endswith("_value") for key in value):
        return value
    return next((each for key, each in value.items() if key.endswith("_value") and each is not None), None)


def cell_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, Decimal) and abs(value.adjusted()) < 100:
        return f"{value:f}"
    return msgspec.json.encode(value).decode() if isinstance(value, bool | list) else str(value)


def as_columns(rows: Sequence[Message], wanted: Collection[str] | None) -> dict[str, pl.Series]:
    """The text of each wanted column, or of all. Any row may lack a key, or spell it in its own way."""
    keys = dict.fromkeys(key for row in rows for key in row)
    # A key that is wanted under its own name is another column.
    others = [(key, plain_name(key)) for key in keys if key not in (wanted or keys)]
    columns = {}
    for name in keys if wanted is None else wanted:
        values = [row.get(name) for row in rows]
        for other in (key for key, plain in others if plain == plain_name(name)):
            values = [row.get(other) if value is None else value for row, value in zip(rows, values, strict=True)]
        texts = [value if value is None or type(value) is str else cell_text(value) for value in values]
        if wanted is not None and not PLACEHOLDERS.isdisjoint(texts):
            texts = [UNAVAILABLE if text in PLACEHOLDERS else text for text in texts]
        columns[name] = pl.Series(texts, dtype=pl.String)
    return columns
