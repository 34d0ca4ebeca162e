"""What a feature can read of an event, and how the entities that features are `by` are told apart."""

import hashlib
import re

from lendstream.config.features import APPLICANT
from lendstream.events import topics
from lendstream.events.values import Value, as_category, as_identifier

APPLICATION = "application_id"
# An event's own fields hide attributes of the same name.
OWN_FIELDS = {
    topics.ACTIVITY: (APPLICANT, APPLICATION, "action"),
    topics.APPLICATIONS: (APPLICANT, APPLICATION),
    topics.OUTCOMES: (APPLICANT, APPLICATION, "outcome", "period"),
}
# By topic, the field that says what kind of event it is.
LABELS = {topics.ACTIVITY: "action", topics.OUTCOMES: "outcome"}
# These are compared exactly as sent. Every other field is compared in any spelling.
ID_FIELDS = (APPLICANT, APPLICATION)
# No attribute that a feature reads has this name. As a field, it stands for the event itself.
EVENT = ""
MAX_TEXT_LENGTH = 256
_SHORTENED = re.compile(f".{{{MAX_TEXT_LENGTH}}}…[0-9a-f]{{32}}", re.DOTALL)


def shorten(text: str) -> str:
    """Bounds what is stored of a text. The hash keeps different texts different. Doing it again changes nothing."""
    if len(text) <= MAX_TEXT_LENGTH or _SHORTENED.fullmatch(text):
        return text
    return f"{text[:MAX_TEXT_LENGTH]}…{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"


def kept_text(field: str, text: str) -> str:
    """A field's text as features see it: as sent, unless it is too long to keep.

    A long text is folded before it is shortened, because a hash cannot be folded afterwards.
    """
    if len(text) <= MAX_TEXT_LENGTH:
        return text
    return shorten(text if field in ID_FIELDS else as_category(text) or "")


def entity_key(value: Value) -> bytes | None:
    """Names a device, a phone or the like, in any spelling. None for a placeholder, such as "unknown"."""
    identifier = as_identifier(value)
    return None if identifier is None else b"s" + shorten(identifier).encode()
