"""Cuts a history into batches of messages in time order, for a replay."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import polars as pl

from lendstream.events import topics
from lendstream.events.decoding import redated
from lendstream.history.audit import TopicRows
from lendstream.history.ordering import merge_by_time, sort_by_time
from lendstream.history.parts import IN_SECONDS_RANGE
from lendstream.history.reader import History
from lendstream.history.scan_stats import without_rows
from lendstream.history.spool import height, in_batches, in_sections

_TOPIC = pl.Enum(topics.INPUT_TOPICS)
_TIME = pl.col("time")


@dataclass(frozen=True)
class Slice:
    """A batch of a replay. Every event before `until_ms` is in this slice or an earlier one, and no later event is.

    Each input topic has a table of `row`, `applicant_id`, `time` and `message`, in time order. Equal times are in the
    order of their event ids, except on `applications`, where the order of rows says which version is the later.
    """

    until_ms: int
    messages: dict[str, pl.DataFrame]


def slices(history: History, rows: int = 20_000) -> Iterator[Slice]:
    """Every row of the input topics but erased people's, about `rows` at a time. Events of one time are in one slice.

    Invalid rows come first, with no applicant or time, so that a wrong time cannot move the replay's clock.
    """
    for topic_rows in history.audit.topics.values():
        for batch in _invalid_rows(topic_rows):
            yield from (_slice(history.start_ms, piece) for piece in batch.iter_slices(rows))
    ordered = merge_by_time([_valid_rows(each, history.before_ms) for each in history.audit.topics.values()])
    for piece in _regroup(ordered, rows):
        yield _slice(
            piece["time"][-1] + 1,
            piece.sort("time", pl.when(pl.col("topic") != topics.APPLICATIONS).then("event_id"), "row"),
        )


def count_rows(history: History) -> int:
    """How many rows `slices` gives."""
    return sum(
        len(rows.invalid) + height(_times(rows).filter(history.before_ms > _TIME))
        for rows in history.audit.topics.values()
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


def _invalid_rows(rows: TopicRows) -> Iterator[pl.DataFrame]:
    unknown = {"applicant_id": pl.lit(None, pl.String), "time": pl.lit(None, pl.Int64)}
    return (batch.with_columns(**unknown, topic=pl.lit(rows.topic, _TOPIC)) for batch in rows.messages(rows.invalid))


def _valid_rows(rows: TopicRows, before_ms: int) -> Iterator[pl.DataFrame]:
    ids = pl.col("applicant_id", "event_id").cast(pl.String)
    tables = (
        without_rows(batch.lazy(), rows.not_replayed)
        .select("row", ids, _TIME.cast(pl.Int64), part.message, topic=pl.lit(rows.topic, _TOPIC))
        .filter(before_ms > _TIME)
        .collect(engine="in-memory")
        for part in rows.parts
        for section in in_sections(part.source, part.last_row + 1 - part.first_row)
        for batch in in_batches(section)
    )
    batches = map(_spell_out_early_times, tables)
    in_order = _times(rows).select((_TIME.diff() >= 0).all()).collect().item()
    return batches if in_order else sort_by_time(batches)


def _spell_out_early_times(batch: pl.DataFrame) -> pl.DataFrame:
    """Puts times of early 1970 in RFC 3339, since the engine would take their numbers for epoch seconds."""
    early = batch.select("time", "message").with_row_index().filter(IN_SECONDS_RANGE)
    if early.is_empty():
        return batch
    messages = pl.Series(list(map(redated, early["message"], early["time"])), dtype=pl.Binary)
    return batch.with_columns(batch["message"].scatter(early["index"], messages))


def _times(rows: TopicRows) -> pl.LazyFrame:
    return without_rows(rows.all(), rows.not_replayed).select("time")
