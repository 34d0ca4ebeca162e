"""Asks every service to erase a person, checks that they did, and writes the receipt."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from lendstream._util.progress import notice
from lendstream.analysis.privacy.export import MONITOR, STATE, Places, Tables, history_place
from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.engine.inspection import ERASURE_MARKER
from lendstream.errors import UserError, describe_invalid
from lendstream.events import ApplicantUpdate
from lendstream.events.topics import APPLICANTS, EXCHANGE, INPUT_TOPICS, OUTPUT_TOPICS
from lendstream.services.recorder.journal import read_entry
from lendstream.streams.publishing import open_publisher
from lendstream.streams.topics import Topic, check_topics
from lendstream.times import NEVER, format_duration, format_time, now_ms

_CHECK_EVERY_S = 0.5


@dataclass(frozen=True)
class Held:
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
    # By topic, the latest time by which Kafka deletes its own copies, or None if it is set to keep them.
    kafka_copies_expire: dict[str, str | None]
    notes: list[str]


def erase(settings: KafkaSettings, applicant_id: str, places: Places, recorded: Path | None, wait_s: float) -> Receipt:
    layout, hold_ms = check_topics(settings), read_entry(recorded).hold_ms if recorded else 0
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
    kept = after[history_place(recorded)] if recorded and history_place(recorded) not in pending else {}
    notes = [
        "The request is kept, by workers as a hash of the id, so that no replay brings the person back.",
        "Workers' RocksDB files hold deleted values until RocksDB compacts them.",
        "Imported histories, bundles' training data, backups and subscribers' copies are not touched.",
    ]
    if not any(rows for tables in before.values() for rows in tables.values()):
        notes.insert(0, nothing := f"Nothing was held on {applicant_id!r}. Is that the person's applicant_id?")
        notice(nothing)
    if recorded:
        notes.insert(0, f"Applications, scores and decisions are held for {format_duration(hold_ms)}, and then erased.")
    return Receipt(
        applicant_id,
        format_time(request.time_ms),
        {name: _removed(before[name], after[name]) for name in places},
        pending,
        [name for name, given in (("recorded history", recorded), (MONITOR, MONITOR in places)) if not given],
        [
            Held(topic, len(held), format_time(max(row["time"] for row in held) + hold_ms))
            for topic, rows in kept.items()
            if topic != APPLICANTS and (held := [row for row in rows if (row["time"] or NEVER) <= request.time_ms])
        ],
        {
            settings.topic(name): _expiry(name, layout.topics[name])
            for name in (*INPUT_TOPICS, *OUTPUT_TOPICS, EXCHANGE, CHANGELOG)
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
    gone = {
        table: sum(row not in after[table] for row in rows) for table, rows in before.items() if table != ERASURE_MARKER
    }
    return {table: count for table, count in gone.items() if count}


def _expiry(name: str, topic: Topic) -> str | None:
    """Kafka deletes only whole segments, and the last one may have been opened just now."""
    waits = ("max.compaction.lag.ms", "delete.retention.ms") if name == CHANGELOG else ("segment.ms", "retention.ms")
    durations_ms = [int(topic.config[wait]) for wait in waits]
    return format_time(now_ms() + sum(durations_ms)) if all(0 <= each < 2**42 for each in durations_ms) else None
