"""All that one partition stores, as tables, timer queues and single records."""

import msgspec

from lendstream.engine.coverage import Coverage, StoredCoverage
from lendstream.engine.deployment import Deployment
from lendstream.engine.policy.contact import Contact
from lendstream.engine.state import keys
from lendstream.engine.state.records import Entity, Journey, Pending, Person, Progress, Submission, Upkeep
from lendstream.engine.state.table import Cell, Table, encode
from lendstream.engine.time.timers import TimerQueue
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.store import Store

# Someone who is filling in a form sends many events in a row.
_PEOPLE_KEPT_DECODED = 1000


class PartitionState:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.people = Table(store, Person, keep=_PEOPLE_KEPT_DECODED)
        self.journeys = Table(store, Journey)
        self.submissions = Table(store, Submission)
        self.contacts = Table(store, Contact)
        self.entities = Table(store, Entity)
        self.parked = Table(store, Pending)
        # These follow the partition's own clock. Each is named by the key of the record that it wakes.
        self.timers = TimerQueue(store, keys.TIMERS)
        # These two follow the slowest partition, since any partition may still send an entity an event or a query.
        self.entity_requests = TimerQueue(store, keys.ENTITY_REQUESTS)
        self.entity_expiry = TimerQueue(store, keys.ENTITY_EXPIRY)
        progress = Cell(store, keys.PROGRESS, Progress)
        coverage = Cell(store, keys.COVERAGE, StoredCoverage)
        upkeep = Cell(store, keys.UPKEEP, Upkeep)
        self.progress, self.coverage, self.upkeep = progress.value, Coverage(coverage.value), upkeep.value
        stored = store.get(keys.DEPLOYMENT)
        self.deployment = None if stored is None else msgspec.msgpack.decode(stored, type=Deployment)
        self._cells = progress, coverage, upkeep
        self._tables = self.people, self.journeys, self.submissions, self.contacts, self.entities, self.parked
        self._queues = self.timers, self.entity_requests, self.entity_expiry

    def set_deployment(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.store.put(keys.DEPLOYMENT, encode(deployment))

    def erased_until(self, applicant_id: str) -> int:
        """The time up to which the person's events have been erased, and are refused."""
        stored = self.store.get(keys.erased(applicant_id, self.upkeep.salt))
        return START_OF_TIME if stored is None else msgspec.msgpack.decode(stored, type=int)

    def bar_until(self, applicant_id: str, time_ms: int) -> None:
        self.store.put(keys.erased(applicant_id, self.upkeep.salt), encode(time_ms))

    def save(self, *, progressed: bool) -> bool:
        """Writes what the step changed, and returns whether there was any.

        An idle clock moves in every step, so the single records are written only along with some other change.
        """
        changed = [part.save() for part in (*self._tables, *self._queues)]
        if not (progressed or any(changed)):
            return False
        for cell in self._cells:
            cell.save()
        return True
