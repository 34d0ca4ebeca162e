"""Cuts a history into batches of messages in time order, for a replay."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import polars as pl

from lendstream.events import topics
from lendstream.history.audit import TopicAudit
from lendstream.history.census import without_rows
from lendstream.history.ordering import merge_by_time, sort_by_time
from lendstream.history.reader import History
from lendstream.history.spool import height, in_batches

_TOPIC = pl.Enum(topics.INPUT_TOPICS)
_TIME = pl.col("time")


@dataclass(frozen=True)
class Slice:
    """Every event before `until_ms` is in this slice or an earlier one, and no later event is.

    Each input topic has a table of `row`, `applicant_id`, `time` and `message`, sorted by time and event id.
    """

    until_ms: int
    messages: dict[str, pl.DataFrame]


def slices(history: History, rows: int = 20_000) -> Iterator[Slice]:
    """Every row of the input topics but erased people's, about `rows` at a time. A millisecond is never parted.

    Invalid rows come first, with no applicant or time, so that a wrong time cannot move the replay's clock.
    """
    audits = history.audit.topics
    for topic, audit in audits.items():
        for batch in _invalid_rows(topic, audit):
            yield from (_slice(history.start_ms, piece) for piece in batch.iter_slices(rows))
    ordered = merge_by_time([_valid_rows(topic, audit, history) for topic, audit in audits.items()])
    for piece in _regroup(ordered, rows):
        yield _slice(piece["time"][-1] + 1, piece.sort("time", "event_id", "row"))


def count_rows(history: History) -> int:
    """How many rows `slices` gives."""
    audits = history.audit.topics.items()
    return sum(
        len(audit.invalid) + height(_times(history, topic).filter(pl.col("time") < history.before_ms))
        for topic, audit in audits
    )


def _slice(until_ms: int, table: pl.DataFrame) -> Slice:
    found = table.select("topic", "row", "applicant_id", "time", "message")
    by_topic = found.partition_by("topic", as_dict=True, include_key=False)
    empty = found.clear().drop("topic")
    return Slice(until_ms, {topic: by_topic.get((topic,), empty) for topic in topics.INPUT_TOPICS})


def _regroup(ordered: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    rest = None
    for batch in ordered:
        rest = batch if rest is None else pl.concat([rest, batch])
        while len(rest) >= rows:
            count = rest["time"].search_sorted(rest["time"][rows - 1], side="right")
            yield rest[:count]
            rest = rest[count:]
    if rest is not None and len(rest):
        yield rest


def _invalid_rows(topic: str, audit: TopicAudit) -> Iterator[pl.DataFrame]:
    unknown = {"applicant_id": pl.lit(None, pl.String), "time": pl.lit(None, pl.Int64), "topic": pl.lit(topic, _TOPIC)}
    for part in audit.parts:
        if len(invalid := audit.invalid.filter(audit.invalid.is_between(part.first_row, part.last_row))):
            for batch in in_batches(part.source):
                yield batch.filter(pl.col("row").is_in(invalid.implode())).select("row", part.message, **unknown)


def _valid_rows(topic: str, audit: TopicAudit, history: History) -> Iterator[pl.DataFrame]:
    ids = pl.col("applicant_id", "event_id").cast(pl.String)
    batches = (
        without_rows(batch.lazy(), history.audit.not_replayed[topic])
        .select("row", ids, _TIME.cast(pl.Int64), part.message, topic=pl.lit(topic, _TOPIC))
        .filter(pl.col("time") < history.before_ms)
        .collect(engine="in-memory")
        for part in audit.parts
        for batch in in_batches(part.source)
    )
    in_order = _times(history, topic).select((_TIME.diff() >= 0).all()).collect().item()
    return batches if in_order else sort_by_time(batches)


def _times(history: History, topic: str) -> pl.LazyFrame:
    return without_rows(history.audit.topics[topic].events, history.audit.not_replayed[topic]).select("time")
