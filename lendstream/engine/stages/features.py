"""The feature stage: gathers each application's features, from its applicant's windows and from other entities.

An application that must wait for answers is parked in the state, and holds nothing else up.
"""

from collections.abc import Mapping, Set

from lendstream.config.features import APPLICANT
from lendstream.engine.messages import Query
from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan
from lendstream.engine.shuffle import Shuffle
from lendstream.engine.stages.batches import Viewed
from lendstream.engine.stages.entities import entity_named, newer_than, own_events
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Pending
from lendstream.engine.time.timers import NO_TIMER
from lendstream.events.control import LIVE
from lendstream.events.topics import ACTIVITY, APPLICATIONS
from lendstream.features.online.window_store import WindowState


def view_of(pending: Pending, state: PartitionState, plan: Plan) -> Viewed:
    """Takes what the applicant's windows hold now, before later events or an erasure can change them."""
    key = keys.person(pending.applicant_id)
    windows = person.windows if (person := state.people.get(key)) else WindowState()
    return Viewed(pending, plan.own_windows.view(windows, key, state.store, pending.time_ms, own_events(pending)))


class FeatureStage:
    def __init__(self, partition: int, state: PartitionState, plan: Plan, shuffle: Shuffle, out: Emitter) -> None:
        self._partition, self._state, self._plan = partition, state, plan
        self._shuffle, self._inbox, self._out = shuffle, shuffle.inboxes[partition], out
        # By key, when each parked live application stops waiting.
        self._deadlines_ms: dict[bytes, int] = {}
        # Applications that were parked under other features, and must ask again.
        self._outdated: list[Viewed] = []
        for key, pending in state.parked.under(keys.PARKED).items() if state.progress.parked else ():
            if pending.plan != plan.key:
                self._unpark(key)
                self._outdated.append(view_of(pending, state, plan))
            elif pending.deadline_ms != NO_TIMER:
                self._deadlines_ms[key] = pending.deadline_ms

    def request(
        self, applications: list[Viewed], behind: Mapping[str, int], unread_topics: Set[str], now_ms: int
    ) -> list[Pending]:
        """Reads the applicants' own windows and asks other entities. Returns the applications that need no answer.

        `behind` and `unread_topics` are the merge's.
        """
        if self._outdated:
            applications, self._outdated = self._outdated + applications, []
        ready: list[Pending] = []
        if not applications:
            return ready
        plan = self._plan
        all_values = plan.own_windows.read([application.view for application in applications])
        for (pending, _), values in zip(applications, all_values, strict=True):
            pending.plan, pending.values = plan.key, dict.fromkeys(plan.features) | values
            overtaken = self._overtaken(pending, behind)
            # While this partition is blocked, no entity would answer, so nothing can be read again either.
            lacking = {*unread_topics, *overtaken} if unread_topics else ()
            entities = self._entities_of(pending, bool(overtaken) and not lacking, now_ms)
            pending.unanswered = list(entities)
            pending.incomplete = [
                name
                for name, feature in (plan.features.items() if lacking or pending.has_unknown_past else ())
                if feature.on in lacking or (pending.has_unknown_past and feature.on != ACTIVITY)
            ]
            pending.incomplete += values.doubtful
            if entities and not lacking:
                self._park(pending, entities, bool(overtaken), now_ms)
            else:
                ready.append(self._completed(pending))
        return ready

    def join(self, now_ms: int) -> list[Pending]:
        """Takes in the answers. Returns the applications that now have all of theirs, or have waited long enough."""
        ready, parked = [], self._state.parked
        for answer in self._inbox.answers:
            pending = parked.get(answer.parked)
            if pending is not None and pending.plan == answer.plan and answer.by in pending.unanswered:
                pending.values.update(answer.values)
                pending.incomplete += answer.incomplete
                pending.unanswered.remove(answer.by)
                if not pending.unanswered:
                    self._unpark(answer.parked)
                    ready.append(self._completed(pending))
        self._inbox.answers.clear()
        # An answer may be among the records that this partition has yet to read.
        if self._deadlines_ms and self._inbox.caught_up:
            for key in [key for key, deadline_ms in self._deadlines_ms.items() if deadline_ms < now_ms]:
                if pending := parked.get(key):
                    self._out.count("timed_out")
                    self._unpark(key)
                    ready.append(self._completed(pending))
        return ready

    def _entities_of(self, pending: Pending, is_early: bool, now_ms: int) -> dict[str, bytes]:
        """The keys of the entities to ask, by kind."""
        codes = self._plan.missing_codes.get(APPLICATIONS)
        attributes = codes.drop(pending.attributes) if codes else pending.attributes
        entities = {
            by: entity for by in self._plan.features_by if by != APPLICANT and (entity := entity_named(attributes, by))
        }
        may_lack_own = now_ms < self._inbox.forwarding_until_ms or is_early
        if may_lack_own and self._plan.features_by[APPLICANT]:
            # The applicant's own events may be unread, or on their way from another partition, so they are read again.
            entities[APPLICANT] = keys.person(pending.applicant_id)
        return entities

    def _overtaken(self, pending: Pending, behind: Mapping[str, int]) -> list[str]:
        """The topics with unread events that may have arrived before it. A slow clock has it released ahead of them."""
        is_old_data = pending.arrived_ms - pending.time_ms > self._plan.settings.max_lateness_ms
        if pending.mode is not LIVE or is_old_data:
            return []
        return [topic for topic, read_to_ms in behind.items() if read_to_ms < pending.arrived_ms]

    def _park(self, pending: Pending, entities: dict[str, bytes], is_early: bool, now_ms: int) -> None:
        key, timeout_ms = keys.parked(pending.applicant_id, pending.event_id), self._plan.settings.entity_timeout_ms
        if pending.mode is LIVE and now_ms - pending.arrived_ms < timeout_ms:
            pending.deadline_ms = now_ms + timeout_ms
        if pending.deadline_ms != NO_TIMER:
            self._deadlines_ms[key] = pending.deadline_ms
        self._state.parked.put(key, pending)
        self._state.progress.parked += 1
        # Without a key, an application's activity may be on any partition, and only a moment older.
        awaits_own = (pending.keyless and pending.mode is LIVE) or is_early
        fresh_from_ms = pending.arrived_ms if awaits_own else newer_than(pending.mode, pending.arrived_ms, now_ms)
        for by, entity in entities.items():
            query = Query(
                entity,
                pending.time_ms,
                pending.mode,
                fresh_from_ms,
                pending.applicant_id,
                pending.event_id,
                definitions=self._plan.definitions_by[by],
                plan=pending.plan,
                reply_to=self._partition,
                application_id=pending.application_id,
                own_since_ms=pending.own_since_ms,
            )
            if by == APPLICANT:
                self._shuffle.send(self._partition, query)
            else:
                self._shuffle.send_to_owner(query)
        self._shuffle.ask_for_reports()

    def _unpark(self, key: bytes) -> None:
        self._state.parked.delete(key)
        self._state.progress.parked -= 1
        self._deadlines_ms.pop(key, None)

    def _completed(self, pending: Pending) -> Pending:
        """Adds the features that were not answered, or that this partition's state does not cover, as incomplete."""
        for by in pending.unanswered:
            pending.incomplete += self._plan.features_by[by]
        pending.incomplete += self._state.coverage.incomplete(self._plan.features, pending.time_ms)
        return pending
