"""Merges one partition's input topics by event time, since Kafka gives no order across topics.

Each topic has a watermark: the end of time if it is caught up, its last mark during a replay, and otherwise about as
far as it has been read. Events are held back until the lowest of these has passed them.
"""

from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from operator import attrgetter
from statistics import median_low

import msgspec

from lendstream.engine.coverage import Coverage
from lendstream.engine.outputs import Emitter
from lendstream.engine.ports import FetchResult, Record
from lendstream.engine.state import keys
from lendstream.engine.state.records import InputProgress, Progress
from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME, Watermark
from lendstream.events.control import LIVE, MARK_HEADER, REPLAY_LEASE_MS, SILENT, Mark, Mode, mode_of
from lendstream.events.decoding import Event, InvalidEventError, InvalidTimeError, event_decoder, read_event
from lendstream.events.inputs import MAX_AHEAD_MS
from lendstream.events.topics import APPLICANTS, APPLICATIONS, INPUT_TOPICS
from lendstream.times import MINUTE_MS, NEVER

# A topic with a backlog has come as far as the median of its last events: a few late or early ones do not move that.
LOOKAHEAD = 512
# A backlog whose events typically arrived later than this is old data, whose order of arrival means nothing.
_TIMELY_MS = MINUTE_MS
# Fewer events than this may all be from one slow clock, and say nothing of the backlog.
_TELLING_COUNT = 32
# Past this many held events, or bytes, topics that are ahead are paused.
MAX_HELD = 10_000
MAX_HELD_BYTES = 8 << 20
SET_ASIDE = "set aside by an operator"

_decode_mark = msgspec.json.Decoder(Mark).decode
by_time = attrgetter("time_ms")


class Arrival(msgspec.Struct, order=True, gc=False):
    """A valid event on its way through the engine. Arrivals sort into the order in which they are applied."""

    # The event's time and id, unless its place in the log must count for more; see `Merge._keep_log_order`.
    time_ms: int
    tie_breaker: str
    topic: str
    partition: int
    offset: int
    mode: Mode
    event: Event
    record: Record
    # The key of its applicant's record.
    person: bytes


class _Input:
    """One input topic of the partition: what is stored about it, and what the last fetch showed."""

    def __init__(self, topic: str, stored: InputProgress, set_aside: set[int]) -> None:
        self.topic, self.stored, self.set_aside = topic, stored, set_aside
        self.next_offset = stored.position
        self.caught_up = False
        # The event time that reading has reached, which counts while the topic is not caught up.
        self.reached_ms = START_OF_TIME
        # The same by arrival, for timely live traffic.
        self.arrived_ms = START_OF_TIME
        # Wall times: since when its marks could have been read, and the stamp of its last live record.
        self.listening_since_ms = END_OF_TIME
        self.live_at_ms = START_OF_TIME
        # Since when a producer's open transaction has hidden the records from `next_offset` on.
        self.blocked_since_ms: int | None = None

    def watermark_ms(self, open_replay: int | None) -> int:
        if self.stored.in_replay:
            return self.stored.marked_ms
        if open_replay is not None and self.stored.replay < open_replay:
            return START_OF_TIME  # The replay's first mark is still on its way.
        return END_OF_TIME if self.caught_up else self.reached_ms


