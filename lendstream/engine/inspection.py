"""One person's stored records in readable form, for an export."""

from collections.abc import Iterable
from typing import Any

import msgspec

from lendstream.config.features import APPLICANT
from lendstream.engine.migration import migrate, released_entity_key
from lendstream.engine.stages.entities import entities_touched
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.state.records import Entity
from lendstream.engine.state.table import Table
from lendstream.engine.time.watermark import END_OF_TIME, START_OF_TIME
from lendstream.features.fields import shorten
from lendstream.features.online.window_store import WindowStore
from lendstream.store import Store

Rows = list[dict[str, Any]]
ERASURE_MARKER = "erasure marker"


def own_records(store: Store, applicant_id: str) -> tuple[dict[str, Rows], set[bytes]]:
    """What the person's own partition holds, by kind, and the keys of the other entities that they touched.

    `store` must be a copy, since an older format is migrated in it.
    """
    migrate(store, 0)
    state, key = PartitionState(store), keys.person(applicant_id)
    person = state.people.get(key)
    events = WindowStore({}, APPLICANT).export(person.windows, key, store) if person else []
    journeys = [*state.journeys.under(keys.journey(applicant_id, "")).values(), person and person.journey]
    submissions = state.submissions.under(keys.submission(applicant_id, ""))
    until_ms = state.erased_until(applicant_id)
    records = {
        "events": events,
        "journeys": _readable(journeys),
        "submissions": [
            {"application_id": keys.split(key).rest.decode(), **_plain(each)} for key, each in submissions.items()
        ],
        "contact": _readable([state.contacts.get(keys.contact(applicant_id))]),
        "parked applications": _readable(state.parked.under(keys.parked(applicant_id, "")).values()),
        ERASURE_MARKER: [] if until_ms == START_OF_TIME else [{"time": until_ms}],
    }
    kinds = state.upkeep.entity_kinds
    unmoved = {released_entity_key(by, row["fields"].get(by)) for row in events for by in kinds}
    return records, {*entities_touched(events, kinds), *filter(None, unmoved)}


def entity_rows(store: Store, key: bytes, applicant_id: str) -> Rows:
    """The person's own events in the windows of an entity that they share with others."""
    by, entity = keys.split(key).first, Table(store, Entity).get(key)
    rows = WindowStore({}, by).export(entity.windows, key, store) if entity else []
    return [{"by": by, **row} for row in rows if row["fields"][APPLICANT] == shorten(applicant_id)]


def _readable(records: Iterable[Any]) -> Rows:
    return [_plain(record) for record in records if record is not None]


def _plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if value in (START_OF_TIME, END_OF_TIME) else value
