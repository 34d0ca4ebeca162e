"""Passes an import's events through the linker, in the order in which a stream would have brought them."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

import polars as pl

from lendstream.events.inputs import EARLIEST_MS
from lendstream.history.mapping.linker import Linker
from lendstream.history.mapping.mapped_events import LINKS, RANKS, MappedEvent, mapped_events
from lendstream.history.mapping.schema import Mapping
from lendstream.history.spool import in_batches, spool
from lendstream.store import MemoryStore
from lendstream.times import NEVER

# What the linker may change in an event, or give to one of its own.
_LINKED = pl.Schema(
    {"row": pl.Int64, "time": pl.Int64}
    | dict.fromkeys(("topic", "event_id", "applicant_id", "application_id", "outcome"), pl.String)
    | {"erase": pl.Boolean}
)
_SWEEP_EVERY_BATCHES = 10


def needs_linker(mapping: Mapping) -> bool:
    has_visits = any(rows.sources().get("visitor_id") or getattr(rows, "journey", None) for rows in mapping.events())
    return has_visits or any(table.origin for table in mapping.tables.values())


def link_events(mapping: Mapping, tables: dict[str, pl.LazyFrame], counts: Counter[str]) -> dict[str, pl.LazyFrame]:
    """Takes each topic's events, and the links. The linker's state is held in memory."""
    tables = {topic: spool(_in_order(topic, table)) for topic, table in tables.items()}
    linker, pieces = Linker(mapping, MemoryStore()), [pl.LazyFrame(schema=_LINKED)]
    for number, (time_ms, events) in enumerate(_batches(tables, counts), 1):
        linked = [each for event in events for each in linker.take(event)]
        pieces.append(spool(pl.DataFrame({name: list(map(attrgetter(name), linked)) for name in _LINKED}, _LINKED)))
        linker.state.save()
        if number % _SWEEP_EVERY_BATCHES == 0 and time_ms < NEVER:
            linker.state.sweep(time_ms, NEVER)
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
    ordered = table.with_columns(turn_ms=time_ms.cast(pl.Int64)).sort(
        "turn_ms", *{"order"} & set(names), maintain_order=True
    )
    return ordered.with_row_index("row").cast({"row": pl.Int64})


def _batches(tables: dict[str, pl.LazyFrame], counts: Counter[str]) -> Iterator[tuple[int, list[MappedEvent]]]:
    """All topics' events in order, and the time that each batch reaches.

    Identical rows of a file stay separate events, as two equal purchases in a day are. They are repeats if the id is
    mapped or the table has a topic.
    """
    events = {RANKS[topic]: _events(topic, table) for topic, table in tables.items()}
    turns = pl.concat(
        table.select("turn_ms", "may_repeat", rank=RANKS[topic])
        for topic, table in tables.items()
        if "may_repeat" in table.collect_schema()
    )
    seen: dict[str | None, int] = {}
    last_ms = -NEVER
    for batch in filter(len, in_batches(spool(turns.sort("turn_ms", "rank", maintain_order=True)))):
        taken = [next(events[rank]) for rank in batch["rank"].to_list()]
        for event, time_ms, may_repeat in zip(
            taken, batch["turn_ms"].to_list(), batch["may_repeat"].to_list(), strict=True
        ):
            if time_ms != last_ms:
                last_ms, seen = time_ms, {}
            if not may_repeat:
                copy = seen[event.event_id] = seen.get(event.event_id, 0) + 1
                if copy > 1:
                    event.event_id = f"{event.event_id}-{copy}"
                    counts["identical"] += 1
        yield last_ms, taken


def _events(topic: str, table: pl.LazyFrame) -> Iterator[MappedEvent]:
    return chain.from_iterable(mapped_events(topic, batch) for batch in in_batches(table))
