"""The parts of erasing a person that reach beyond their own record."""

from collections.abc import Collection
from typing import Any

import msgspec

from lendstream.engine import keys
from lendstream.engine.arrivals import Arrival
from lendstream.engine.context import Context
from lendstream.engine.messages import Forget
from lendstream.engine.reach import wait_after
from lendstream.features.fields import entity_key
from lendstream.features.online.window_store import WindowState
from lendstream.store import Store
from lendstream.times import NEVER


def erased_until(store: Store, applicant_id: str) -> int:
    stored = store.get(keys.erased(applicant_id))
    return -NEVER if stored is None else msgspec.msgpack.decode(stored, type=int)


def entities_touched(own_rows: list[dict[str, Any]], entities: Collection[str]) -> dict[bytes, int]:
    """The keys of the other entities that hold an applicant's rows, each with the time of the latest."""
    return {
        keys.entity(by, value): row["time"]
        for row in own_rows
        for by in entities
        if (value := entity_key(row["fields"].get(by))) is not None
    }


def erase_elsewhere(context: Context, arrival: Arrival, key: bytes, tape: WindowState) -> None:
    time_ms, event_id, _, _, _, mode, event, record = arrival
    recording, after_ms = context.roster.recording, wait_after(mode, record.timestamp)
    for entity, latest_ms in entities_touched(recording.own.export(tape, key, context.store), recording.others).items():
        context.exchange.send_to_owner(
            Forget(entity, max(time_ms, latest_ms), mode, after_ms, event.applicant_id, event_id)
        )
