"""Kafka requests that aiokafka 0.14 lacks, or cannot build with the fields that the worker needs."""

from typing import Any

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

from lendstream.errors import UserError

NO_TAGS: dict[int, bytes] = {}
_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)


class Versioned:
    """Sends exactly the given version of a request, where aiokafka would choose one and fill it itself."""

    def __init__(self, request: RequestStruct) -> None:
        self._request = request

    def prepare(self, versions: dict[int, tuple[int, int]]) -> RequestStruct:
        oldest, newest = versions[self._request.API_KEY]
        if not oldest <= self._request.API_VERSION <= newest:
            raise UserError(
                f"the broker does not take {type(self._request).__name__}. The worker needs Kafka 2.5 or later."
            )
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
