"""One person's stored records in readable form, for an export."""

from typing import Any

import msgspec

from lendstream.config.features import APPLICANT
from lendstream.engine import keys
from lendstream.engine.applications import Pending
from lendstream.engine.entities import Entity
from lendstream.engine.erasure import entities_touched, erased_until
from lendstream.engine.people import Journey, Person
from lendstream.engine.policy.contact import Contact
from lendstream.engine.roster import StoredRoster
from lendstream.engine.table import Table
from lendstream.features.fields import shorten
from lendstream.features.online.window_store import WindowStore
from lendstream.store import Store
from lendstream.times import NEVER

Rows = list[dict[str, Any]]
ERASURE_MARKER = "erasure marker"


def own_records(store: Store, applicant_id: str) -> tuple[dict[str, Rows], set[bytes]]:
    """What the person's own partition holds, by kind, and the keys of the other entities that they touched."""
    key, events, entities = keys.person(applicant_id), [], set()
    journeys = _all(store, keys.journey(applicant_id, ""), Journey)
    if person := Table(store, Person).get(key):
        roster = Table(store, StoredRoster).get(keys.ROSTER)
        assert roster is not None, "a partition stores its roster with its first event"
        events = WindowStore({}, APPLICANT).export(person.tape, key, store)
        entities = set(entities_touched(events, roster.recording().others))
        journeys += filter(None, [person.journey])
    until_ms = erased_until(store, applicant_id)
    records = {
        "events": events,
        "journeys": _readable(journeys),
        "contact": _readable([Table(store, Contact).get(keys.contact(applicant_id))]),
        "parked applications": _readable(_all(store, keys.parked(applicant_id, ""), Pending)),
        ERASURE_MARKER: [] if until_ms == -NEVER else [{"time": until_ms}],
    }
    return records, entities


def entity_rows(store: Store, key: bytes, applicant_id: str) -> Rows:
    """The person's own rows on a tape that they share with others."""
    by, entity = keys.split(key)[0], Table(store, Entity).get(key)
    rows = WindowStore({}, by).export(entity.tape, key, store) if entity else []
    return [{"by": by, **row} for row in rows if row["fields"][APPLICANT] == shorten(applicant_id)]


def _all(store: Store, prefix: bytes, kind: type) -> list[Any]:
    return [msgspec.msgpack.decode(value, type=kind) for _, value in store.scan(*keys.span(prefix), NEVER)]


def _readable(records: list[Any]) -> Rows:
    def plain(value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return {name: plain(each) for name, each in msgspec.structs.asdict(value).items()}
        return list(map(plain, value)) if isinstance(value, list) else None if value in (NEVER, -NEVER) else value

    return [plain(record) for record in records if record is not None]
