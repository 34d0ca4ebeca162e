"""The consent rule: whether a person may be contacted on a channel, after all that they have said about it."""

import msgspec


class Consent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The standing answer of one person for one channel."""

    allowed: bool
    # A consent must be dated after this to lift a refusal.
    given_ms: int


def updated(known: Consent | None, allowed: bool, given_ms: int, *, live: bool) -> Consent:
    """The standing answer after one more arrives.

    A live refusal always takes effect, since the sender's clock may be wrong. Only a consent that both arrives later
    and is dated later lifts it. Replayed answers go by their dates alone, and a refusal wins a tie.
    """
    if known is None or given_ms > known.given_ms:
        return Consent(allowed, given_ms)
    if not allowed and (live or given_ms == known.given_ms):
        # The later date is kept, so that a repeat of the consent that this overrules does not lift it.
        return Consent(False, known.given_ms)
    return known
