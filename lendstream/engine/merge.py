"""Merges one partition's input topics by event time, since Kafka gives no order across topics."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from statistics import median_low

import msgspec

from lendstream.engine.arrivals import LIVE, Arrival, mode_of
from lendstream.engine.ports import FetchResult, Record
from lendstream.engine.progress import LaneProgress, Progress
from lendstream.events.control import REPLAY_LEASE_MS, Mark
from lendstream.events.decoding import InvalidEventError, event_decoder
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.events.topics import INPUT_TOPICS
from lendstream.times import NEVER, format_time

# A lane with a backlog has come as far as the median of its last events: a few late or early ones do not move that.
LOOKAHEAD = 512
# Past this many held events, or bytes, lanes that are ahead are paused.
MAX_HELD = 10_000
MAX_HELD_BYTES = 8 << 20
SET_ASIDE = "set aside by an operator"
_REPLAYS_REMEMBERED = 4

_decode_mark = msgspec.json.Decoder(Mark).decode


class _Lane:
    __slots__ = ("caught_up", "listening_since_ms", "next_offset", "reached_ms", "stored", "topic")

    def __init__(self, topic: str, stored: LaneProgress) -> None:
        self.topic, self.stored = topic, stored
        self.next_offset = stored.position
        self.caught_up = False
        self.reached_ms = -NEVER
        self.listening_since_ms = NEVER


class Merge:
    def __init__(
        self,
        partition: int,
        progress: Progress,
        set_aside: set[tuple[str, int]],
        reject: Callable[[str, int, Record, str], None],
    ) -> None:
        self._partition, self._progress, self._reject = partition, progress, reject
        self._set_aside = {topic: {offset for name, offset in set_aside if name == topic} for topic in INPUT_TOPICS}
        self._lanes = {topic: _Lane(topic, progress.lanes.get(topic) or LaneProgress()) for topic in INPUT_TOPICS}
        self._news = False
        self.held: list[Arrival] = []
        self.paused: list[str] = []
        # No unread event is expected before this time. NEVER when live and caught up.
        self.bound_ms = -NEVER

    def open_replays(self) -> set[str]:
        return {lane.stored.replays[-1] for lane in self._lanes.values() if lane.stored.marked_until_ms is not None}

    def read(self, fetched: FetchResult, now_ms: int) -> None:
        lane = self._lanes[fetched.topic]
        stored = lane.stored
        if fetched.records:
            arrivals = self._decode(stored, fetched, now_ms)
            self.held += arrivals
            if arrivals:
                self._notice_lapse(stored, arrivals[-1])
                if fetched.next_offset < fetched.stable_offset:
                    lane.reached_ms = median_low([arrival[0] for arrival in arrivals[-LOOKAHEAD:]])
                else:
                    lane.reached_ms = min(arrivals[-1][0], arrivals[-1][7].timestamp)
        if fetched.upcoming:
            with suppress(InvalidEventError):
                decode = event_decoder(fetched.topic)
                times_ms = (min(decode(record.value).time, record.timestamp) for record in fetched.upcoming)
                lane.reached_ms = min(now_ms, *times_ms)
        lane.next_offset = fetched.next_offset
        lane.caught_up = fetched.next_offset >= fetched.stable_offset
        if fetched.stable_offset == NEVER:
            lane.listening_since_ms = NEVER
        if fetched.next_offset > stored.read_to:
            stored.read_to = fetched.next_offset
            self._progress.lanes[fetched.topic] = stored
        self._news = True

    def release(self, now_ms: int) -> list[Arrival]:
        """The events that no unread one can precede, in order."""
        if self.bound_ms != NEVER:
            self._end_abandoned_replay(now_ms)
        if not self._news:
            return []
        self._news = False
        lanes, progress, held = self._lanes.values(), self._progress, self.held
        for lane in lanes:
            if lane.next_offset < lane.stored.read_to:
                return []  # Still reading again what was held at the last commit.
        open_replays = self.open_replays()
        bounds = [_bound(lane, open_replays) for lane in lanes]
        self.bound_ms = min(bounds)
        held.sort()
        release_before_ms = max(self.bound_ms, progress.held_from_ms)
        count = bisect_left(held, (release_before_ms,))
        released, self.held = held[:count], held[count:]
        progress.held_from_ms = release_before_ms if self.held else -NEVER
        first_held: dict[str, int] = {}
        held_bytes = 0
        for _, _, topic, _, offset, _, _, record in self.held:
            held_bytes += len(record.value or b"")
            if offset < first_held.get(topic, NEVER):
                first_held[topic] = offset
        for lane in lanes:
            stored = lane.stored
            stored.position, stored.released_to = first_held.get(lane.topic, stored.read_to), stored.read_to
            if stored.refused:
                stored.refused = [offset for offset in stored.refused if stored.position <= offset < stored.read_to]
        self.paused = []
        if len(self.held) > MAX_HELD or held_bytes > MAX_HELD_BYTES:
            self.paused = [
                lane.topic
                for lane, bound_ms in zip(lanes, bounds, strict=True)
                if self.bound_ms < bound_ms and lane.topic in first_held
            ]
        return released

    def _decode(self, lane: LaneProgress, fetched: FetchResult, now_ms: int) -> list[Arrival]:
        topic, partition, decode = fetched.topic, self._partition, event_decoder(fetched.topic)
        released_to, held_from_ms, latest_ms = lane.released_to, self._progress.held_from_ms, now_ms + MAX_AHEAD_MS
        records = fetched.records
        arrivals: list[Arrival] = []
        set_aside = self._set_aside[topic]
        if lane.refused:
            refused = set(lane.refused)
            records = [record for record in records if record.offset not in refused]
        for record in records:
            offset = record.offset
            if offset in set_aside and offset >= lane.read_to:
                self._refuse(lane, topic, record, SET_ASIDE)
                continue
            try:
                event = decode(record.value)
            except InvalidEventError as error:
                if offset >= lane.read_to and not self._take_mark(lane, record, now_ms):
                    self._reject(topic, partition, record, str(error))
                continue
            time_ms = event.time
            if offset < released_to and time_ms < held_from_ms:
                continue
            # A producer stamps the record too, so a wrong clock shows only against ours.
            if time_ms > latest_ms or time_ms - record.timestamp > MAX_AHEAD_MS:
                clock = "the worker's clock" if time_ms > latest_ms else "the message's timestamp"
                self._refuse(
                    lane, topic, record, f"`time` is {format_time(time_ms)}, over five minutes ahead of {clock}"
                )
            elif offset in set_aside:
                self._refuse(lane, topic, record, SET_ASIDE)
            else:
                headers = record.headers
                mode = mode_of(headers) if headers else LIVE
                arrivals.append((time_ms, event.event_id, topic, partition, offset, mode, event, record))
        return arrivals

    def _refuse(self, lane: LaneProgress, topic: str, record: Record, cause: str) -> None:
        lane.refused.append(record.offset)
        self._reject(topic, self._partition, record, cause)

    def _take_mark(self, lane: LaneProgress, record: Record, now_ms: int) -> bool:
        try:
            mark = _decode_mark(record.value or b"")
        except (ValueError, RecursionError):
            return False
        mark = msgspec.structs.replace(mark, until=min(mark.until, min(record.timestamp, now_ms) + MAX_AHEAD_MS + 1))
        progress = self._progress
        if lane.replays[-1:] != [mark.replay]:
            lane.replays = [*lane.replays, mark.replay][-_REPLAYS_REMEMBERED:]
        lane.marked_until_ms = None if mark.mark == "close" else mark.until
        lane.marked_at_ms = record.timestamp
        if progress.covered_from_ms == NEVER:
            progress.covered_from_ms = mark.until
        if mark.until > progress.last_mark_ms:
            progress.last_mark_ms, progress.last_mark_at_ms = mark.until, record.timestamp
        return True

    def _notice_lapse(self, lane: LaneProgress, latest: Arrival) -> None:
        """In a backlog, live traffic long after the last mark shows that the replay's publisher had died."""
        if latest[5] == LIVE and latest[7].timestamp > lane.marked_at_ms + REPLAY_LEASE_MS:
            lane.marked_until_ms = None

    def _end_abandoned_replay(self, now_ms: int) -> None:
        if not (open_replays := self.open_replays()):
            return
        marked_at_ms = max(lane.stored.marked_at_ms for lane in self._lanes.values())
        for lane in self._lanes.values():
            if lane.caught_up and _bound(lane, open_replays) != NEVER:
                # While Kafka was away, the publisher could not have written marks either.
                lane.listening_since_ms = min(lane.listening_since_ms, now_ms)
                if now_ms > max(marked_at_ms, lane.listening_since_ms) + REPLAY_LEASE_MS:
                    lane.stored.marked_until_ms = None
                    lane.stored.replays += sorted(open_replays.difference(lane.stored.replays))
                    self._news = True


def _bound(lane: _Lane, open_replays: set[str]) -> int:
    if lane.stored.marked_until_ms is not None:
        return lane.stored.marked_until_ms
    if not open_replays.issubset(lane.stored.replays):
        return -NEVER
    return NEVER if lane.caught_up else lane.reached_ms
