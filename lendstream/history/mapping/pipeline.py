"""Runs an import from files to history. Each stage leaves its result on disk, so memory does not grow with rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from lendstream._util.progress import progress
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.history.columns import EVENT_COLUMNS
from lendstream.history.mapping.finishing import finish
from lendstream.history.mapping.numbers import decimal_mark
from lendstream.history.mapping.people import assign_applicants
from lendstream.history.mapping.schema import Events, Mapping
from lendstream.history.mapping.sections import SectionReader
from lendstream.history.mapping.shares import shares
from lendstream.history.mapping.tables import Table, load_table
from lendstream.history.spool import height, in_batches, spool
from lendstream.history.writer import write_history
from lendstream.times import to_ms

_COLUMNS = EVENT_COLUMNS | {
    topics.INTERVENTIONS: EVENT_COLUMNS[topics.APPLICATIONS]
    | dict.fromkeys(("rule", "channel", "status", "trigger"), pl.String())
}
_LINKS = "visitors"


@dataclass
class Findings:
    """What an import met on its way."""

    tables: list[Table] = field(default_factory=list)
    sections: list[SectionReader] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


def import_history(mapping: Mapping, data: Path, out: Path, *, dry_run: bool = False) -> Findings:
    """Writes the history to `out`. A dry run counts unknown outcomes where a real one stops at the first."""
    findings = Findings()
    pieces: dict[str, list[pl.LazyFrame]] = defaultdict(list)
    for name in mapping.tables:
        _convert_table(mapping, name, data, pieces, findings, dry_run)
    events = {
        topic: pl.concat([pl.LazyFrame(schema=columns), *pieces[topic]], how="diagonal")
        for topic, columns in _COLUMNS.items()
    }
    latest_ms = pl.concat(table.select("time") for table in events.values()).max().collect().item()
    if latest_ms is None:
        rows = ", ".join(f"{table.name} has {table.row_count:,} rows" for table in findings.tables)
        raise UserError(f"The mapping gives no event with a time ({rows}). Check its files, `where` and `unless`.")
    stated_ms = to_ms(mapping.complete_until) if mapping.complete_until else None
    with progress("Finding the applicants"):
        events = assign_applicants(events, pieces[_LINKS], findings.counts)
    finished: dict[str, list[pl.LazyFrame]] = defaultdict(list)
    with progress("Writing the history", sum(map(height, events.values()))) as advance:
        for share in shares(events, "applicant_id"):
            for topic, table in finish(share, max(latest_ms, stated_ms or latest_ms), findings.counts).items():
                finished[topic].append(spool(table))
            advance(sum(map(len, share.values())))
        mapped = dict.fromkeys(section.topic for section in mapping.events())
        write_history(
            out,
            {topic: pl.concat(finished[topic]) for topic in mapped},
            stated_ms,
            whole_from_start=mapping.whole_from_start,
        )
    return findings


def _convert_table(
    mapping: Mapping, name: str, data: Path, pieces: dict[str, list[pl.LazyFrame]], findings: Findings, dry_run: bool
) -> None:
    sections = mapping.readers_of(name)
    table = load_table(
        name, mapping.settings_of(name), data, [column for rows in sections for column in rows.columns()]
    )
    decimal = decimal_mark(table, [column for rows in sections for column in rows.number_columns()])
    readers = [SectionReader(rows, table, decimal, dry_run=dry_run) for rows in sections]
    with progress(f"Converting {name}", table.row_count) as advance:
        for batch in in_batches(table.rows):
            for reader in readers:
                if len(events := reader.read(batch)):
                    pieces[reader.section.topic if isinstance(reader.section, Events) else _LINKS].append(spool(events))
            advance(len(batch))
    findings.tables.append(table)
    findings.sections += readers
