"""Asks every service to erase a person, checks that they did, and writes the receipt."""

import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from pydantic import ValidationError

from lendstream._util.progress import notice
from lendstream.analysis.privacy.export import MONITOR, STATE, Places, Tables, history_place
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.inspection import ERASURE_MARKER
from lendstream.errors import UserError, describe_invalid
from lendstream.events import ApplicantUpdate
from lendstream.events.topics import APPLICANTS, EXCHANGE, INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.services.recorder.journal import read_entry
from lendstream.services.recorder.retention import HELD, holds_in
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import INGEST_CHANGELOG, INGEST_TOPICS, Topic, check_topics
from lendstream.times import format_duration, format_time, now_ms

_CHECK_EVERY_S = 0.5


@dataclass(frozen=True)
class Held:
    """Rows that the legal hold keeps, and when the last of them will be erased."""

    topic: str
    rows: int
    until: str


@dataclass(frozen=True)
class Receipt:
    applicant_id: str
    requested_at: str
    # By place and table, how many rows were there before and are gone now.
    erased: dict[str, dict[str, int]]
    not_yet_erased: list[str]
    not_checked: list[str]
    kept_by_retention_hold: list[Held]
    # By topic, the latest time by which Kafka deletes its own copies, or None if it keeps them or does not say.
    kafka_copies_expire: dict[str, str | None]
    notes: list[str]


def erase(settings: KafkaSettings, applicant_id: str, places: Places, recorded: Path | None, wait_s: float) -> Receipt:
    layout, hold_ms = check_topics(settings, INGEST_TOPICS), read_entry(recorded).hold_ms if recorded else 0
    before = {name: read() for name, read in places.items()}
    request = _request(settings, applicant_id, before[STATE])
    deadline, after, pending = time.monotonic() + wait_s, dict(before), list(places)
    while pending and time.monotonic() < deadline:
        time.sleep(_CHECK_EVERY_S)
        for name in list(pending):
            is_recording = recorded is not None and name == history_place(recorded)
            if is_recording and recorded and not _has_erased(recorded, request, places[name]):
                continue
            after[name] = places[name]()
            if is_recording or _is_clear(name, after[name], request.time_ms):
                pending.remove(name)
    is_recorded = recorded is not None and history_place(recorded) not in pending
    notes = [
        "The request is kept, so that no replay brings the person back: in the recorded history with the id, and by "
        "workers and the monitor as a salted hash of it.",
        "Each running worker then compacts its RocksDB files, and its lendstream_erasure_pending is 1 until it has. A "
        "stopped worker's disk keeps the person until it runs again or is emptied.",
        "Kafka starts a new segment only when a record comes, so on a silent changelog partition its date moves on.",
        "Imported histories, bundles' training data, backups and subscribers' copies are not touched.",
    ]
    if not any(rows for tables in before.values() for rows in tables.values()):
        notes.insert(0, nothing := f"Nothing was held on {applicant_id!r}. Is that the person's applicant_id?")
        notice(nothing)
    if recorded:
        hold = format_duration(hold_ms)
        notes.insert(0, f"Applications, scores and decisions are held for {hold} from the decision, and then erased.")
    return Receipt(
        applicant_id,
        format_time(request.time_ms),
        {name: _removed(before[name], after[name]) for name in places},
        pending,
        [name for name, given in (("recorded history", recorded), (MONITOR, MONITOR in places)) if not given],
        _held(recorded, after[history_place(recorded)], request, hold_ms) if recorded and is_recorded else [],
        {
            settings.topic(name): kafka_expiry(name, layout.topics[name], now_ms())
            for name in (*INPUT_TOPICS, *OUTPUT_TOPICS, EXCHANGE, CHANGELOG, *INGEST_TOPICS)
            if name in layout.topics
        },
        notes,
    )


def _request(settings: KafkaSettings, applicant_id: str, state: Tables) -> ApplicantUpdate:
    # An event from a fast clock may be a little ahead of ours.
    time_ms = max([now_ms(), *(event["time"] for event in state["events"])])
    try:
        request = ApplicantUpdate(event_id=f"erase-{uuid.uuid4()}", applicant_id=applicant_id, time=time_ms, erase=True)
    except ValidationError as error:
        raise UserError(describe_invalid(error)) from None
    with open_publisher(settings) as publisher:
        publisher.send(APPLICANTS, [(applicant_id, request.model_dump_json(exclude_none=True).encode())])
    return request


def _held(recorded: Path, kept: Tables, request: ApplicantUpdate, hold_ms: int) -> list[Held]:
    holds = holds_in(recorded, pl.Series([request.applicant_id]), hold_ms)
    until_ms: dict[str, int] = dict(holds.select("application_id", "held_until").iter_rows())
    ends_ms = {
        topic: [
            until_ms[row["application_id"]]
            for row in kept[topic]
            if row["time"] <= request.time_ms and row["application_id"] in until_ms
        ]
        for topic in HELD
    }
    return [Held(topic, len(ends), format_time(max(ends))) for topic, ends in ends_ms.items() if ends]


def _has_erased(recorded: Path, request: ApplicantUpdate, read: Callable[[], Tables]) -> bool:
    """The journal lists the person as pending from the commit that records the request until their rows are gone."""
    if request.applicant_id in read_entry(recorded).pending_erasures:
        return False
    is_recorded = any(row["event_id"] == request.event_id for row in read()[APPLICANTS])
    return is_recorded and request.applicant_id not in read_entry(recorded).pending_erasures


def _is_clear(place: str, tables: Tables, erased_until_ms: int) -> bool:
    if place != STATE:
        return not any(tables.values())
    has_acted = any(marker["time"] >= erased_until_ms for marker in tables[ERASURE_MARKER])
    return has_acted and not any(rows for table, rows in tables.items() if table != ERASURE_MARKER)


def _removed(before: Tables, after: Tables) -> dict[str, int]:
    """By table, how many of the rows are gone."""
    gone = {
        table: (Counter(map(repr, rows)) - Counter(map(repr, after[table]))).total()
        for table, rows in before.items()
        if table != ERASURE_MARKER
    }
    return {table: count for table, count in gone.items() if count}


def kafka_expiry(name: str, topic: Topic, from_ms: int) -> str | None:
    """When Kafka will have deleted what a topic held at that time. None if it keeps it, or hides its settings.

    Kafka acts only on closed segments, and the last one may have been opened just then. On a changelog, the segment
    is closed, then compacted, and only after that are its tombstones dropped, whose keys hold the person's id.
    """
    is_changelog = name in (CHANGELOG, INGEST_CHANGELOG)
    waits = {"segment.ms", *(("max.compaction.lag.ms", "delete.retention.ms") if is_changelog else ("retention.ms",))}
    waits_ms = {wait: int(topic.config.get(wait, -1)) for wait in waits}
    if is_changelog:
        waits_ms["segment.ms"] = min(waits_ms["segment.ms"], waits_ms["max.compaction.lag.ms"])
    return format_time(from_ms + sum(waits_ms.values())) if all(0 <= ms < 2**42 for ms in waits_ms.values()) else None
