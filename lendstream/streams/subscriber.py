"""Reads Lendstream's committed outputs as typed objects. It needs only the base dependencies."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from kafka.errors import CommitFailedError, RebalanceInProgressError
from pydantic import BaseModel, ValidationError

from lendstream.config.kafka import KafkaSettings
from lendstream.errors import UserError, describe_invalid
from lendstream.events import OUTPUT_SCHEMAS
from lendstream.streams.connecting import explained
from lendstream.streams.reading import Message, Reader

Output = TypeVar("Output", bound=BaseModel)
# A commit takes as long as reading a thousand records.
_COMMIT_EVERY_S = 0.25


class Subscription(ConsumerRebalanceListener):  # type: ignore[misc]
    """One topic's committed records, as they are."""

    def __init__(
        self, settings: KafkaSettings, topic: str, *, from_start: bool, follow: bool, group: str | None = None
    ) -> None:
        self._settings = settings
        self._follow = follow
        options: dict[str, object] = {"auto_offset_reset": "earliest" if from_start else "latest"}
        if follow:
            options["fetch_max_wait_ms"] = 100
        if group:
            # A member that takes five minutes over one poll's records is put out of its group.
            options |= {"group_id": group, "max_poll_records": 500, "session_timeout_ms": 10_000}
        self._reader = Reader(settings, [topic], **options)
        self._consumer = self._reader.consumer
        self._extents = self._reader.extents()
        self._assigned = not group
        self._handled: dict[TopicPartition, OffsetAndMetadata] = {}
        self._commit_due = time.monotonic()
        if not group:
            self._consumer.assign(self._reader.partitions)
            for partition, extent in self._extents.items():
                self._consumer.seek(partition, extent.start if from_start else extent.stop)
        else:
            self._consumer.subscribe([settings.topic(topic)], listener=self)

    def on_partitions_assigned(self, assigned: Any) -> None:
        self._assigned = True
        # A commit for a partition that has gone could move its new reader back.
        self._handled = {partition: position for partition, position in self._handled.items() if partition in assigned}

    def on_partitions_revoked(self, revoked: Any) -> None:
        """The client cannot commit from here. Most partitions come back, and the new reader of another repeats."""

    def batches(self) -> Iterator[list[Message]]:
        """Each batch is of one partition, in order."""
        with explained(self._settings):
            while self._follow or not self._assigned:
                yield from self._consumer.poll(timeout_ms=500).values()
                self._commit_if_due()
        yield from self._reader.read_until({partition: extent.stop for partition, extent in self._extents.items()})

    def note_handled(self, last: Message) -> None:
        """The group may go on after this record."""
        self._handled[TopicPartition(last.topic, last.partition)] = OffsetAndMetadata(last.offset + 1, "", -1)
        self._commit_if_due()

    def commit(self) -> None:
        if self._handled:
            # Refused during a rebalance, and then tried again for the partitions that come back.
            with explained(self._settings), suppress(CommitFailedError, RebalanceInProgressError):
                self._consumer.commit(self._handled, timeout_ms=30_000)
                self._handled = {}
            self._commit_due = time.monotonic() + _COMMIT_EVERY_S

    def _commit_if_due(self) -> None:
        if time.monotonic() >= self._commit_due:
            self.commit()

    def close(self) -> None:
        self._reader.close()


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
        self._commits = bool(group)
        self._subscription = Subscription(settings, topic, from_start=from_start, follow=follow, group=group)
        self._handed_out: Message | None = None
        self._outputs = self._read()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._note_handled()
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
            self._note_handled()
        self._subscription.commit()

    def _note_handled(self) -> None:
        if self._commits and self._handed_out:
            self._subscription.note_handled(self._handed_out)
            self._handed_out = None
