"""What a feature can read of an event."""

import hashlib
import re

from lendstream.config.features import APPLICANT
from lendstream.events import topics

# An event's own fields hide attributes of the same name.
OWN_FIELDS = {
    topics.ACTIVITY: (APPLICANT, "application_id", "action"),
    topics.APPLICATIONS: (APPLICANT, "application_id"),
    topics.OUTCOMES: (APPLICANT, "application_id", "outcome", "period"),
}
# No attribute that a feature reads has this name. As a field, it stands for the event itself.
EVENT = ""
MAX_TEXT_LENGTH = 256
_SHORTENED = re.compile(f".{{{MAX_TEXT_LENGTH}}}…[0-9a-f]{{32}}", re.DOTALL)


def shorten(text: str) -> str:
    """Bounds what is stored of a text. The hash keeps different texts different. Doing it again changes nothing."""
    if len(text) <= MAX_TEXT_LENGTH or _SHORTENED.fullmatch(text):
        return text
    return f"{text[:MAX_TEXT_LENGTH]}…{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"
