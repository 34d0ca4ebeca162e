"""One partition: its state, its time, and its stages. `Engine.step` calls the methods in the order they stand here."""

from collections.abc import Collection
from itertools import islice

from lendstream.engine.coverage import FIRST_EVENTS
from lendstream.engine.deployment import read_deployment
from lendstream.engine.messages import CoverageUpdate, LiveEvent
from lendstream.engine.migration import migrate
from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan
from lendstream.engine.ports import FetchResult, PartitionStatus, Record, TopicPartition
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.stages.applicants import ApplicantStage
from lendstream.engine.stages.batches import Applied, Notice, Scored
from lendstream.engine.stages.contacts import ContactStage
from lendstream.engine.stages.entities import EntityStage, entities_owed
from lendstream.engine.stages.features import FeatureStage
from lendstream.engine.stages.routing import RoutingStage
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import InputProgress, Pending
from lendstream.engine.time.merge import SET_ASIDE, Arrival, Merge
from lendstream.engine.time.watermark import START_OF_TIME, ClockDriver, Watermark
from lendstream.events.control import LIVE, SILENT, Span
from lendstream.events.topics import APPLICANTS, CONTROL, EXCHANGE, INPUT_TOPICS
from lendstream.store import Store


class Partition:
    def __init__(
        self, number: int, store: Store, shuffle: Shuffle, set_aside: Collection[tuple[str, int]], *, routed: bool
    ) -> None:
        migrate(store, number)
        self.number, self.state, self.out = number, PartitionState(store), Emitter(number)
        self._shuffle, self._inbox, self._report = shuffle, shuffle.inboxes[number], shuffle.own_reports[number]
        self._set_aside, self._progress = set_aside, self.state.progress
        self.merge = Merge(number, self._progress, self.state.coverage, set_aside, self.out)
        self._clock_driver = ClockDriver(self._progress.clock)
        self._routing = RoutingStage(number, self.state, shuffle, self.out, routed=routed)
        self.positions = {topic: source.position for topic, source in self._progress.inputs.items()}
        self._has_read_control = False
        # Whether the step in hand has changed something that no table or timer queue shows.
        self._progressed = False
        shuffle.announce_forwarding(self._progress.forwarding_until_ms)

    def deploy(self, plan: Plan, now_ms: int) -> None:
        """Builds the stages for a deployment, and notes what the state must keep from now on."""
        state, shuffle, out, new = self.state, self._shuffle, self.out, plan.recording
        if state.deployment != plan.deployment:
            if state.deployment and (old := state.deployment.recording) is not new:
                # A partition with no events of its own still keeps entities for the others.
                clock_ms = self._progress.clock.time_ms
                if clock_ms != START_OF_TIME or state.coverage.has_live_traffic:
                    state.coverage.change_recording(old, new, now_ms if clock_ms == START_OF_TIME else clock_ms)
                if any(by not in new.others or new.window_of(by) < old.window_of(by) for by in old.others):
                    state.upkeep.sweep_from = keys.ENTITY
            state.upkeep.entity_kinds = sorted({*state.upkeep.entity_kinds, *new.others})
            state.set_deployment(plan.deployment)
            self._progressed = True
        self._settings, out.bundle, out.policy = plan.settings, plan.champion.bundle.version, plan.policy_version
        self._recording = new
        self._applicants = ApplicantStage(state, plan, shuffle, out)
        self._features = FeatureStage(self.number, state, plan, shuffle, out)
        self._entities = EntityStage(self.number, state, plan, shuffle)
        self._contacts = ContactStage(state, plan, out)

    def read(self, batch: FetchResult, now_ms: int) -> None:
        """Gives input events to the merge, and other partitions' messages to the inbox."""
        inputs = self._progress.inputs
        read_to = inputs[batch.topic].read_to if batch.topic in inputs else 0
        self._progressed |= bool(batch.records) or batch.next_offset > read_to
        if batch.topic in INPUT_TOPICS:
            self._note_first_live(batch.topic, self.merge.read(batch, now_ms), read_to, now_ms)
            return
        # Whatever precedes a deployment on the control topic has been superseded by it.
        unusable: list[Record] = []
        for record in batch.records:
            if (batch.topic, record.offset) in self._set_aside:
                self.out.dead_letter(batch.topic, self.number, record, SET_ASIDE)
            elif batch.topic == EXCHANGE:
                self._shuffle.receive(self.number, record, now_ms)
            else:
                unusable = [] if read_deployment(record.value) else [*unusable, record]
        for record in unusable:
            self.out.dead_letter(CONTROL, self.number, record, "not a deployment")
        if batch.next_offset:
            inputs[batch.topic] = InputProgress(position=batch.next_offset, read_to=batch.next_offset)
        if batch.topic == EXCHANGE:
            self._shuffle.note_offsets(batch)
        else:
            self._has_read_control = batch.next_offset >= batch.stable_offset

    def route(self, now_ms: int) -> list[Arrival]:
        """Releases the events whose turn has come, forwards the misplaced ones, and returns the rest."""
        if outbox := self.state.upkeep.outbox:
            self._progressed = True
            while outbox:
                self._shuffle.send_to_owner(outbox.pop(0))
        # A pause that was sent while no worker ran must be known before any backlog is.
        if not self._has_read_control:
            self._report.routed = Watermark(START_OF_TIME, self._report.routed.replayed_ms, now_ms)
            return []
        released = self.merge.release(now_ms, self._settings.entity_timeout_ms)
        self._report.routed = self.merge.watermark(now_ms)
        return self._routing.keep_own(released, now_ms) if released else released

    def apply(self, own: list[Arrival], now_ms: int) -> Applied:
        """Applies events and timers to the applicants, and moves the clock."""
        clock, report, state = self._progress.clock, self._report, self.state
        while self._inbox.coverage:
            state.coverage.update(self._inbox.coverage.pop(), self.number)
            self._progressed = True
        arrivals = self._routing.add_forwarded(own, now_ms)
        watermark, report.applied = self._routing.watermarks(report.routed, arrivals, self._settings, now_ms)
        if state.upkeep.sweep_moves:
            # Entities are still being moved, so no partition may answer for them yet.
            report.applied = Watermark()
        report.only_owes = None if report.applied.caught_up else self._entities_owed(now_ms)
        last = next((arrival for arrival in reversed(arrivals) if arrival.mode is not SILENT), None)
        applied = self._applicants.apply(arrivals, watermark.time_ms, now_ms)
        seen_ms = clock.observe(last.time_ms, last.record.timestamp) if last else START_OF_TIME
        due_before_ms = self._clock_driver.advance(
            watermark, seen_ms, self._progress.last_mark_at_ms, now_ms, self._settings.max_lateness_ms
        )
        self.out.result.unfinished |= self._applicants.timers.end_step(applied, due_before_ms)
        report.clock_ms = clock.time_ms
        return applied

    def read_features(self, applied: Applied, now_ms: int) -> list[Pending]:
        """Returns the applications that are ready to score. The others are parked, and ask their entities."""
        return self._features.request(applied.applications, self.merge.behind, self.merge.unread - {APPLICANTS}, now_ms)

    def serve_entities(self, now_ms: int) -> None:
        """Adds events to the entities that this partition owns, and answers the queries that are due."""
        self._progressed |= self.state.upkeep.sweep_from is not None
        self.out.result.unfinished |= self._entities.run(now_ms)

    def join_features(self, now_ms: int) -> list[Pending]:
        """Returns the parked applications that have become ready to score."""
        return self._features.join(now_ms)

    def finish(self, applied: Applied, requests: list[Notice], scores: list[Scored]) -> bool:
        """Decides on contacts, and writes the state and the new positions. Returns whether anything has changed."""
        if applied.notices or applied.woken or requests or scores:
            self._contacts.run(applied, requests, scores, consents_unread=APPLICANTS in self.merge.unread)
        self._progress.forwarding_until_ms = self._inbox.forwarding_until_ms
        if has_changed := self.state.save(progressed=self._progressed):
            for topic, source in self._progress.inputs.items():
                if source.position != self.positions.get(topic):
                    self.positions[topic] = source.position
                    self.out.result.positions[TopicPartition(topic, self.number)] = source.position
        self._progressed = False
        return has_changed

    def note_gap(self, topic: str, until_ms: int) -> None:
        """Has every partition learn that input was lost here. Lost messages between partitions may be of any topic."""
        progress = self._progress
        lost = Span(progress.clock.latest_ms, until_ms)
        lost_on = None if progress.forwarding_until_ms > max(progress.clock.latest_ms, 0) else self.number
        for name in INPUT_TOPICS:
            if topic == name or (topic == EXCHANGE and (name != APPLICANTS or lost_on is None)):
                self.state.upkeep.outbox.append(CoverageUpdate(name, lost=lost, lost_on=lost_on))

    def status(self) -> PartitionStatus:
        clock_ms, held = self._progress.clock.time_ms, self.merge.held
        return PartitionStatus(
            clock_ms=None if clock_ms == START_OF_TIME else clock_ms,
            caught_up=self._report.applied.caught_up,
            replaying=self.merge.open_replay is not None,
            held=len(held),
            parked=self._progress.parked,
            oldest_held_ms=held[0].record.timestamp if held else None,
            bundle=self.out.bundle,
        )

    def _entities_owed(self, now_ms: int) -> list[int] | None:
        """The only entities that may still be sent anything for what has reached this partition, if that is known."""
        recording = self._recording
        is_known = (
            self._has_read_control
            and now_ms >= self._inbox.forwarding_until_ms
            and not self.state.upkeep.sweep_moves
            and self.merge.has_read_all({*recording.shared_topics, APPLICANTS})
        )
        return entities_owed(self.merge.held, recording) if is_known and recording.others else None

    def _note_first_live(self, topic: str, arrivals: list[Arrival], read_to: int, now_ms: int) -> None:
        """Tells every partition of a topic's first live events, from which its coverage starts."""
        if arrivals and (wanted := FIRST_EVENTS - len(self.state.coverage.topics[topic].first_live)):
            new = (arrival for arrival in arrivals if arrival.mode is LIVE and arrival.offset >= read_to)
            events = [LiveEvent(min(each.record.timestamp, now_ms), each.event.time) for each in islice(new, wanted)]
            if events:
                self._shuffle.send_to_owner(CoverageUpdate(topic, tuple(events)))
