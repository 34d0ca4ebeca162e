"""The entities that features can be `by`: a device, a phone, a bank account."""

from lendstream.events.values import Scalar
from lendstream.features.fields import shorten


def entity_key(value: Scalar | None) -> bytes | None:
    """Equal exactly when the values are the same to a feature: 7 is 7.0, but neither "7" nor true."""
    if value is None:
        return None
    if isinstance(value, str):
        return b"s" + shorten(value).encode()
    if isinstance(value, bool):
        return b"true" if value else b"false"
    return b"n" + repr(value + 0.0).encode()
