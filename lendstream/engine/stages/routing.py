"""The routing stage: forwards each event that is on the wrong partition to its applicant's.

There it is merged as one more input. It waits for nothing, so a person's events keep their order if they all come by
the same way. What does wait for the other partitions is the clock, and the reading of an application's features.
"""

from lendstream.engine.messages import Forwarded
from lendstream.engine.outputs import Emitter
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.time.merge import Arrival
from lendstream.events.decoding import read_event
from lendstream.events.partitioning import partition_of
from lendstream.times import HOUR_MS

# After a misplaced message, more are expected for this long.
_EXPECTED_FOR_MS = 24 * HOUR_MS


class RoutingStage:
    def __init__(self, partition: int, state: PartitionState, shuffle: Shuffle, out: Emitter, *, routed: bool) -> None:
        self._partition, self._people, self._routed = partition, state.people, routed
        self._shuffle, self._inbox, self._out = shuffle, shuffle.inboxes[partition], out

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
