"""Carries messages between partitions: in memory within one engine, and otherwise through the exchange topic."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import msgspec

from lendstream.engine import keys
from lendstream.engine.messages import Answer, EntityRow, Forget, Message, Query, Reach, Report, Rerouted
from lendstream.engine.ports import FetchResult, Record, StepResult
from lendstream.engine.progress import STATE_FORMAT
from lendstream.engine.reach import REPORT_EVERY_MS, Frontier
from lendstream.engine.table import encode
from lendstream.errors import UserError
from lendstream.events.topics import EXCHANGE
from lendstream.times import NEVER

_RECORD_BYTES = 500_000

_decode_record = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw]).decode
_decode_messages = msgspec.msgpack.Decoder(list[Message]).decode


class Mailbox:
    """What one partition has been sent and has not yet handled. Every step empties it."""

    def __init__(self, partition_count: int) -> None:
        self.rerouted: list[Rerouted] = []
        self.for_entities: list[EntityRow | Query | Forget] = []
        self.answers: list[Answer] = []
        # Not stored: after a restart, a partition just waits for the next ones.
        self.reports = [Report(partition, Reach(), Reach(), 0) for partition in range(partition_count)]
        self.rerouting_until_ms = 0
        self.caught_up = False
        # Reports from this engine's own partitions count only once those of their former owners have been read.
        self.settled = False
        self._settled_at_offset = NEVER

    def accept(self, message: Message) -> None:
        if isinstance(message, Report):
            self.reports[message.partition] = message
            self.rerouting_until_ms = max(self.rerouting_until_ms, message.rerouting_until_ms)
        elif isinstance(message, Rerouted):
            self.rerouted.append(message)
        elif isinstance(message, Answer):
            self.answers.append(message)
        else:
            self.for_entities.append(message)

    def read(self, record: Record) -> None:
        found, messages = _decode_record(record.value or b"")
        if found > STATE_FORMAT:
            raise UserError(
                f"another worker writes format {found}, and this one reads up to {STATE_FORMAT}. Upgrade it."
            )
        for message in _decode_messages(messages):
            self.accept(message)

    def note_offsets(self, fetched: FetchResult, own_reports: Collection[Report]) -> None:
        self.caught_up = fetched.next_offset >= fetched.stable_offset
        self._settled_at_offset = min(self._settled_at_offset, fetched.end_offset)
        if not self.settled and fetched.next_offset >= self._settled_at_offset:
            self.settled = True
            for report in own_reports:
                self.reports[report.partition] = report

    def routed(self, now_ms: int) -> Frontier:
        return Frontier([report.routed for report in self.reports], now_ms)

    def applied(self, now_ms: int) -> Frontier:
        return Frontier([report.applied for report in self.reports], now_ms)


class Exchange:
    def __init__(self, partitions: Collection[int], partition_count: int) -> None:
        self.partition_count = partition_count
        self.mailboxes = {partition: Mailbox(partition_count) for partition in partitions}
        # Each partition updates its own in place.
        self.own_reports = {partition: Report(partition, Reach(), Reach(), 0) for partition in partitions}
        self._remote = [partition for partition in range(partition_count) if partition not in self.mailboxes]
        self._outgoing: defaultdict[int, list[bytes]] = defaultdict(list)
        self._reported: object = None
        self._reported_at_ms = 0

    def send(self, partition: int, message: Message) -> None:
        if mailbox := self.mailboxes.get(partition):
            mailbox.accept(message)
        else:
            self._outgoing[partition].append(encode(message))

    def send_to_owner(self, message: EntityRow | Query | Forget) -> None:
        self.send(keys.owner(message.entity, self.partition_count), message)

    def announce_rerouting(self, until_ms: int) -> None:
        for partition, mailbox in self.mailboxes.items():
            mailbox.rerouting_until_ms = max(mailbox.rerouting_until_ms, until_ms)
            self.own_reports[partition].rerouting_until_ms = mailbox.rerouting_until_ms

    def flush(self, result: StepResult, now_ms: int) -> None:
        if self._remote:
            self._report(now_ms)
        for partition, messages in self._outgoing.items():
            result.outputs[EXCHANGE, partition] += [(None, record) for record in _pack(messages)]
        self._outgoing.clear()

    def _report(self, now_ms: int) -> None:
        """At once when a partition falls behind, moves on while behind, or catches up. Otherwise as a heartbeat."""
        reports = self.own_reports.values()
        news = [
            (
                reach.replayed_until_ms,
                reach.until_ms if reach.caught_up_at_ms == -NEVER else None,
                report.rerouting_until_ms,
            )
            for report in reports
            for reach in (report.routed, report.applied)
        ]
        if news != self._reported or abs(now_ms - self._reported_at_ms) >= REPORT_EVERY_MS:
            self._reported, self._reported_at_ms = news, now_ms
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
