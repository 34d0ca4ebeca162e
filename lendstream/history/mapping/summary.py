"""Says what an import read, what it made, and what deserves a second look."""

from collections import Counter
from collections.abc import Iterator

import polars as pl

from lendstream.config.labels import LabelSettings
from lendstream.events import topics
from lendstream.events.inputs import JOURNEY_ENDS
from lendstream.history.journeys import journey_ends
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.history.mapping.pipeline import Findings
from lendstream.history.mapping.schema import Events
from lendstream.history.reader import History
from lendstream.history.spool import hash_buckets, height
from lendstream.times import format_time

_TIME = pl.col("time")
_MOST_TO_LABEL = 1_500_000
_COUNTS = {
    "dated_by_day": "Events with a date but no time, put at that date's end so that no application sees them early",
    "identical": "Identical rows, kept as separate events (map `event_id` to drop repeats)",
    "not_first": "Later events left out by `once`",
    "unchanged": "Change records in which nothing that is mapped changed",
    "moved": "Anonymous actions that also count for the applicant who then logged in",
    "cut": "Actions left out by `cut`",
    "undated": "Outcomes with no time, dated at their application or, if overdue or repaid, at the history's end",
}


def unknown_outcomes(findings: Findings) -> Counter[str]:
    return sum((reader.tally.unknown_outcomes for reader in findings.sections), Counter())


def describe_import(findings: Findings, history: History) -> str:
    parts = {
        "Rows": _rows(findings),
        "Events": _events(history),
        "Checks": _checks(findings, history),
        "Labels, with the default horizons": _labels(history),
    }
    return "\n".join(title + "".join(f"\n  {line}" for line in lines) for title, lines in parts.items())


def _rate(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / (whole or 1):.1%})"


def _rows(findings: Findings) -> Iterator[str]:
    for table in findings.tables:
        files = table.paths[0].name if len(table.paths) == 1 else f"{len(table.paths):,} files"
        empty = f", and {table.empty_rows:,} with nothing in the mapped columns" if table.empty_rows else ""
        yield f"{table.name}: {table.row_count:,} rows from {files}{empty}"
        if table.skipped_rows:
            yield f"  {table.skipped_rows:,} rows left out by `skip`"
        for other, matches in table.matches.items():
            yield f"  rows with a match in {other}: {_rate(matches, table.row_count)}"
        for reader in findings.sections:
            if reader.section.table == table.name:
                made = f"events for {reader.section.topic}" if isinstance(reader.section, Events) else "visitor links"
                passed = "".join(f"; {count:,} rows {cause}" for cause, count in reader.tally.passed_over.items())
                yield f"  {reader.tally.events:,} {made}{passed}"


def _events(history: History) -> Iterator[str]:
    scans = {topic: history.scan(topic, ()) for topic in topics.INPUT_TOPICS}
    for topic, table in (scans | {topics.INTERVENTIONS: history.outputs(topics.INTERVENTIONS)}).items():
        count, first, last = table.select(pl.len(), first=_TIME.min(), last=_TIME.max()).collect().row(0)
        if count:
            yield f"{topic}: {count:,} from {format_time(first)} to {format_time(last)}"
    for outcome, count in scans[topics.OUTCOMES].group_by("outcome").len().sort("outcome").collect().iter_rows():
        yield f"outcome {outcome}: {count:,}"
    yield f"The history is complete until {format_time(history.complete_until_ms)}."


def _checks(findings: Findings, history: History) -> Iterator[str]:
    counts = findings.counts
    unknown = unknown_outcomes(findings)
    listed = ", ".join(f"{value!r} ({count:,})" for value, count in unknown.most_common(30))
    yield f"Unknown outcomes: {unknown.total():,}{f', namely {listed}' if unknown else ''}"
    yield f"Repeats of an event_id, which are ignored: {history.audit.repeats:,}"
    if reused := history.audit.reused_ids:
        yield f"Different events that share an event_id, and are left out (remove `event_id` to keep them): {reused:,}"
    yield from _application_checks(history)
    yield from (f"{text}: {counts[name]:,}" for name, text in _COUNTS.items() if counts[name])
    if nameless := sum(reader.tally.nameless for reader in findings.sections):
        yield f"Applications with an empty applicant_id, each a new person's unless another row links it: {nameless:,}"
    people = {topic: history.scan(topic, ()).select("applicant_id") for topic in (topics.APPLICATIONS, topics.ACTIVITY)}
    if all(map(height, people.values())):
        applied = active = 0
        for bucket in hash_buckets(people, "applicant_id"):
            applicants = bucket[topics.APPLICATIONS].unique()
            applied += len(applicants)
            active += len(applicants.join(bucket[topics.ACTIVITY], on="applicant_id", how="semi"))
        yield f"Applicants with activity: {_rate(active, applied)}"
    if counts["visitors"]:
        yield f"Visitors matched to an applicant: {_rate(counts['matched_visitors'], counts['visitors'])}"
        yield f"Visitors linked to several applicants, and from then on to none: {counts['shared_visitors']:,}"
    if counts["visits"]:
        yield f"Visits matched to an application: {_rate(counts['matched_visits'], counts['visits'])}"
        applications = height(people[topics.APPLICATIONS])
        yield f"Applications matched to a visit: {_rate(counts['matched_applications'], applications)}"
    yield from history.notes


def _application_checks(history: History) -> Iterator[str]:
    outcomes = history.scan(topics.OUTCOMES, ()).filter(~pl.col("outcome").is_in(JOURNEY_ENDS))
    tables = {"applications": history.scan(topics.APPLICATIONS, ()), "outcomes": outcomes}
    counts: Counter[str] = Counter()
    examples: dict[str, list[str]] = {}
    for bucket in hash_buckets(
        {name: table.select("application_id", "time") for name, table in tables.items()}, "application_id"
    ):
        applications = bucket["applications"].group_by("application_id").agg(pl.len(), submitted_at=_TIME.min())
        joined = bucket["outcomes"].join(applications, on="application_id", how="left")
        for title, rows in {
            "Applications with several revisions": applications.filter(pl.col("len") > 1),
            "Orphans, or outcomes of no known application": joined.filter(pl.col("len").is_null()),
            "Outcomes dated before their application": joined.filter(pl.col("time") < pl.col("submitted_at")),
        }.items():
            counts[title] += len(rows)
            examples[title] = sorted({*examples.get(title, ()), *rows["application_id"].bottom_k(3)})[:3]
    for title, ids in examples.items():
        yield f"{title}: {counts[title]:,}" + (f", such as {', '.join(map(repr, ids))}" if ids else "")


def _labels(history: History) -> Iterator[str]:
    scans = (history.scan(topic, ()) for topic in (topics.ACTIVITY, topics.APPLICATIONS, topics.OUTCOMES))
    if sum(height(table.drop_nulls("application_id")) for table in scans) > _MOST_TO_LABEL:
        yield "Not counted for a history this large, to keep memory low. `lendstream train` reports them."
        return
    labels = credit_labels(history, LabelSettings())
    dropped = journey_ends(history, LabelSettings()).select("dropped").collect().to_series()
    for column in (dropped.alias("drop-off"), *(labels.table[target] for target in TARGETS)):
        if known := column.count():
            yield f"{column.name}: {_rate(int(column.sum()), known)}"
    yield from labels.notes
