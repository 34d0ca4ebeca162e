"""Runs messages through the engine's own decoder, into columns."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import polars as pl

from lendstream.events.decoding import Event, InvalidEventError, event_decoder
from lendstream.history.columns import EVENT_COLUMNS, KIND_TYPES, Kind, attribute_column

_KINDS: dict[type, Kind] = {int: "number", float: "number", str: "text", bool: "flag"}
_NO_EVENT = Event(time=0, event_id="", applicant_id="")


def decode_messages(topic: str, rows: Sequence[int], messages: Sequence[bytes]) -> pl.DataFrame:
    """A row for each message, with its event's columns. They mean nothing where `problem` says why it is invalid."""
    decode = event_decoder(topic)
    events: list[Event] = []
    problems: list[str | None] = [None] * len(messages)
    for message in messages:
        try:
            events.append(decode(message))
        except InvalidEventError as error:
            problems[len(events)] = str(error)
            events.append(_NO_EVENT)
    return pl.DataFrame(
        [
            pl.Series("row", rows, pl.Int64),
            pl.Series("message", messages, pl.Binary),
            pl.Series("problem", problems, pl.String),
            *(
                pl.Series(name, list(map(attrgetter(name), events)), dtype)
                for name, dtype in EVENT_COLUMNS[topic].items()
            ),
            *_attribute_columns(events),
        ]
    )


def _attribute_columns(events: list[Event]) -> list[pl.Series]:
    cells: dict[Kind, dict[str, dict[int, Any]]] = {kind: defaultdict(dict) for kind in KIND_TYPES}
    by_type = {python_type: cells[kind] for python_type, kind in _KINDS.items()}
    for index, event in enumerate(events):
        if event.attributes:
            for name, value in event.attributes.items():
                if value is not None:
                    by_type[value.__class__][name][index] = value
    return [
        pl.repeat(None, len(events), dtype=KIND_TYPES[kind], eager=True)
        .scatter(pl.Series(list(values), dtype=pl.UInt32), pl.Series(list(values.values()), dtype=KIND_TYPES[kind]))
        .alias(attribute_column(kind, name))
        for kind, columns in cells.items()
        for name, values in columns.items()
    ]
