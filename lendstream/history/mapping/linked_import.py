"""Passes an import's events through the linker, in the order in which a stream would have brought them."""

from collections import Counter
from collections.abc import Iterator
from heapq import merge
from itertools import count, islice
from typing import NamedTuple

import polars as pl

from lendstream.events.inputs import EARLIEST_MS
from lendstream.history.mapping.linker import Linker
from lendstream.history.mapping.mapped_events import LINKS, RANKS, MappedEvent, mapped_events
from lendstream.history.mapping.schema import Mapping
from lendstream.history.spool import BATCH_ROWS, in_batches, spool
from lendstream.store import MemoryStore
from lendstream.times import NEVER

# What the linker may change in an event, or give to one of its own.
_LINKED = pl.Schema(
    {"row": pl.Int64, "time": pl.Int64}
    | dict.fromkeys(("topic", "event_id", "applicant_id", "application_id", "outcome"), pl.String)
    | {"erase": pl.Boolean}
)
_SWEEP_EVERY_BATCHES = 10


class _Turn(NamedTuple):
    time_ms: int
    rank: int
    row: int
    # Whether an identical event is a repeat, as it is if the id is mapped or the table has a topic.
    may_repeat: bool
    event: MappedEvent


def needs_linker(mapping: Mapping) -> bool:
    has_visits = any(rows.sources().get("visitor_id") or getattr(rows, "journey", None) for rows in mapping.events())
    return has_visits or any(table.origin for table in mapping.tables.values())


def link_events(mapping: Mapping, tables: dict[str, pl.LazyFrame], counts: Counter[str]) -> dict[str, pl.LazyFrame]:
    """Takes each topic's events, and the links. The linker's state is held in memory."""
    tables = {topic: spool(_in_order(topic, table)) for topic, table in tables.items()}
    linker, pieces = Linker(mapping, MemoryStore()), [pl.LazyFrame(schema=_LINKED)]
    turns = _with_distinct_ids(merge(*(_turns(topic, table) for topic, table in tables.items())), counts)
    for number in count(1):
        if not (batch := list(islice(turns, BATCH_ROWS // 4))):
            break
        linked = [event for turn in batch for event in linker.take(turn.event)]
        pieces.append(spool(pl.DataFrame({name: [getattr(e, name) for e in linked] for name in _LINKED}, _LINKED)))
        linker.state.save()
        if number % _SWEEP_EVERY_BATCHES == 0 and batch[-1].time_ms < NEVER:
            linker.state.sweep(batch[-1].time_ms, NEVER)
    counts.update(linker.counts)
    return {
        topic: spool(
            pl.concat(pieces)
            .filter(topic=topic)
            .select(name for name in _LINKED if name in table.collect_schema())
            .join(table.drop("turn_ms", "may_repeat", *(_LINKED.keys() - {"row"}), strict=False), "row", "left")
            .drop("row")
        )
        for topic, table in tables.items()
        if topic != LINKS
    }


def _in_order(topic: str, table: pl.LazyFrame) -> pl.LazyFrame:
    """A link with no time has always been known, and an outcome with none comes last."""
    names = table.collect_schema().names()
    time_ms = pl.max_horizontal(name for name in ("time", "updated_ms") if name in names)
    time_ms = pl.coalesce(time_ms, *{"changed_ms"} & set(names), EARLIEST_MS if topic == LINKS else NEVER)
    ordered = table.with_columns(turn_ms=time_ms).sort("turn_ms", *{"order"} & set(names), maintain_order=True)
    return ordered.with_row_index("row").cast({"row": pl.Int64})


def _turns(topic: str, table: pl.LazyFrame) -> Iterator[_Turn]:
    for batch in filter(len, in_batches(table)):
        events = mapped_events(topic, batch)
        for time_ms, may_repeat, event in zip(batch["turn_ms"], batch["may_repeat"], events, strict=True):
            yield _Turn(time_ms, RANKS[topic], event.row or 0, may_repeat, event)


def _with_distinct_ids(turns: Iterator[_Turn], counts: Counter[str]) -> Iterator[_Turn]:
    """Identical rows of a file stay separate events, as two equal purchases in a day are."""
    seen: Counter[str | None] = Counter()
    time_ms = None
    for turn in turns:
        if turn.time_ms != time_ms:
            time_ms = turn.time_ms
            seen.clear()
        if not turn.may_repeat:
            seen[turn.event.event_id] += 1
            if (copy := seen[turn.event.event_id]) > 1:
                turn.event.event_id = f"{turn.event.event_id}-{copy}"
                counts["identical"] += 1
        yield turn
