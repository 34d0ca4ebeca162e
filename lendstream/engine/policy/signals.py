"""What the contact gate hears about a person, in the order that it happened."""

import msgspec


class _Signal(msgspec.Struct, array_like=True):
    time_ms: int


class Request(_Signal, tag=1):
    """A rule asks for a contact. While it waits, `time_ms` is when it is next looked at."""

    fired_ms: int
    application_id: str
    rule: str
    reason: str
    replayed: bool


class Submitted(_Signal, tag=2):
    application_id: str
    event_id: str
    # Until its score is in, later signals wait, so that their outcome does not depend on how long that takes.
    awaits_score: bool
    p_draw: float | None = None


class Decided(_Signal, tag=3):
    application_id: str
    outcome: str
    mode: int


class Consented(_Signal, tag=4):
    # A consent that arrives late is heard at the partition's clock, but ranks by its own time.
    given_ms: int
    consent: dict[str, bool]
    time_zone: str | None


class Erased(_Signal, tag=5):
    pass


Signal = Request | Submitted | Decided | Consented | Erased
