"""Takes one partition through the stages of a step."""

from dataclasses import dataclass

import msgspec

from lendstream.engine import keys
from lendstream.engine.applicants import Applicants
from lendstream.engine.arrivals import Arrival
from lendstream.engine.clock import Clock
from lendstream.engine.context import Context
from lendstream.engine.coverage import note_first_live
from lendstream.engine.entities import Entities
from lendstream.engine.merge import SET_ASIDE, Merge
from lendstream.engine.ports import FetchResult, Record
from lendstream.engine.progress import LaneProgress
from lendstream.engine.rerouting import Rerouting
from lendstream.engine.table import encode
from lendstream.errors import UserError
from lendstream.events.control import Command
from lendstream.events.topics import CONTROL, EXCHANGE
from lendstream.times import NEVER

_decode_command = msgspec.json.Decoder(Command).decode


@dataclass(frozen=True, slots=True)
class PartitionStatus:
    clock_ms: int | None
    caught_up: bool
    replaying: bool
    held: int
    parked: int
    # The Kafka timestamp of the earliest event that the merge holds back.
    oldest_held_ms: int | None
    bundle: str


class Partition:
    def __init__(self, context: Context, set_aside: set[tuple[str, int]], routed: bool) -> None:
        self.context, self._set_aside = context, set_aside
        self.merge = Merge(context.partition, context.progress, set_aside, context.outputs.dead_letter)
        self.applicants = Applicants(context)
        self.entities = Entities(context)
        self._rerouting = Rerouting(context, self.applicants.people, routed)
        self._clock = Clock(context.progress, context.config.engine.max_lateness_ms)
        self._report = context.exchange.own_reports[context.partition]
        self._arrivals: list[Arrival] = []
        self._commands_caught_up = False
        self.positions = {topic: lane.position for topic, lane in context.progress.lanes.items()}
        context.exchange.announce_rerouting(context.progress.rerouting_until_ms)

    def read(self, fetched: FetchResult, now_ms: int) -> None:
        context, lanes = self.context, self.context.progress.lanes
        read_to = lanes[fetched.topic].read_to if fetched.topic in lanes else 0
        context.changed |= bool(fetched.records) or fetched.next_offset > read_to
        if fetched.topic not in (CONTROL, EXCHANGE):
            self.merge.read(fetched, now_ms)
            return
        for record in fetched.records:
            if (fetched.topic, record.offset) in self._set_aside:
                context.outputs.dead_letter(fetched.topic, context.partition, record, SET_ASIDE)
            elif fetched.topic == CONTROL:
                self._obey(record)
            else:
                context.mailbox.read(record)
        if fetched.next_offset:
            lanes[fetched.topic] = LaneProgress(position=fetched.next_offset, read_to=fetched.next_offset)
        if fetched.topic == EXCHANGE:
            context.mailbox.note_offsets(fetched, context.exchange.own_reports.values())
        else:
            self._commands_caught_up = fetched.next_offset >= fetched.stable_offset

    def route(self, now_ms: int) -> None:
        # A pause that was sent while no worker ran must be known before any backlog is.
        if not self._commands_caught_up:
            self._report.routed.caught_up_at_ms = -NEVER
            return
        context, merge, reach = self.context, self.merge, self._report.routed
        if released := merge.release(now_ms):
            context.changed = True
            self._arrivals = self._rerouting.keep_own(released, now_ms)
        reach.replayed_until_ms = max(reach.replayed_until_ms, min(merge.bound_ms, context.progress.last_mark_ms))
        reach.caught_up_at_ms = now_ms if merge.bound_ms == NEVER else -NEVER
        reach.until_ms = context.progress.clock_ms if merge.bound_ms == NEVER else merge.bound_ms

    def apply(self, now_ms: int) -> None:
        context, progress, routed, applied = (
            self.context,
            self.context.progress,
            self._report.routed,
            self._report.applied,
        )
        arrivals, self._arrivals = self._arrivals, []
        bound_ms = self.merge.bound_ms if self._commands_caught_up else -NEVER
        replayed_until_ms, waiting = routed.replayed_until_ms, self._rerouting.waiting
        if now_ms < context.mailbox.rerouting_until_ms or context.mailbox.rerouted or waiting.next_due_ms != NEVER:
            frontier = context.mailbox.routed(now_ms)
            arrivals = self._rerouting.merge(arrivals, frontier, now_ms)
            bound_ms = min(bound_ms, frontier.until_ms, waiting.next_due_ms)
            replayed_until_ms = min(frontier.replayed_until_ms, waiting.next_due_ms)
        last = arrivals[-1] if arrivals else None
        if arrivals:
            if not progress.has_live_events:
                note_first_live(progress, arrivals, context.config.engine.max_lateness_ms)
            self.applicants.apply(arrivals)
        until_ms = self._clock.advance(last, bound_ms, replayed_until_ms, now_ms)
        self.applicants.timers.ring_last(until_ms)
        self.applicants.applications.read_features(now_ms)
        applied.replayed_until_ms = progress.replayed_until_ms
        applied.caught_up_at_ms = now_ms if bound_ms == NEVER else -NEVER
        applied.until_ms = progress.clock_ms if bound_ms == NEVER else bound_ms

    def finish(self) -> None:
        context, applicants = self.context, self.applicants
        until_ms = applicants.timers.take_rung_until_ms()
        if not context.changed:
            return
        applicants.contacts.run(until_ms)
        for part in applicants, self.entities, self._rerouting.waiting, context.roster:
            part.save()
        context.progress.rerouting_until_ms = context.mailbox.rerouting_until_ms
        context.store.put(keys.PROGRESS, encode(context.progress))
        for topic, lane in context.progress.lanes.items():
            if lane.position != self.positions.get(topic):
                self.positions[topic] = context.outputs.result.positions[topic, context.partition] = lane.position
        context.changed = False

    def status(self) -> PartitionStatus:
        progress, held = self.context.progress, self.merge.held
        return PartitionStatus(
            clock_ms=None if progress.clock_ms == -NEVER else progress.clock_ms,
            caught_up=self._report.applied.caught_up_at_ms != -NEVER,
            replaying=bool(self.merge.open_replays()),
            held=len(held),
            parked=progress.parked,
            oldest_held_ms=held[0][7].timestamp if held else None,
            bundle=self.context.roster.plan.bundle.version,
        )

    def _obey(self, record: Record) -> None:
        context = self.context
        try:
            command = _decode_command(record.value or b"")
        except (ValueError, RecursionError) as error:
            context.outputs.dead_letter(CONTROL, context.partition, record, f"not a command: {error}")
            return
        try:
            context.roster.obey(command, context.progress.clock_ms)
        except UserError as error:
            context.outputs.dead_letter(CONTROL, context.partition, record, f"refused: {error}")
