"""Turns Kafka records into the tables of a recorded history."""

from collections.abc import Sequence

import msgspec
import polars as pl

from lendstream._util.progress import notice
from lendstream.events import INPUT_SCHEMAS
from lendstream.events.decoding import InvalidEventError, event_decoder
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.outputs import decode_outputs
from lendstream.streams.follower import Message

_encode = msgspec.json.Encoder().encode


def as_table(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    """Every table has `arrived`, the Kafka timestamp in epoch milliseconds."""
    return _inputs(topic, records) if topic in INPUT_SCHEMAS else _outputs(topic, records)


def _inputs(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    """Marks are left out, and so are invalid messages, which the recorded dead letters hold."""
    decode, events, valid = event_decoder(topic), [], []
    for record in records:
        try:
            event = decode(record.value)
        except InvalidEventError:
            continue
        if event.time - record.timestamp <= MAX_AHEAD_MS:
            events.append(event)
            valid.append(record)
    columns = [
        pl.Series(name, [getattr(event, name) for event in events], dtype)
        for name, dtype in EVENT_COLUMNS[topic].items()
    ]
    # As JSON, since one attribute may hold values of several types.
    for name in ("attributes", "consent"):
        if name in INPUT_SCHEMAS[topic].model_fields:
            objects = (getattr(event, name) for event in events)
            columns.append(
                pl.Series(name, [_encode(each) if each else None for each in objects], pl.Binary).cast(pl.String)
            )
    for name, field in ("arrived", "timestamp"), ("partition", "partition"), ("offset", "offset"):
        columns.append(pl.Series(name, [getattr(record, field) for record in valid], pl.Int64))
    return pl.DataFrame(columns)


def _outputs(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    try:
        table = decode_outputs(topic, [record.value or b"" for record in records])
    except ValueError as error:
        if len(records) > 1:
            middle = len(records) // 2
            return pl.concat([_outputs(topic, records[:middle]), _outputs(topic, records[middle:])])
        place = f"{records[0].topic} partition {records[0].partition} offset {records[0].offset}"
        notice(f"Not recording {place}, which Lendstream did not write: {error}")
        return _outputs(topic, [])
    return table.with_columns(arrived=pl.Series([record.timestamp for record in records], dtype=pl.Int64))