class Merge:
    def __init__(
        self,
        partition: int,
        progress: Progress,
        coverage: Coverage,
        set_aside: Collection[tuple[str, int]],
        out: Emitter,
    ) -> None:
        self._partition, self._progress, self._coverage, self._out = partition, progress, coverage, out
        self._inputs = {
            topic: _Input(
                topic,
                progress.inputs.get(topic) or InputProgress(),
                {offset for name, offset in set_aside if name == topic},
            )
            for topic in INPUT_TOPICS
        }
        self._has_read = False
        self._warm: list[Arrival] = []
        self._watermark_ms = self._replayed_ms = START_OF_TIME
        self._last_update = START_OF_TIME, ""
        self.held: list[Arrival] = []
        self.paused: list[str] = []
        # For each topic of features that is behind, the arrival time that reading has reached.
        self.behind: dict[str, int] = {}
        # The topics that have been blocked for so long that events are released without them.
        self.unread: frozenset[str] = frozenset()

    @property
    def open_replay(self) -> int | None:
        """The id of the scoring replay that is under way."""
        return max((each.stored.replay for each in self._inputs.values() if each.stored.in_replay), default=None)

    def watermark(self, now_ms: int) -> Watermark:
        return Watermark(self._watermark_ms, self._replayed_ms, now_ms, min(self.behind.values(), default=END_OF_TIME))

    def has_read_all(self, topics: Collection[str]) -> bool:
        """Whether each event of these topics is either released or held, with no replay under way."""
        is_replaying = bool(self._warm) or self.open_replay is not None
        return not is_replaying and all(self._inputs[topic].caught_up for topic in topics)

    def read(self, batch: FetchResult, now_ms: int) -> list[Arrival]:
        """Decodes a batch, and returns the events that it holds. Marks and dead letters are dealt with at once."""
        source = self._inputs[batch.topic]
        if arrivals := self._decode(source, batch.records, now_ms) if batch.records else []:
            self._hold(source, arrivals, has_backlog=batch.next_offset < batch.stable_offset)
        if batch.upcoming:
            source.arrived_ms = batch.upcoming[0].timestamp
            with suppress(InvalidEventError):
                decode = event_decoder(batch.topic)
                times_ms = (min(decode(record.value).time, record.timestamp) for record in batch.upcoming)
                source.reached_ms = min(now_ms, *times_ms)
        if not batch.stable_offset <= batch.next_offset < batch.end_offset:
            source.blocked_since_ms = None
        elif source.blocked_since_ms is None or batch.next_offset != source.next_offset:
            source.blocked_since_ms = now_ms
        source.next_offset, source.caught_up = batch.next_offset, batch.next_offset >= batch.end_offset
        if batch.stable_offset == NEVER:
            source.listening_since_ms = END_OF_TIME
        if batch.next_offset > source.stored.read_to:
            source.stored.read_to = batch.next_offset
            self._progress.inputs[batch.topic] = source.stored
        self._has_read = True
        return arrivals

    def release(self, now_ms: int, patience_ms: int) -> list[Arrival]:
        """The events that no unread one can precede, in order. A blocked topic is awaited for `patience_ms`."""
        if self._watermark_ms != END_OF_TIME or self._has_read:
            self._stop_waiting(now_ms, patience_ms)
        if not self._has_read:
            return []
        self._has_read = False
        inputs, progress = self._inputs.values(), self._progress
        if any(source.next_offset < source.stored.read_to for source in inputs):
            return []  # Still reading again what was held at the last commit.
        open_replay = self.open_replay
        watermarks = {source.topic: source.watermark_ms(open_replay) for source in inputs}
        self._watermark_ms = min(watermarks.values())
        self.behind = {
            each.topic: each.arrived_ms for each in inputs if not (each.caught_up or each.topic == APPLICANTS)
        }
        marked_ms = min(source.stored.marked_ms for source in inputs)
        self._replayed_ms = max(self._replayed_ms, min(self._watermark_ms, marked_ms))
        awaited_ms = min([watermarks[topic] for topic in watermarks.keys() - self.unread], default=END_OF_TIME)
        release_before_ms = max(awaited_ms, progress.held_from_ms)

        self.held.sort()
        count = bisect_left(self.held, release_before_ms, key=by_time)
        released, self.held = self.held[:count], self.held[count:]
        progress.held_from_ms = release_before_ms if self.held else START_OF_TIME
        holding = self._move_positions()
        self.paused = [topic for topic in holding if watermarks[topic] > awaited_ms] if self._is_full() else []
        if self._warm:
            self._keep_version_order([arrival for arrival in self._warm if arrival.topic == APPLICATIONS])
            released, self._warm = sorted(self._warm + released), []
        return released

    def _decode(self, source: _Input, records: Collection[Record], now_ms: int) -> list[Arrival]:
        topic, stored, set_aside, partition = source.topic, source.stored, source.set_aside, self._partition
        decode, released_to, held_from_ms = event_decoder(topic), stored.released_to, self._progress.held_from_ms
        if stored.refused:
            refused = set(stored.refused)
            records = [record for record in records if record.offset not in refused]
        arrivals: list[Arrival] = []
        # One object for each person's key makes later look-ups by it cheaper.
        people: dict[str, bytes] = {}
        for record in records:
            offset, headers, mode = record.offset, record.headers, LIVE
            if headers:
                if MARK_HEADER in headers:
                    if offset >= stored.read_to:
                        self._take_mark(source, record, now_ms)
                    continue
                mode = mode_of(headers)
            if offset in set_aside and offset >= stored.read_to:
                self._refuse(source, record, SET_ASIDE)
                continue
            # A producer stamps the record too, so a wrong clock may show only against ours.
            arrived_ms = stamp_ms if (stamp_ms := record.timestamp) < now_ms else now_ms
            try:
                # The common case is spared a call: `read_event` has the last word on all others.
                if topic == APPLICANTS or (event := decode(record.value)).time > arrived_ms:
                    event = read_event(topic, record.value, arrived_ms)
            except InvalidEventError as error:
                if offset >= stored.read_to or isinstance(error, InvalidTimeError):
                    self._refuse(source, record, str(error))
                continue
            if offset < released_to and (event.time < held_from_ms or mode is SILENT):
                # A restart reads again from the first held event. This one came after it, but was not held.
                continue
            if offset in set_aside:
                self._refuse(source, record, SET_ASIDE)
                continue
            if (person := people.get(event.applicant_id)) is None:
                person = people[event.applicant_id] = keys.person(event.applicant_id)
            arrival = Arrival(event.time, event.event_id, topic, partition, offset, mode, event, record, person)
            # A warm replay has no outputs, so its events wait for nothing and hold nothing back.
            (self._warm if mode is SILENT else arrivals).append(arrival)
        return arrivals

    def _hold(self, source: _Input, arrivals: list[Arrival], *, has_backlog: bool) -> None:
        self._keep_log_order(source.topic, arrivals)
        self.held += arrivals
        last = arrivals[-1]
        if last.mode is LIVE:
            source.live_at_ms = source.arrived_ms = last.record.timestamp
        if has_backlog:
            recent = arrivals[-LOOKAHEAD:]
            source.reached_ms = median_low(map(by_time, recent))
            age_ms = median_low([each.record.timestamp - each.time_ms for each in recent])
            if age_ms > _TIMELY_MS and len(recent) >= _TELLING_COUNT:
                source.arrived_ms = END_OF_TIME
        else:
            source.reached_ms = min(last.time_ms, last.record.timestamp)

    def _keep_log_order(self, topic: str, arrivals: list[Arrival]) -> None:
        """Makes the log's order count where it matters more than the senders' clocks or ids."""
        if topic == APPLICANTS:
            # An opt-out must never be sorted before the consent that it followed.
            for arrival in arrivals:
                if arrival.mode is LIVE:
                    own_place = min(arrival.time_ms, arrival.record.timestamp), arrival.tie_breaker
                    arrival.time_ms, arrival.tie_breaker = self._last_update = max(self._last_update, own_place)
        elif topic == APPLICATIONS:
            self._keep_version_order([*(each for each in self.held if each.topic == APPLICATIONS), *arrivals])

    def _keep_version_order(self, applications: list[Arrival]) -> None:
        """Versions of an application often share its time. Given the first one's id, they sort by offset."""
        first_ids: dict[tuple[bytes, str | None, int], str] = {}
        for arrival in applications:
            version_of = arrival.person, arrival.event.application_id, arrival.time_ms
            arrival.tie_breaker = first_ids.setdefault(version_of, arrival.tie_breaker)

    def _refuse(self, source: _Input, record: Record, cause: str) -> None:
        source.stored.refused.append(record.offset)
        self._out.dead_letter(source.topic, self._partition, record, cause)

    def _take_mark(self, source: _Input, record: Record, now_ms: int) -> None:
        try:
            mark = _decode_mark(record.value or b"")
        except (ValueError, RecursionError) as error:
            self._refuse(source, record, f"not a replay's mark: {error}")
            return
        stored, progress = source.stored, self._progress
        until_ms = min(mark.until, min(record.timestamp, now_ms) + MAX_AHEAD_MS + 1)
        if source.topic == APPLICANTS and mark.mark == "done" and not stored.in_replay:
            self._coverage.await_consents(mark.covers, until_ms, min(record.timestamp, now_ms))
        stored.replay, stored.in_replay = mark.replay, mark.mark == "progress"
        stored.marked_ms, stored.marked_at_ms = until_ms, record.timestamp
        if not stored.in_replay:
            source.reached_ms = max(source.reached_ms, until_ms)
        if until_ms > progress.last_mark_ms:
            progress.last_mark_ms, progress.last_mark_at_ms = until_ms, record.timestamp
        self._coverage.add_replayed(source.topic, mark.covers, until_ms, min(record.timestamp, now_ms))

    def _stop_waiting(self, now_ms: int, patience_ms: int) -> None:
        """Gives up on a replay whose publisher has died, and on a transaction that stays open."""
        inputs = self._inputs.values()
        if (open_replay := self.open_replay) is not None:
            for source in inputs:
                if (source.stored.in_replay or source.stored.replay < open_replay) and self._has_lapsed(source, now_ms):
                    source.stored.replay, source.stored.in_replay = open_replay, False
                    self._has_read = True
        unread = frozenset(
            source.topic
            for source in inputs
            if source.blocked_since_ms is not None
            and now_ms - source.blocked_since_ms > patience_ms
            and open_replay is None
        )
        if unread != self.unread:
            self.unread, self._has_read = unread, True

    def _has_lapsed(self, source: _Input, now_ms: int) -> bool:
        """Whether the topic is known to have had no mark for the length of the replay's lease."""
        marked_at_ms = max(each.stored.marked_at_ms for each in self._inputs.values())
        if not source.caught_up:
            return source.live_at_ms > marked_at_ms + REPLAY_LEASE_MS
        # While Kafka was away, the publisher could not have written marks either.
        source.listening_since_ms = min(source.listening_since_ms, now_ms)
        return now_ms > max(marked_at_ms, source.listening_since_ms) + REPLAY_LEASE_MS

    def _move_positions(self) -> Collection[str]:
        """Sets each topic's position to its first held event. Returns the topics that have one."""
        first_held: dict[str, int] = {}
        for arrival in self.held:
            if arrival.offset < first_held.get(arrival.topic, NEVER):
                first_held[arrival.topic] = arrival.offset
        for source in self._inputs.values():
            stored = source.stored
            stored.position, stored.released_to = first_held.get(source.topic, stored.read_to), stored.read_to
            if stored.refused:
                stored.refused = [offset for offset in stored.refused if stored.position <= offset < stored.read_to]
        return first_held

    def _is_full(self) -> bool:
        # A sample gives their size well enough, and spares a pass over all of them.
        sample = self.held[:: 1 + len(self.held) // 64]
        sample_bytes = sum([len(each.record.value or b"") for each in sample])
        return len(self.held) > MAX_HELD or sample_bytes * len(self.held) > MAX_HELD_BYTES * len(sample)
