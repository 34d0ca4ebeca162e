"""Reads a topic's committed messages, as typed objects or as JSON Lines. It needs only the base dependencies."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

import msgspec
from aiokafka import TopicPartition
from pydantic import BaseModel, ValidationError

from lendstream.config.kafka import CHANGELOG, KafkaSettings
from lendstream.errors import UserError, describe_invalid
from lendstream.events import OUTPUT_SCHEMAS
from lendstream.events.topics import BUNDLES, EXCHANGE
from lendstream.streams.follower import Message
from lendstream.streams.group_follower import GroupFollower
from lendstream.streams.reading import Reader
from lendstream.streams.topics import ALL_TOPICS, INBOX

Output = TypeVar("Output", bound=BaseModel)
# A commit takes as long as reading a thousand records.
_COMMIT_EVERY_S = 0.25
_JSON_TOPICS = [topic for topic in (*ALL_TOPICS, INBOX) if topic not in (CHANGELOG, EXCHANGE, BUNDLES)]
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class _Subscription(Reader):
    """One topic's records, from its start, its end or a group's offsets."""

    def __init__(
        self, settings: KafkaSettings, topic: str, *, from_start: bool, follow: bool, group: str | None = None
    ) -> None:
        # A member that takes five minutes over one poll's records is put out of its group.
        membership = {"kind": GroupFollower, "group": group, "from_start": from_start, "max_poll_records": 500}
        options: dict[str, Any] = membership if group else {}
        super().__init__(settings, [topic], fetch_max_wait_ms=100 if follow else 10, **options)
        self._follow = follow
        self._extents = self.extents()
        self._handled: dict[TopicPartition, int] = {}
        self._commit_due = time.monotonic()
        if not group:
            self.seek({each: extent.start if from_start else extent.stop for each, extent in self._extents.items()})

    def batches(self) -> Iterator[list[Message]]:
        """Each batch is of one partition, in order. Asking for the next one counts it as handled."""
        while self._follow:
            yield from self._noting_handled(self.poll(0.5))
            if isinstance(self.follower, GroupFollower) and time.monotonic() >= self._commit_due:
                self._handled |= self.call(self.follower.positions)
                self.commit()
        yield from self._noting_handled(self.read_until({each: span.stop for each, span in self._extents.items()}))
        self.commit()

    def note_handled(self, last: Message) -> None:
        """The group may go on after this record."""
        self._handled[TopicPartition(last.topic, last.partition)] = last.offset + 1

    def commit(self) -> None:
        if isinstance(self.follower, GroupFollower):
            self.call(self.follower.commit, self._handled)
        self._commit_due = time.monotonic() + _COMMIT_EVERY_S

    def _noting_handled(self, batches: Iterable[list[Message]]) -> Iterator[list[Message]]:
        for batch in batches:
            yield batch
            self.note_handled(batch[-1])
            if time.monotonic() >= self._commit_due:
                self.commit()


class Subscriber(Generic[Output]):
    """Iterates over one output topic. Each applicant's outputs come in the order of their publication.

    ```python
    with Subscriber(CreditScore) as scores:
        for score in scores:
            print(score.application_id, score.p_default)
    ```

    Subscribers with the same `group` share the partitions, and go on where the group left off. An output counts as
    handled once the loop moves past it or the `with` block ends without an error, so a crash or a change of members
    can repeat outputs, and loses none. Without `follow`, iteration ends where the topic ended when the subscriber was
    made.
    """

    def __init__(
        self,
        schema: type[Output],
        settings: KafkaSettings | None = None,
        *,
        topic: str | None = None,
        group: str | None = None,
        from_start: bool = True,
        follow: bool = True,
    ) -> None:
        topic = topic or next((name for name, known in OUTPUT_SCHEMAS.items() if issubclass(schema, known)), None)
        if topic is None:
            raise UserError(f"{schema.__name__} is not the schema of an output topic. Name the topic with `topic=`.")
        settings = settings or KafkaSettings.load()
        self._schema = schema
        self._subscription = _Subscription(settings, topic, from_start=from_start, follow=follow, group=group)
        self._handed_out: Message | None = None
        self._outputs = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                if self._handed_out:
                    self._subscription.note_handled(self._handed_out)
                self._subscription.commit()
        finally:
            self._subscription.close()

    def __iter__(self) -> Iterator[Output]:
        return self._outputs

    def _read(self) -> Iterator[Output]:
        parse = self._schema.__pydantic_validator__.validate_json
        for batch in self._subscription.batches():
            for record in batch:
                try:
                    output = parse(record.value or b"")
                except ValidationError as error:
                    raise UserError(
                        f"{record.topic} partition {record.partition} offset {record.offset} is not a "
                        f"{self._schema.__name__}: {describe_invalid(error)}. Only Lendstream should write there."
                    ) from None
                self._handed_out = record
                yield output


def json_lines(
    settings: KafkaSettings, topic: str, *, from_start: bool, follow: bool, group: str | None = None
) -> Iterator[bytes]:
    """A topic's messages as whole lines, many at a time. The topic may be named with its prefix or without."""
    if (name := settings.unprefixed(topic)) not in _JSON_TOPICS:
        raise UserError(f"cannot print the topic {topic!r}; expected one of {', '.join(_JSON_TOPICS)}.")
    with _Subscription(settings, name, from_start=from_start, follow=follow, group=group) as subscription:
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
