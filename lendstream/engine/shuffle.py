"""Carries messages between partitions: in memory within one engine, and otherwise through the exchange topic.

Watermarks travel the same way, behind the messages that they vouch for. They are sent when a partition falls behind,
moves on while behind, or catches up, and as heartbeats while some partition is asking. An idle cluster sends nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec

from lendstream.engine.messages import Answer, CoverageUpdate, EntityRow, Forget, Forwarded, Message, Query, Report
from lendstream.engine.migration import released_messages
from lendstream.engine.ports import FetchResult, Record, StepResult, TopicPartition
from lendstream.engine.state import keys
from lendstream.engine.state.records import STATE_FORMAT
from lendstream.engine.state.table import encode
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.errors import check_format
from lendstream.events.partitioning import partition_of
from lendstream.events.topics import EXCHANGE
from lendstream.times import NEVER, SECOND_MS

HEARTBEAT_MS = 500
# Heartbeats go on for this long after they were last asked for.
_HEARTBEATS_FOR_MS = SECOND_MS
_RECORD_BYTES = 500_000
_FOR_ENTITIES = (EntityRow, Query, Forget)

_decode_record = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw]).decode
_decode_messages = msgspec.msgpack.Decoder(list[Message]).decode


class Inbox:
    """What one partition has been sent. Its stages empty the lists in the same step."""

    def __init__(self, partition_count: int) -> None:
        self.forwarded: list[Forwarded] = []
        self.for_entities: list[EntityRow | Query | Forget] = []
        self.answers: list[Answer] = []
        self.coverage: list[CoverageUpdate] = []
        # The latest from each partition. They are not stored: after a restart, the engine asks for new ones.
        self.reports = [Report(partition) for partition in range(partition_count)]
        self.forwarding_until_ms = 0
        self.caught_up = False
        # Where the exchange topic ended at start-up. The former owners of this engine's partitions wrote before that.
        self.handover_offset: int | None = NEVER

    def accept(self, message: Message) -> None:
        if isinstance(message, _FOR_ENTITIES):
            self.for_entities.append(message)
        elif isinstance(message, Answer):
            self.answers.append(message)
        elif isinstance(message, Report):
            self.reports[message.partition] = message
            self.forwarding_until_ms = max(self.forwarding_until_ms, message.forwarding_until_ms)
        elif isinstance(message, Forwarded):
            self.forwarded.append(message)
        else:
            self.coverage.append(message)


class Shuffle:
    def __init__(self, partitions: Collection[int], partition_count: int) -> None:
        self.partition_count = partition_count
        self.inboxes = {partition: Inbox(partition_count) for partition in partitions}
        # Each partition updates its own in place, so this engine's other partitions see it at once.
        self.own_reports = {partition: Report(partition) for partition in partitions}
        self._remote = [partition for partition in range(partition_count) if partition not in self.inboxes]
        self._outgoing: defaultdict[int, list[bytes]] = defaultdict(list)
        self._reported: object = None
        self._reported_at_ms = self._reported_as_of_ms = START_OF_TIME
        self._wants_reports = True
        self._has_sent = False
        # Wall times: until when this engine asks for heartbeats, and until when any engine does.
        self._asking_until_ms = self._beating_until_ms = START_OF_TIME

    def send(self, partition: int, message: Message) -> None:
        self._has_sent = True
        if inbox := self.inboxes.get(partition):
            inbox.accept(message)
        else:
            self._outgoing[partition].append(encode(message))

    def send_to_owner(self, message: Message) -> None:
        """Sends a message to the partition of the entity or the applicant that it concerns, or else to all."""
        if isinstance(message, _FOR_ENTITIES):
            self.send(keys.owner(message.entity, self.partition_count), message)
        elif isinstance(message, Forwarded):
            self.send(partition_of(message.applicant_id.encode(), self.partition_count), message)
        else:
            for partition in range(self.partition_count):
                self.send(partition, message)

    def ask_for_reports(self) -> None:
        """Has every engine, this one too, send fresh watermarks for a while."""
        self._wants_reports = True

    def announce_forwarding(self, until_ms: int) -> None:
        for partition, inbox in self.inboxes.items():
            inbox.forwarding_until_ms = max(inbox.forwarding_until_ms, until_ms)
            self.own_reports[partition].forwarding_until_ms = inbox.forwarding_until_ms

    def receive(self, partition: int, record: Record, now_ms: int) -> None:
        found, body = _decode_record(record.value or b"")
        check_format("a message from another worker", found, STATE_FORMAT)
        if found < STATE_FORMAT:
            for message in released_messages(body):
                self.send_to_owner(message)
            return
        for message in _decode_messages(body):
            self.inboxes[partition].accept(message)
            if isinstance(message, Report) and message.wants_reply:
                self._beating_until_ms = now_ms + _HEARTBEATS_FOR_MS

    def note_offsets(self, batch: FetchResult) -> None:
        """A partition trusts this engine's own reports only once it has read all that their former owners sent."""
        inbox = self.inboxes[batch.partition]
        inbox.caught_up = batch.next_offset >= batch.stable_offset
        if inbox.handover_offset is not None:
            inbox.handover_offset = min(inbox.handover_offset, batch.end_offset)
            if batch.next_offset >= inbox.handover_offset:
                inbox.handover_offset = None
                for report in self.own_reports.values():
                    inbox.reports[report.partition] = report

    def flush(self, result: StepResult, now_ms: int) -> bool:
        """Adds the step's messages for other engines to its result. Returns whether it sent any but reports."""
        if self._remote:
            self._report(now_ms)
        for partition, messages in self._outgoing.items():
            result.outputs[TopicPartition(EXCHANGE, partition)] += [(None, record) for record in _pack(messages)]
        self._outgoing.clear()
        has_sent, self._has_sent = self._has_sent, False
        return has_sent

    def _report(self, now_ms: int) -> None:
        if self._wants_reports:
            self._wants_reports = False
            self._asking_until_ms = self._beating_until_ms = now_ms + _HEARTBEATS_FOR_MS
        reports = self.own_reports.values()
        content = [
            (watermark.time_ms, watermark.replayed_ms, report.forwarding_until_ms, report.only_owes)
            for report in reports
            for watermark in (report.routed, report.applied)
        ]
        # While events are being forwarded, a report is only as fresh as those that it rests on.
        as_of_ms = min([report.applied.as_of_ms for report in reports])
        is_heartbeat = now_ms < self._beating_until_ms and (
            abs(now_ms - self._reported_at_ms) >= HEARTBEAT_MS or as_of_ms - self._reported_as_of_ms >= HEARTBEAT_MS
        )
        if content != self._reported or is_heartbeat:
            self._reported, self._reported_at_ms, self._reported_as_of_ms = content, now_ms, as_of_ms
            for report in reports:
                report.wants_reply = now_ms < self._asking_until_ms
            messages = [encode(report) for report in reports]
            for partition in self._remote:
                self._outgoing[partition] += messages


def _pack(messages: list[bytes]) -> Iterator[bytes]:
    batch: list[msgspec.Raw] = []
    size = 0
    for message in messages:
        if batch and size + len(message) > _RECORD_BYTES:
            yield encode((STATE_FORMAT, batch))
            batch, size = [], 0
        batch.append(msgspec.Raw(message))
        size += len(message)
    yield encode((STATE_FORMAT, batch))
