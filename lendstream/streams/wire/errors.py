"""Sorts Kafka's errors into those that pass and those that need an operator."""

from collections.abc import Iterable

# aiokafka's table of errors stops at Kafka 2.2.
from kafka.errors import for_code

from lendstream.errors import UserError

_FENCED = {"ILLEGAL_GENERATION", "REBALANCE_IN_PROGRESS", "UNKNOWN_MEMBER_ID"}
# Sending the same request again would not help, but a new transaction from the last commit may.
_CURED_BY_A_RESET = {
    "BROKER_NOT_AVAILABLE",
    "CORRUPT_MESSAGE",
    "DUPLICATE_SEQUENCE_NUMBER",
    "INVALID_PRODUCER_EPOCH",
    "INVALID_PRODUCER_ID_MAPPING",
    "INVALID_TXN_STATE",
    "OFFSET_OUT_OF_RANGE",
    "OPERATION_NOT_ATTEMPTED",
    "OUT_OF_ORDER_SEQUENCE_NUMBER",
    "PRODUCER_FENCED",
    "TRANSACTION_ABORTABLE",
    "TRANSACTION_COORDINATOR_FENCED",
    "UNKNOWN_PRODUCER_ID",
}
_UNKNOWN_SERVER_ERROR = -1


class Interrupted(Exception):
    """Kafka failed in a way that may pass. A worker drops what is uncommitted, restores, and reads on from there."""

    cause = "broker"


class Fenced(Interrupted):
    """The group has moved on without this worker."""

    cause = "fenced"


def check(action: str, codes: Iterable[int]) -> None:
    """Raises the gravest of a response's errors. One that is not known to pass is a `UserError`."""
    failures = {code: for_code(code) for code in codes if code}
    for code, failure in failures.items():
        if not (failure.retriable or failure.message in _FENCED | _CURED_BY_A_RESET or code == _UNKNOWN_SERVER_ERROR):
            raise UserError(
                f"Kafka refused to {action}: {failure.message} (code {code}). Check the broker's ACLs and limits."
            )
    for code, failure in failures.items():
        kind = Fenced if failure.message in _FENCED else Interrupted
        raise kind(f"could not {action}: {failure.message} (code {code})")
