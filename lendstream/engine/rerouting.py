"""Sends a message that is on the wrong partition to its applicant's, where it rejoins the others in time order."""

import msgspec

from lendstream.engine import keys
from lendstream.engine.agenda import MOST_PER_STEP, Agenda
from lendstream.engine.arrivals import LIVE, Arrival
from lendstream.engine.context import Context
from lendstream.engine.messages import Rerouted
from lendstream.engine.people import Person
from lendstream.engine.reach import Frontier, wait_after
from lendstream.engine.table import Table, encode
from lendstream.events.decoding import event_decoder
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import APPLICATIONS
from lendstream.times import HOUR_MS, SECOND_MS

# After a misplaced message, more are expected for this long.
_EXPECTED_FOR_MS = 24 * HOUR_MS

_decode = msgspec.msgpack.Decoder(Rerouted).decode


class Rerouting:
    def __init__(self, context: Context, people: Table[Person], routed: bool) -> None:
        self._context, self._people, self._routed = context, people, routed
        self.waiting = Agenda(context.store, keys.REROUTED)

    def keep_own(self, arrivals: list[Arrival], now_ms: int) -> list[Arrival]:
        """Opens the people that this partition owns, and sends the others' events away."""
        context, exchange = self._context, self._context.exchange
        newcomers = self.open_people(arrivals)
        if self._routed or not newcomers:
            return arrivals
        # Whoever has a record here belongs here, so only newcomers are hashed.
        strangers = {
            key[1:].decode(): owner
            for key in newcomers
            if (owner := partition_of(key[1:], exchange.partition_count)) != context.partition
        }
        if not strangers:
            return arrivals
        if context.mailbox.rerouting_until_ms < now_ms + _EXPECTED_FOR_MS - HOUR_MS:
            exchange.announce_rerouting(now_ms + _EXPECTED_FOR_MS)
        own = []
        for arrival in arrivals:
            if (home := strangers.get(arrival[6].applicant_id)) is None:
                own.append(arrival)
            else:
                exchange.send(home, _as_message(arrival, now_ms))
        context.outputs.result.tally.irregular["rerouted"] += len(arrivals) - len(own)
        return own

    def open_people(self, arrivals: list[Arrival]) -> list[bytes]:
        return self._people.prefetch(
            [keys.PERSON + name.encode() for name in {arrival[6].applicant_id for arrival in arrivals}]
        )

    def merge(self, own: list[Arrival], frontier: Frontier, now_ms: int) -> list[Arrival]:
        """The events, rerouted or not, that every partition has passed. The rest wait in the state."""
        mailbox = self._context.mailbox
        messages, mailbox.rerouted = mailbox.rerouted, []
        most = 2 * len(messages) + len(own) + MOST_PER_STEP
        while len(messages) < most and (entry := self.waiting.first()):
            message = _decode(entry[2])
            if not frontier.has_passed(message.time_ms, message.mode, message.after_ms):
                break
            self.waiting.remove_first()
            messages.append(message)
        arrivals = sorted([*own, *map(_as_arrival, messages)], key=lambda arrival: arrival[:5])
        self._context.changed |= bool(arrivals)
        count, waiting_from_ms = 0, self.waiting.next_due_ms
        for arrival in arrivals:
            if arrival[0] > waiting_from_ms or not frontier.has_passed(
                arrival[0], arrival[5], _after_ms(arrival, now_ms)
            ):
                break
            count += 1
        for arrival in arrivals[count:]:
            name = "{1}\0{2}:{3}:{4}".format(*arrival).encode()
            self.waiting.add(arrival[0], name, encode(_as_message(arrival, now_ms)))
        self.open_people(arrivals[:count])
        return arrivals[:count]


def _after_ms(arrival: Arrival, now_ms: int) -> int:
    _, _, topic, _, _, mode, _, record = arrival
    if isinstance(record, Rerouted):
        return record.after_ms
    # Without a key, an application's activity may be on any partition, and only a moment older.
    if record.key is None and topic == APPLICATIONS and mode == LIVE:
        return min(record.timestamp, now_ms + SECOND_MS)
    return wait_after(mode, record.timestamp)


def _as_message(arrival: Arrival, now_ms: int) -> Rerouted:
    time_ms, _, topic, partition, offset, mode, _, record = arrival
    return Rerouted(time_ms, mode, _after_ms(arrival, now_ms), topic, partition, offset, record.timestamp, record.value)


def _as_arrival(message: Rerouted) -> Arrival:
    event = event_decoder(message.topic)(message.value)
    return event.time, event.event_id, message.topic, message.partition, message.offset, message.mode, event, message
