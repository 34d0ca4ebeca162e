"""Publishes a history to Kafka, between the progress marks that let workers score it in event-time order."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal

from lendstream._util.progress import notice, progress
from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.control import MARK_HEADER, REPLAYED_HEADER, WARM_HEADER, Mark
from lendstream.events.topics import INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import Slice, count_rows, slices
from lendstream.simulator.replay_checks import check_topics_are_free
from lendstream.streams.publishing import Publisher, open_publisher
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
        check_topics_are_free(settings)
        with progress("Publishing events", count_rows(history)) as advance:
            replay = _Replay(publisher, history.start_ms, warm, advance)
            replay.mark("open")
            try:
                # Ctrl-C lands in this thread, which only keeps the lease alive, and so never cuts a slice short.
                with ThreadPoolExecutor(1) as pool:
                    sending = pool.submit(replay.send, pieces, history.complete_until_ms + 1, stop)
                    try:
                        while not wait([sending], _HEARTBEAT_S).done:
                            replay.mark("progress")
                    except BaseException:
                        stop.set()
                        raise
                sending.result()
            finally:
                replay.mark("close")
    if warm and (gap_ms := now_ms() - history.complete_until_ms) > HOUR_MS:
        notice(
            f"The history ends at {format_time(history.complete_until_ms)}, {gap_ms / HOUR_MS:,.0f} hours ago. "
            "Features will miss what happened since, unless you warm up from a later export or send those events."
        )
    return replay.event_count


class _Replay:
    def __init__(self, publisher: Publisher, start_ms: int, warm: bool, advance: Callable[[float], None]) -> None:
        self.event_count = 0
        self._publisher = publisher
        self._until_ms = start_ms
        self._warm = warm
        self._advance = advance
        self._id = uuid.uuid4().hex
        self._publishing = threading.Lock()

    def mark(self, kind: Literal["open", "progress", "close"]) -> None:
        with self._publishing:
            # Raises again if an event was lost, since no mark may then vouch for it.
            self._publisher.confirm()
            mark = Mark(kind, self._id, self._until_ms, self._warm)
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
            self._until_ms = piece.until_ms
            if self.event_count > count_before:
                self.mark("progress")
                self._advance(self.event_count - count_before)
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
