"""A topic's messages as JSON Lines."""

from collections.abc import Iterator
from contextlib import closing

import msgspec

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.errors import UserError
from lendstream.events.topics import BUNDLES, EXCHANGE
from lendstream.streams.reading import Message
from lendstream.streams.subscriber import Subscription
from lendstream.streams.topics import ALL_TOPICS

_JSON_TOPICS = [topic for topic in ALL_TOPICS if topic not in (CHANGELOG, EXCHANGE, BUNDLES)]
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def json_lines(settings: KafkaSettings, topic: str, *, from_start: bool, follow: bool) -> Iterator[bytes]:
    """Whole lines, many at a time. The topic may be named with its prefix or without."""
    name = topic.removeprefix(settings.topic(""))
    if name not in _JSON_TOPICS:
        raise UserError(f"cannot print the topic {topic!r}; expected one of {', '.join(_JSON_TOPICS)}.")
    with closing(Subscription(settings, name, from_start=from_start, follow=follow)) as subscription:
        for batch in subscription.batches():
            yield b"\n".join(map(_line, batch)) + b"\n"


def _line(record: Message) -> bytes:
    """What a producer sent to an input topic may span lines, or not be JSON at all: that is shown as a JSON string."""
    message = record.value or b""
    try:
        _check_json(message)
    except (ValueError, RecursionError):
        return msgspec.json.encode(message.decode(errors="replace"))
    return message.replace(b"\n", b"").replace(b"\r", b"")
