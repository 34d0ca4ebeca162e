"""Ties a partition's state to the very topics that it was built on."""

import msgspec

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import SOURCE_TOPICS
from lendstream.store import Store
from lendstream.streams.topics import TopicLayout

ORIGIN_KEY = b"\0origin"
START_AFRESH = "Create topics under a new --prefix, and fill their state with `lendstream replay --warm`."


class _Origin(msgspec.Struct):
    partition_count: int
    topic_ids: dict[str, str]


def check_origin(store: Store, settings: KafkaSettings, layout: TopicLayout) -> None:
    """The record is part of the state, so a worker on an empty disk finds it too."""
    current = _Origin(layout.partition_count, {name: layout.topic_ids[name] for name in SOURCE_TOPICS})
    if (stored := store.get(ORIGIN_KEY)) is None:
        store.put(ORIGIN_KEY, msgspec.json.encode(current))
        return
    origin = msgspec.json.decode(stored, type=_Origin)
    if origin.partition_count != current.partition_count:
        raise UserError(
            f"the topics have {current.partition_count} partitions, but the state was built on "
            f"{origin.partition_count}, so applicants would be parted from their history. {START_AFRESH}"
        )
    for name, topic_id in current.topic_ids.items():
        if origin.topic_ids.get(name, topic_id) != topic_id:
            raise UserError(
                f"{settings.topic(name)} was deleted and created again, so the state's offsets no longer fit it. "
                f"{START_AFRESH}"
            )
