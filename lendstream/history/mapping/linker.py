"""The part of a mapping that depends on earlier rows: visitors, journeys, `once` and change records.

It takes events in order and never looks ahead, so an import and the live service get the same from it.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from lendstream.events import topics
from lendstream.events.inputs import MOVED, VISITOR
from lendstream.history.mapping.link_state import (
    VISITOR_MEMORY_MS,
    Alias,
    Application,
    LinkState,
    Person,
    Recent,
    Visit,
)
from lendstream.history.mapping.mapped_events import LINKS, MappedEvent, digest
from lendstream.history.mapping.schema import Mapping
from lendstream.store import Store

_MOST_VISITS = 20
_OPPOSITES = {"approved": "rejected", "rejected": "approved"}


class Linker:
    def __init__(self, mapping: Mapping, store: Store) -> None:
        self.state = LinkState(store)
        self.counts: Counter[str] = Counter()
        # Otherwise nothing is ever linked, and no action need wait.
        self._names_people = any(rows.applicant_id for rows in (*mapping.visitors, *mapping.events()))
        self._ids_are_people = not (self._names_people or any(rows.visitor_id for rows in mapping.applications))
        self._out: list[MappedEvent] = []
        self._rules: dict[str, Callable[[MappedEvent], None]] = {
            LINKS: self._take_links,
            topics.ACTIVITY: self._take_action,
            topics.APPLICATIONS: self._take_application,
            topics.OUTCOMES: self._take_outcome,
            topics.APPLICANTS: self._take_update,
        }

    def take(self, event: MappedEvent) -> list[MappedEvent]:
        """The events that this one leads to. An outcome of an unknown application comes back with no applicant."""
        self._out = []
        self._rules[event.topic](event)
        return self._out

    def erase(self, request: MappedEvent) -> list[MappedEvent]:
        """Forgets the person. Returns a request for each alias under which their events were sent."""
        state, name, requests = self.state, request.applicant_id or "", []
        person = state.read(Person, name)
        state.delete(Person, name)
        for alias in person.aliases:
            further = MappedEvent(topics.APPLICANTS, None, request.time, request.event_id, alias, erase=True)
            requests += [further] * state.read(Alias, alias).has_events
            requests += self.erase(further)
        for application_id in person.applications:
            state.delete(Application, application_id)
        state.delete(Alias, name)
        state.delete(Recent, name)
        return requests

    def _take_action(self, action: MappedEvent) -> None:
        time_ms, alias = action.time or 0, self._identify(action)
        if action.gap_ms is not None and action.application_id is None:
            visit = self._visit(action, time_ms, action.gap_ms)
            action.application_id = None if visit.has_applied else visit.journey_id
        if alias and alias.applicant_id is None and self._names_people:
            self.state.add_waiting(action.applicant_id or "", alias, action)
        self._out.append(action)

    def _visit(self, action: MappedEvent, time_ms: int, gap_ms: int) -> Visit:
        """The visit that the action belongs to: its session, or else the run with no silence over the gap."""
        visits = self.state.edit(Recent, action.applicant_id or "").visits
        for visit in reversed(visits):
            if visit.session == action.session and (visit.session or time_ms - visit.last_ms <= gap_ms):
                visit.last_ms = max(visit.last_ms, time_ms)
                return visit
        self.counts["visits"] += 1
        journey_id = f"visit:{action.applicant_id}:{action.session or time_ms}"
        visits.append(Visit(journey_id, action.session, gap_ms, time_ms, time_ms))
        del visits[:-_MOST_VISITS]
        return visits[-1]

    def _take_application(self, event: MappedEvent) -> None:
        application_id = event.application_id or ""
        known, content = self.state.edit(Application, application_id), event.content()
        # A revision stays with its application, even if the visitor has logged in since.
        event.applicant_id = event.applicant_id or known.applicant_id
        self._identify(event)
        applicant_id = event.applicant_id or ""
        if known.applicant_id != applicant_id:
            if known.applicant_id:
                known.outcomes = {}
            known.applicant_id = applicant_id
            self.state.edit(Person, applicant_id).applications.append(application_id)
            self._end_visits(event, event.time or 0)
        elif not self._is_new(event, known.content):
            return
        elif event.changed_ms is not None and (event.time or 0) <= known.time_ms:
            # The row keeps its first time, but these fields were not known then.
            event.time = max(event.changed_ms, known.time_ms)
        known.time_ms, known.content = max(known.time_ms, event.time or 0), content
        recent = self.state.edit(Recent, applicant_id)
        recent.applied_ms = max(recent.applied_ms, known.time_ms)
        self._out.append(event)

    def _end_visits(self, application: MappedEvent, time_ms: int) -> None:
        ended = []
        for visit in self.state.edit(Recent, application.applicant_id or "").visits:
            follows = time_ms - visit.last_ms <= visit.gap_ms
            fits = visit.session == application.session if visit.session and application.session else follows
            if fits and visit.first_ms <= time_ms and not visit.has_applied:
                visit.has_applied = True
                ended.append(_journey_end("submitted", application.applicant_id, visit.journey_id, time_ms))
        self.counts.update(matched_visits=len(ended), matched_applications=bool(ended))
        self._out += ended

    def _take_outcome(self, event: MappedEvent) -> None:
        application_id, outcome = event.application_id or "", event.outcome or ""
        known = self.state.read(Application, application_id)
        event.applicant_id = event.applicant_id or known.applicant_id or self._owner(application_id)
        if event.applicant_id is None and (self._ids_are_people or self.state.read(Alias, application_id).has_events):
            event.applicant_id = application_id
        if event.applicant_id and (event.once or event.changed_ms is not None):
            if not known.applicant_id and not known.outcomes:
                self.state.edit(Person, event.applicant_id).applications.append(application_id)
            if not self._is_new(event, known.outcomes.get(outcome)):
                return
            self.state.edit(Application, application_id).outcomes[outcome] = event.content()
            if not event.once and _OPPOSITES.get(outcome) in known.outcomes:
                # A decision that was reversed may be made again.
                known.outcomes[_OPPOSITES[outcome]] = ""
        self._out.append(event)

    def _take_update(self, event: MappedEvent) -> None:
        if event.changed_ms is not None and not event.erase:
            updates = self.state.edit(Person, event.applicant_id or "").updates
            kind = digest(sorted(event.consent or ()), event.time_zone is None)
            if not self._is_new(event, updates.get(kind)):
                return
            if kind in updates:
                event.time = max(event.time or 0, event.changed_ms)
            updates[kind] = event.content()
        self._out += [event, *(self.erase(event) if event.erase else ())]

    def _is_new(self, event: MappedEvent, last_content: str | None) -> bool:
        """Whether the event is neither barred by `once` nor a change record in which nothing that is mapped changed."""
        if event.once and last_content:
            self.counts["not_first"] += 1
            return False
        if event.changed_ms is not None and last_content is not None:
            if (content := event.content()) == last_content:
                self.counts["unchanged"] += 1
                return False
            # A row keeps its id through its changes, and may change back.
            event.event_id = digest(event.event_id, event.changed_ms, content)
        return True

    def _identify(self, event: MappedEvent) -> Alias | None:
        """Gives the event its applicant. If that is an alias, which stands for the person, returns its record."""
        if event.applicant_id is not None:
            self._take_links(event)
            return None
        visitor, application_id = event.visitor_id and VISITOR + event.visitor_id, event.application_id
        event.applicant_id = self._owner(visitor) or self._owner(application_id) or visitor or application_id
        if application_id:
            self._link(application_id, event)
        name = event.applicant_id or ""
        if not (name.startswith(VISITOR) or name == application_id):
            return None
        alias = self.state.edit(Alias, name)
        if not (alias.has_events or alias.applicant_id):
            self.counts["visitors"] += name.startswith(VISITOR)
        alias.has_events, alias.last_ms = True, max(alias.last_ms, event.time or 0)
        return alias

    def _owner(self, name: str | None) -> str | None:
        """The applicant to whom the alias is linked, unless it is linked to several."""
        if name is None or (alias := self.state.read(Alias, name)).is_shared:
            return None
        if alias.applicant_id and alias.applicant_id.startswith(VISITOR) and not name.startswith(VISITOR):
            return self._owner(alias.applicant_id) or alias.applicant_id
        return alias.applicant_id

    def _take_links(self, event: MappedEvent) -> None:
        if event.visitor_id:
            self._link(VISITOR + event.visitor_id, event)
        if event.application_id:
            self._link(event.application_id, event)

    def _link(self, name: str, cause: MappedEvent) -> None:
        applicant_id, earlier = cause.applicant_id or "", self.state.read(Alias, name).applicant_id
        if applicant_id in (name, earlier) or (earlier and applicant_id.startswith(VISITOR)):
            return
        alias, person = self.state.edit(Alias, name), self.state.edit(Person, applicant_id)
        if name not in person.aliases:
            person.aliases.append(name)
        if earlier and not earlier.startswith(VISITOR):
            self.counts["shared_visitors"] += name.startswith(VISITOR) and not alias.is_shared
            alias.is_shared = True
            return
        if name.startswith(VISITOR):
            self.counts["visitors"] += not alias.has_events
            self.counts["matched_visitors"] += 1
        alias.applicant_id = applicant_id
        if earlier:
            # The visitor who began this application is the applicant too.
            self._link(earlier, cause)
        if alias.has_events:
            self._move(name, applicant_id, cause.time or 0)

    def _move(self, name: str, applicant_id: str, time_ms: int) -> None:
        """Sends the alias's waiting actions again as the applicant's, who takes over its journeys."""
        former, recent = self.state.read(Recent, name), self.state.edit(Recent, applicant_id)
        # An application that was scored without an action must not see it in training.
        since_ms = max(recent.applied_ms, time_ms - VISITOR_MEMORY_MS)
        journeys: dict[str, None] = {}
        for action in self.state.take_waiting(name):
            if (action.time or 0) >= since_ms:
                journey_id = action.application_id if (action.time or 0) > former.applied_ms else None
                event_id = f"{MOVED}{action.event_id}"
                self._out.append(
                    replace(action, event_id=event_id, applicant_id=applicant_id, application_id=journey_id)
                )
                journeys |= {journey_id: None} if journey_id else {}
                self.counts["moved"] += 1
        self._out += [_journey_end("identified", name, journey_id, time_ms) for journey_id in journeys]
        recent.visits = sorted([*recent.visits, *former.visits], key=lambda visit: visit.last_ms)[-_MOST_VISITS:]
        self.state.delete(Recent, name)


def _journey_end(outcome: str, applicant_id: str | None, journey_id: str, time_ms: int) -> MappedEvent:
    event_id = digest(outcome, journey_id, time_ms)
    return MappedEvent(topics.OUTCOMES, None, time_ms, event_id, applicant_id, journey_id, outcome=outcome)
