"""Keeps a replay out of topics that live traffic or another replay is using."""

import time

import msgspec

from lendstream._util.progress import notice, progress
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.control import REPLAY_LEASE_MS, REPLAYED_HEADER, WARM_HEADER, Mark
from lendstream.events.topics import INPUT_TOPICS
from lendstream.streams.follower import Message
from lendstream.streams.reading import Reader
from lendstream.times import SECOND_MS, now_ms


def check_topics_are_free(settings: KafkaSettings) -> None:
    with Reader(settings, INPUT_TOPICS, skip_marks=False) as reader:
        _outwait_open_replay(reader)
        extents = reader.extents()
        if total := sum(map(len, extents.values())):
            with progress("Checking earlier replays", total) as advance:
                for batch in reader.read(extents):
                    for record in batch:
                        _refuse_live(record)
                    advance(len(batch))


def _outwait_open_replay(reader: Reader) -> None:
    """A replay that never closed is either running, and then writes more marks, or dead once its lease runs out."""
    extents = reader.extents()
    last_records = reader.first_records({partition: extent[-1:] for partition, extent in extents.items()}).values()
    for record in last_records:
        _refuse_live(record)
    if all((mark := _as_mark(record)) and mark.mark == "close" for record in last_records):
        return
    last_write_ms = min(max(record.timestamp for record in last_records), now_ms())
    if (wait_ms := last_write_ms + REPLAY_LEASE_MS - now_ms()) > 0:
        notice(f"The last replay has not closed. Waiting up to {wait_ms / SECOND_MS:.0f} s to see if it still runs.")
    while now_ms() < last_write_ms + REPLAY_LEASE_MS:
        if reader.extents() != extents:
            raise UserError(
                f"another replay is writing to {reader.partitions[0].topic}. Wait for it to end, stop it, or use "
                "another --prefix."
            )
        time.sleep(0.2)


def _refuse_live(record: Message) -> None:
    if REPLAYED_HEADER not in record.headers and WARM_HEADER not in record.headers and _as_mark(record) is None:
        raise UserError(
            f"{record.topic} already holds live traffic (partition {record.partition}, offset {record.offset}), and "
            "history must come before it. Replay under a new --prefix, then point the producers there."
        )


def _as_mark(record: Message) -> Mark | None:
    try:
        return msgspec.json.decode(record.value or b"", type=Mark)
    except (ValueError, RecursionError):
        return None
