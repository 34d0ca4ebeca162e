"""The erasure rule: which of a person's events a request to be erased removes.

It removes every event whose time is at or before the request's cut-off. Of several requests, the latest cut-off holds.
"""


def erased_until(event_time_ms: int, arrived_ms: int, *, live: bool) -> int:
    """The cut-off of one request, from its own time and the time when it reached Kafka.

    A live request covers all that happened before it arrived, even if its sender's clock is slow. A replayed one
    arrives long after it was made, and must not take the person's later history with it.
    """
    return max(event_time_ms, arrived_ms) if live else event_time_ms
