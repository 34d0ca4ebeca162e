"""Publishes a history to Kafka, with marks that tell the workers how far it has come.

A scoring replay needs the topics to itself, and its marks have workers score it in event-time order. A warm replay
only fills their state, and may run beside live traffic.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec

from lendstream._util.progress import notice, progress
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER, REPLAY_LEASE_MS, REPLAYED_HEADER, WARM_HEADER, Mark, Span, is_live
from lendstream.events.topics import APPLICANTS, INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import Slice, count_rows, slices
from lendstream.simulator.carry_over import keep_pause, recent_contacts
from lendstream.streams.follower import Message
from lendstream.streams.publishing import Publisher, open_publisher
from lendstream.streams.reading import Reader
from lendstream.times import HOUR_MS, SECOND_MS, format_time, now_ms

_HEARTBEAT_S = 1.0
_PACE_S = 0.1
_ROWS_IN_FLIGHT = 20_000


def publish_history(
    history: History,
    settings: KafkaSettings,
    speed: float | None = None,
    warm: bool = False,
    stop: threading.Event | None = None,
) -> int:
    """Returns how many events Kafka took. `speed` is in times real time; None is as fast as possible.

    Ctrl-C, or setting `stop`, ends the replay after the slice in hand, so that no application lacks earlier events.
    """
    if speed is not None and not 0 < speed < math.inf:
        raise UserError(f"--speed is {speed}; expected a number above 0, such as 3600 for an hour each second.")
    stop = stop or threading.Event()
    pieces = slices(history) if speed is None else _paced(slices(history), history.start_ms, speed)
    with open_publisher(settings) as publisher:
        if warm:
            keep_pause(history, settings)
        else:
            _check_topics_are_free(settings)
        with progress("Publishing events", count_rows(history)) as advance:
            replay = _Replay(publisher, history, warm, advance)
            replay.mark()
            try:
                # Ctrl-C lands in this thread, which only keeps the lease alive, and so never cuts a slice short.
                with ThreadPoolExecutor(1) as pool:
                    sending = pool.submit(replay.send, pieces, history.complete_until_ms + 1, stop)
                    try:
                        while not wait([sending], _HEARTBEAT_S).done:
                            replay.mark()
                    except BaseException:
                        stop.set()
                        raise
                sending.result()
            finally:
                replay.mark(last=True)
    if warm and (gap_ms := now_ms() - history.complete_until_ms) > HOUR_MS:
        notice(
            f"The history ends at {format_time(history.complete_until_ms)}, {gap_ms / HOUR_MS:,.0f} hours ago. "
            "If live traffic began later than that, applications are referred while their windows lack the time "
            "between. To close the gap, warm up again from a later export."
        )
    return replay.event_count


class _Replay:
    def __init__(self, publisher: Publisher, history: History, warm: bool, advance: Callable[[float], None]) -> None:
        self.event_count = 0
        self._publisher = publisher
        self._until_ms, end_ms = history.start_ms, history.complete_until_ms + 1
        self._covers = tuple(Span(span.from_ms, min(span.until_ms, end_ms)) for span in history.extents)
        self._contacts = recent_contacts(history) if warm else []
        self._warm = warm
        self._advance = advance
        self._id = now_ms()
        self._publishing = threading.Lock()

    def mark(self, *, last: bool = False) -> None:
        with self._publishing:
            # Raises again if an event was lost, since no mark may then vouch for it.
            self._publisher.confirm()
            mark = Mark("done" if last or self._warm else "progress", self._id, self._until_ms, self._covers)
            for topic in INPUT_TOPICS:
                self._publisher.broadcast(topic, mark, [MARK_HEADER])
            self._publisher.confirm()

    def send(self, pieces: Iterable[Slice], end_ms: int, stop: threading.Event) -> None:
        headers = [WARM_HEADER if self._warm else REPLAYED_HEADER]
        for piece in pieces:
            if stop.is_set():
                return
            count_before = self.event_count
            for topic, messages in piece.messages.items():
                for rows in messages.iter_slices(_ROWS_IN_FLIGHT):
                    with self._publishing:
                        self._publisher.send(topic, rows.select("applicant_id", "message").iter_rows(), headers)
                        self._publisher.confirm()
                    self.event_count += len(rows)
            self._until_ms = min(piece.until_ms, end_ms - 1) if self._warm else piece.until_ms
            if self.event_count > count_before:
                self.mark()
                self._advance(self.event_count - count_before)
        with self._publishing:
            # Last, since a replayed erasure would undo them. Workers act on no warmed consent before the final mark.
            self._publisher.send(APPLICANTS, self._contacts, headers)
        self._until_ms = max(self._until_ms, end_ms)


def _paced(pieces: Iterable[Slice], start_ms: int, speed: float) -> Iterator[Slice]:
    """Cuts the slices finer, and gives each event once its time has come."""
    started = time.monotonic()
    for piece in pieces:
        left = piece.messages
        while (clock_ms := start_ms + (time.monotonic() - started) * SECOND_MS * speed) < piece.until_ms:
            due = {topic: rows["time"].search_sorted(int(clock_ms)) for topic, rows in left.items()}
            yield Slice(int(clock_ms), {topic: rows[: due[topic]] for topic, rows in left.items()})
            left = {topic: rows[due[topic] :] for topic, rows in left.items()}
            time.sleep(_PACE_S)
        yield Slice(piece.until_ms, left)


def _check_topics_are_free(settings: KafkaSettings) -> None:
    """Keeps a scoring replay out of topics that live traffic or another replay is using."""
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
    if all(map(_is_done, last_records)):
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


def _is_done(record: Message) -> bool:
    return MARK_HEADER in record.headers and msgspec.json.decode(record.value or b"", type=Mark).mark == "done"


def _refuse_live(record: Message) -> None:
    if is_live(record.headers) and MARK_HEADER not in record.headers:
        raise UserError(
            f"{record.topic} already holds live traffic (partition {record.partition}, offset {record.offset}), and "
            "a replay that is scored must come before it. Use a new --prefix, or --warm to only fill the state."
        )
