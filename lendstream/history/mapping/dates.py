"""Reads dates as people write them. A column has few distinct days, so each is read once, in Python."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

from lendstream.history.mapping.schema import DateOrder
from lendstream.times import to_ms

# Over words joined by single spaces, with month names cut to three letters.
_CERTAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y")
_BY_ORDER: dict[DateOrder, tuple[str, ...]] = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%b %d %y"),
    "ymd": ("%y %m %d",),
}
_MONTHS = "january february march april may june july august september october november december"
_SHORT = {name: name[:3] for name in [*_MONTHS.split(), "sept"]}
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|of|at|[年月日]")
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)


def read_date(text: str, order: DateOrder) -> int | None:
    """The day's start in epoch milliseconds, as if in UTC. A month stands for its first day."""
    words = [_SHORT.get(word, word) for word in re.findall(r"[0-9]+|[^\W0-9]+", text.lower())]
    spelt = " ".join(word for word in words if not _FILLER.fullmatch(word))
    if re.fullmatch(r"(19|20)[0-9]{6}", spelt):
        spelt = f"{spelt[:4]} {spelt[4:6]} {spelt[6:]}"
    for spelling in (*_CERTAIN, *_BY_ORDER[order]):
        with suppress(ValueError):
            return to_ms(datetime.strptime(spelt, spelling).replace(tzinfo=UTC))
    return None
