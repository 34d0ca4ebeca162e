"""Turns Kafka records into the tables of a recorded history."""

import hashlib
import logging
from collections.abc import Iterable, Sequence

import msgspec
import polars as pl

from lendstream.events import INPUT_SCHEMAS
from lendstream.events.consent import Consent, updated
from lendstream.events.control import is_live
from lendstream.events.decoding import InvalidEventError, read_event
from lendstream.events.erasure import erased_until
from lendstream.events.topics import APPLICANTS, DEAD_LETTERS
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.outputs import decode_outputs
from lendstream.streams.follower import Message, arrived_ms

_encode = msgspec.json.Encoder().encode

log = logging.getLogger(__name__)


def as_table(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    """Every table has `arrived`, the Kafka timestamp in epoch milliseconds.

    That of `applicants` also has `live`, which is for `with_lasting_refusals`.
    """
    return _inputs(topic, records) if topic in INPUT_SCHEMAS else _outputs(topic, records)


def with_lasting_refusals(updates: pl.DataFrame, earlier: Iterable[pl.LazyFrame]) -> pl.DataFrame:
    """Makes a replay of these `applicants` rows keep every refusal that took effect live.

    Live, a refusal overrules a consent with a later date. A replay goes by dates alone. So such a refusal is recorded
    a second time, with the date of that consent. `earlier` are the parts that were recorded before.
    """
    refusing = updates.filter("live", pl.col("consent").str.contains("false", literal=True))["applicant_id"]
    if refusing.is_empty():
        return updates.drop("live")
    theirs = pl.col("applicant_id").is_in(refusing.implode()) & pl.col("consent").is_not_null()
    rows = pl.concat([*(part.with_columns(live=False) for part in earlier), updates.lazy()], how="diagonal")
    standing: dict[tuple[str, str], Consent] = {}
    repeats = []
    for row in rows.filter(theirs).collect().iter_rows(named=True):
        for channel, allowed in msgspec.json.decode(row["consent"]).items():
            known = standing.get(key := (row["applicant_id"], channel))
            standing[key] = consent = updated(known, allowed, row["time"], live=row["live"])
            if consent != updated(known, allowed, row["time"], live=False):
                digest = hashlib.sha256(_encode([row["event_id"], channel, consent.given_ms])).hexdigest()
                own = {"event_id": f"refusal-{digest[:32]}", "time": consent.given_ms}
                kept = {name: row[name] for name in ("applicant_id", "arrived", "partition", "offset")}
                repeats.append(own | kept | {"consent": _encode({channel: False}).decode()})
    return pl.concat([updates, pl.DataFrame(repeats, schema=updates.schema)]).drop("live")


def _inputs(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    """Invalid messages are left out, since the recorded dead letters hold them."""
    events, valid, arrivals = [], [], []
    for record in records:
        try:
            event = read_event(topic, record.value, arrival := arrived_ms(record))
        except InvalidEventError:
            continue
        if event.erase:
            # The request is kept for good, with only what a replay needs to erase the same events.
            event.time = erased_until(event.time, arrival, live=is_live(record.headers))
            event.attributes = event.consent = event.time_zone = None
        events.append(event)
        valid.append(record)
        arrivals.append(arrival)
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
    columns.append(pl.Series("arrived", arrivals, pl.Int64))
    for name in "partition", "offset":
        columns.append(pl.Series(name, [getattr(record, name) for record in valid], pl.Int64))
    if topic == APPLICANTS:
        columns.append(pl.Series("live", [is_live(record.headers) for record in valid], pl.Boolean))
    return pl.DataFrame(columns)


def _outputs(topic: str, records: Sequence[Message]) -> pl.DataFrame:
    try:
        table = decode_outputs(topic, [record.value or b"" for record in records])
    except ValueError:
        if len(records) > 1:
            middle = len(records) // 2
            return pl.concat([_outputs(topic, records[:middle]), _outputs(topic, records[middle:])])
        [foreign] = records
        place = f"{foreign.topic} partition {foreign.partition} offset {foreign.offset}"
        log.warning("Not recording %s, which Lendstream did not write.", place)
        return _outputs(topic, [])
    if topic == DEAD_LETTERS:
        # If the message names nobody, its key is all that an erasure can go by.
        keys = [record.key.decode(errors="replace") if record.key else None for record in records]
        table = table.with_columns(pl.col("applicant_id").fill_null(pl.Series(keys, dtype=pl.String)))
    return table.with_columns(arrived=pl.Series(list(map(arrived_ms, records)), dtype=pl.Int64))
