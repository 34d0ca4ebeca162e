"""Runs an import from files to history. Each stage leaves its result on disk, so memory does not grow with rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from lendstream._util.progress import progress
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.events.values import merge_codes
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.mapping.applicant_ids import IdChecks, assign_applicants
from lendstream.history.mapping.cell_values import decimal_mark
from lendstream.history.mapping.finishing import finish
from lendstream.history.mapping.linked_import import link_events, needs_linker
from lendstream.history.mapping.loading import Table, load_table
from lendstream.history.mapping.mapped_events import LINKS, RANKS
from lendstream.history.mapping.schema import Applicants, Events, Mapping
from lendstream.history.mapping.sections import SectionReader
from lendstream.history.spool import hash_buckets, height, in_batches, spool
from lendstream.history.writer import write_history
from lendstream.times import now_ms, to_ms

_COLUMNS = EVENT_COLUMNS | {
    topics.INTERVENTIONS: EVENT_COLUMNS[topics.APPLICATIONS]
    | dict.fromkeys(("rule", "channel", "status", "trigger"), pl.String())
}


@dataclass
class Findings:
    """What an import met on its way."""

    tables: list[Table] = field(default_factory=list)
    sections: list[SectionReader] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def import_history(mapping: Mapping, data: Path, out: Path, *, dry_run: bool = False) -> Findings:
    """Writes the history to `out`. A dry run counts unknown outcomes where a real one stops at the first."""
    findings = Findings()
    converted: dict[SectionReader, pl.LazyFrame] = {}
    for name in filter(mapping.readers_of, mapping.tables):
        converted |= _convert_table(mapping, name, data, findings, dry_run)
    submitted = [events.select("time") for reader, events in converted.items() if _topic(reader) == topics.APPLICATIONS]
    pieces: dict[str, list[pl.LazyFrame]] = defaultdict(list)
    is_linked = needs_linker(mapping)
    for reader, made in converted.items():
        if is_linked and _topic(reader) in RANKS:
            has_ids = "event_id" in reader.section.sources()
            made = made.with_columns(may_repeat=has_ids or mapping.tables[reader.section.table].origin is not None)
        pieces[_topic(reader)].append(_with_needed_periods(reader, made, submitted))
    events = {
        topic: pl.concat([pl.LazyFrame(schema=columns), *pieces[topic]], how="diagonal")
        for topic, columns in _COLUMNS.items()
    }
    latest_ms = pl.concat(table.select("time") for table in events.values()).max().collect().item()
    if latest_ms is None:
        rows = ", ".join(f"{table.name} has {table.row_count:,} rows" for table in findings.tables)
        raise UserError(f"The mapping gives no event with a time ({rows}). Check its files, `where` and `unless`.")
    stated_ms = to_ms(mapping.complete_until) if mapping.complete_until else None
    end_ms = max(latest_ms, stated_ms or latest_ms)
    with progress("Finding the applicants"):
        if is_linked:
            tables = {topic: table for topic, table in events.items() if topic in RANKS}
            tables[LINKS] = pl.concat([pl.LazyFrame(schema={"time": pl.Int64}), *pieces[LINKS]], how="diagonal")
            events |= link_events(mapping, tables, findings.counts)
        events = assign_applicants(events)
    checks = IdChecks()
    finished: dict[str, list[pl.LazyFrame]] = defaultdict(list)
    with progress("Writing the history", sum(map(height, events.values()))) as advance:
        for bucket in hash_buckets(events, "applicant_id"):
            checks.add(bucket)
            # The history's end is not moved, unless the applications are in another history.
            for topic, table in finish(bucket, end_ms, end_ms if submitted else now_ms(), findings.counts).items():
                finished[topic].append(spool(table))
            advance(sum(map(len, bucket.values())))
        checks.refuse_wrong_ids()
        mapped = dict.fromkeys(section.topic for section in mapping.events())
        # The linker adds outcomes of its own, which end journeys.
        mapped |= {topics.OUTCOMES: None} if is_linked and height(events[topics.OUTCOMES]) else {}
        codes = ({_topic(reader): found} for reader in findings.sections if (found := reader.missing_codes()))
        write_history(
            out,
            {topic: pl.concat(finished[topic]) for topic in mapped},
            stated_ms,
            missing={topic: fields for topic, fields in merge_codes(*codes).items() if topic in topics.INPUT_TOPICS},
            whole_from_start=mapping.whole_from_start,
        )
    return findings


def _topic(reader: SectionReader) -> str:
    return reader.section.topic if isinstance(reader.section, Events) else LINKS


def _convert_table(
    mapping: Mapping, name: str, data: Path, findings: Findings, dry_run: bool
) -> dict[SectionReader, pl.LazyFrame]:
    """The events of each of the table's sections that has any."""
    sections = mapping.readers_of(name)
    table = load_table(mapping, name, data, [column for rows in sections for column in rows.columns()])
    decimal = decimal_mark(table, [column for rows in sections for column in rows.number_columns()])
    pieces: dict[SectionReader, list[pl.LazyFrame]] = {
        SectionReader(rows, table, decimal, dry_run=dry_run): [] for rows in sections
    }
    with progress(f"Converting {name}", table.row_count) as advance:
        for batch in in_batches(table.rows):
            for reader, found in pieces.items():
                if len(events := reader.read(batch)):
                    found.append(spool(events))
            advance(len(batch))
    findings.tables.append(table)
    findings.sections += pieces
    return {reader: pl.concat(found) for reader, found in pieces.items() if found}


def _with_needed_periods(reader: SectionReader, events: pl.LazyFrame, submitted: list[pl.LazyFrame]) -> pl.LazyFrame:
    """Keeps `until_ms`, the end of an event's day or month, only where the events are to be dated then.

    They are if any application falls later in such a period, since the event may have followed it. Beside
    applications that are dated by day too, they stay at midnight, where that day's applications do not see them.
    """
    if reader.times is None or "until_ms" not in events.collect_schema():
        return events
    if not reader.times.dated_by_day:
        return events.drop("until_ms")
    if isinstance(reader.section, Applicants):
        # An erasure covers the whole of its day.
        return events.with_columns(until_ms=pl.when("erase" if reader.section.erase else False).then("until_ms"))
    if not submitted:
        return events
    periods = events.select("time", "until_ms").drop_nulls().unique().collect()
    times = pl.concat(submitted).collect().to_series().sort()
    before, within = (times.search_sorted(periods[edge], side="right") for edge in ("time", "until_ms"))
    return events if (within > before).any() else events.drop("until_ms")
