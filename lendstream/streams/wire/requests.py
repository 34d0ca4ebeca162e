"""The requests that aiokafka 0.14 lacks, and names for the fields of the rows that it gives as bare tuples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

from lendstream.errors import UserError

# Topic ids, which tie the state to its topics, came with this version.
OLDEST_KAFKA = "2.8"
NO_TAGS: dict[int, bytes] = {}
_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)


class Producer(NamedTuple):
    id: int
    epoch: int


class AbortedTransaction(NamedTuple):
    producer_id: int
    first_offset: int


class FetchRequestRow(NamedTuple):
    partition: int
    leader_epoch: int
    offset: int
    log_start_offset: int
    max_bytes: int


class FetchRow(NamedTuple):
    error_code: int
    end_offset: int
    stable_offset: int
    log_start_offset: int
    aborted_rows: Sequence[tuple[int, int]] | None
    data: bytes | None

    @property
    def aborted(self) -> list[AbortedTransaction]:
        return [AbortedTransaction(*row) for row in self.aborted_rows or ()]


class OffsetFetchRow(NamedTuple):
    offset: int
    metadata: str | None
    error_code: int


class ListOffsetsRow(NamedTuple):
    error_code: int
    timestamp: int
    offset: int


class ProduceRow(NamedTuple):
    error_code: int
    first_offset: int
    timestamp: int
    log_start_offset: int


class ErrorRow(NamedTuple):
    error_code: int


class Versioned:
    """Sends exactly the given version of a request, where aiokafka would choose one and fill it itself."""

    def __init__(self, request: RequestStruct) -> None:
        self._request = request

    def prepare(self, versions: dict[int, tuple[int, int]]) -> RequestStruct:
        oldest, newest = versions.get(self._request.API_KEY, (0, -1))
        if not oldest <= self._request.API_VERSION <= newest:
            name = type(self._request).__name__
            raise UserError(f"the broker does not take {name}. Lendstream needs Kafka {OLDEST_KAFKA} or later.")
        return self._request


def _by_topic(*partition_fields: tuple[str, Any]) -> Any:
    return CompactArray(("topic", _TEXT), ("partitions", CompactArray(*partition_fields, _TAGS)), _TAGS)


class FencedOffsetCommitResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 28, 3
    SCHEMA = Schema(
        ("throttle_time_ms", Int32), ("topics", _by_topic(("partition", Int32), ("error_code", Int16))), _TAGS
    )


class FencedOffsetCommit(RequestStruct):  # type: ignore[misc]
    """TxnOffsetCommit with the group's generation (KIP-447), which the broker refuses from a former owner."""

    API_KEY, API_VERSION = 28, 3
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = FencedOffsetCommitResponse
    SCHEMA = Schema(
        ("transactional_id", _TEXT),
        ("group_id", _TEXT),
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("generation_id", Int32),
        ("member_id", _TEXT),
        ("group_instance_id", _TEXT),
        ("topics", _by_topic(("partition", Int32), ("offset", Int64), ("leader_epoch", Int32), ("metadata", _TEXT))),
        _TAGS,
    )
