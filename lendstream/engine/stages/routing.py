"""The routing stage: forwards each event that is on the wrong partition to its applicant's.

There it is merged as one more input. It waits for nothing, so a person's events keep their order if they all come by
the same way. What does wait for the other partitions is the clock, and the reading of an application's features.
"""

from typing import NamedTuple

from lendstream.config.engine import EngineSettings
from lendstream.engine.messages import Forwarded
from lendstream.engine.outputs import Emitter
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.time.merge import Arrival
from lendstream.engine.time.watermark import END_OF_TIME, TRUSTED_FOR_MS, Watermark
from lendstream.events.decoding import read_event
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import APPLICATIONS
from lendstream.times import HOUR_MS

# After a misplaced message, more are expected for this long.
_EXPECTED_FOR_MS = 24 * HOUR_MS


class Watermarks(NamedTuple):
    # What the partition's own timers follow, which does not wait long for a silent partition.
    for_clock: Watermark
    # What it promises the other partitions.
    to_report: Watermark


class RoutingStage:
    def __init__(self, partition: int, state: PartitionState, shuffle: Shuffle, out: Emitter, *, routed: bool) -> None:
        self._partition, self._people, self._routed = partition, state.people, routed
        self._shuffle, self._inbox, self._out = shuffle, shuffle.inboxes[partition], out
        self._state = state
        # Since when the clock has been waiting for a silent partition.
        self._waiting_since_ms: int | None = None

    def keep_own(self, arrivals: list[Arrival], now_ms: int) -> list[Arrival]:
        """Returns the events of this partition's applicants, whose records it opens, and forwards the rest."""
        newcomers = self._open_people(arrivals)
        if self._routed:
            return arrivals
        # Whoever has a record here belongs here, so only newcomers are hashed.
        count = self._shuffle.partition_count
        strangers = {key for key in newcomers if partition_of(key.removeprefix(keys.PERSON), count) != self._partition}
        if not strangers:
            return arrivals
        if self._inbox.forwarding_until_ms < now_ms + _EXPECTED_FOR_MS - HOUR_MS:
            self._shuffle.announce_forwarding(now_ms + _EXPECTED_FOR_MS)
        own = []
        for arrival in arrivals:
            if arrival.person in strangers:
                self._shuffle.send_to_owner(_as_message(arrival))
            else:
                own.append(arrival)
        self._out.count("rerouted", len(arrivals) - len(own))
        return own

    def add_forwarded(self, own: list[Arrival], now_ms: int) -> list[Arrival]:
        """Merges in what other partitions have forwarded here."""
        if not self._inbox.forwarded:
            return own
        forwarded = [_as_arrival(message, now_ms) for message in self._inbox.forwarded]
        self._inbox.forwarded.clear()
        self._open_people(forwarded)
        return sorted(own + forwarded)

    def watermarks(
        self, routed: Watermark, arrivals: list[Arrival], settings: EngineSettings, now_ms: int
    ) -> Watermarks:
        """How far this partition's events have come, from `routed`, the watermark of its own input topics.

        While some producer misplaces its messages, every other partition is an input too.
        """
        if now_ms >= self._inbox.forwarding_until_ms:
            return Watermarks(routed, routed)
        sources = [routed, *(report.routed for report in self._inbox.reports)]
        heard = self._lowest_heard(sources, bool(arrivals), settings, now_ms)
        return Watermarks(self._sparing_unread_windows(heard, arrivals, settings), Watermark.lowest(sources))

    def _lowest_heard(
        self, sources: list[Watermark], has_events: bool, settings: EngineSettings, now_ms: int
    ) -> Watermark:
        """The watermark that the clock follows while any partition may forward events here.

        A silent partition is asked for a report when there is something to do, and is awaited for `entity_timeout`.
        """
        heard = [each for each in sources if each.as_of_ms > now_ms - TRUSTED_FOR_MS]
        idle_time_ms = self._state.progress.clock.idle_time(now_ms, settings.max_lateness_ms)
        if len(heard) == len(sources):
            self._waiting_since_ms = None
            return Watermark.lowest(heard)
        if not (has_events or self._state.timers.next_due_ms < idle_time_ms):
            self._waiting_since_ms = None
            return Watermark()
        self._shuffle.ask_for_reports()
        self._waiting_since_ms = self._waiting_since_ms or now_ms
        has_timed_out = now_ms - self._waiting_since_ms > settings.entity_timeout_ms
        return Watermark.lowest(heard) if has_timed_out else Watermark()

    def _sparing_unread_windows(
        self, watermark: Watermark, arrivals: list[Arrival], settings: EngineSettings
    ) -> Watermark:
        """Keeps the clock from expiring the windows of an application that has yet to read them again."""
        first_ms = next((arrival.time_ms for arrival in arrivals if arrival.topic == APPLICATIONS), END_OF_TIME)
        limit_ms = min(first_ms, self._state.entity_requests.next_due_ms) + settings.max_lateness_ms
        latest_ms = arrivals[-1].time_ms if arrivals else self._state.progress.clock.latest_ms
        is_safe = limit_ms >= (latest_ms if watermark.caught_up else watermark.time_ms)
        return watermark if is_safe else Watermark(limit_ms, min(watermark.replayed_ms, limit_ms), watermark.as_of_ms)

    def _open_people(self, arrivals: list[Arrival]) -> list[bytes]:
        """Reads the applicants' records in one call, and returns the keys of those who have none."""
        return self._people.prefetch({arrival.person for arrival in arrivals})


def _as_message(arrival: Arrival) -> Forwarded:
    return Forwarded(
        arrival.event.applicant_id,
        arrival.time_ms,
        arrival.tie_breaker,
        arrival.mode,
        arrival.topic,
        arrival.partition,
        arrival.offset,
        arrival.record.timestamp,
        arrival.record.key,
        arrival.record.value,
    )


def _as_arrival(message: Forwarded, now_ms: int) -> Arrival:
    # The sender has checked it, by a clock that may be ahead of ours.
    event = read_event(message.topic, message.value, max(min(message.timestamp, now_ms), message.time_ms))
    return Arrival(
        message.time_ms,
        message.tie_breaker,
        message.topic,
        message.partition,
        message.offset,
        message.mode,
        event,
        message,
        keys.person(event.applicant_id),
    )
