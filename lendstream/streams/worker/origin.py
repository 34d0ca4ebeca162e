"""Ties a partition's state to the very topics whose offsets it holds."""

import msgspec

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import SOURCE_TOPICS
from lendstream.store import Store
from lendstream.streams.topics import TopicLayout

ORIGIN_KEY = b"\0topic-ids"


def check_origin(store: Store, settings: KafkaSettings, layout: TopicLayout) -> None:
    """Kept in the changelog, so that a worker on an empty disk also notices a source topic created anew."""
    current = {name: layout.topics[name].id for name in SOURCE_TOPICS}
    if (stored := store.get(ORIGIN_KEY)) is None:
        store.put(ORIGIN_KEY, msgspec.json.encode(current))
        return
    for name, topic_id in msgspec.json.decode(stored, type=dict[str, str]).items():
        if current[name] != topic_id:
            raise UserError(
                f"{settings.topic(name)} was deleted and created again, so the offsets in the state no longer mean "
                "anything. Create topics under a new --prefix, and fill their state with `lendstream replay --warm`."
            )
