"""How an attribute's value is read. Import, histories, features, rules and models all go by these functions.

A spelling with one sure meaning is read as that meaning. Anything else raises `UnreadableError`: nothing is guessed.
"""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

import msgspec

Scalar = bool | int | float | str
Value = Scalar | None
# By topic and by field, the values that stand for "no value", such as -9999.
Codes = dict[str, dict[str, list[Scalar]]]

# All in folded form. Databases and spreadsheets write the first kind for nothing, in a column of any type.
NULLS = frozenset({"", "null", "\\n", "#n/a", "nan", "nat", "<na>"})
# These may also be a country, a name or a category, so they are missing only where a number or a flag is expected.
NO_VALUE = NULLS | {"na", "n/a", "none"}
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
# What programs write where they lack a person's or an application's id. "0" is not here, since it may be a row number.
NO_ID = NO_VALUE | {
    *("nil", "undefined", "unknown", "anonymous", "(null)", "(none)", "(not set)", "[object object]"),
    *("guest", "-1", "-999", "-9999"),
    *("00000000-0000-0000-0000-000000000000", "0" * 32),
}

_PLACEHOLDERS = NO_ID | {
    *("unset", "empty", "blank", "missing", "default", "redacted", "unavailable", "not available", "not provided"),
    *("not set", "(unknown)", "true", "false", "n.a.", "127.0.0.1", "::1"),
    # What iOS and Android give every app in place of a hardware address.
    "02:00:00:00:00:00",
}
# Only zeros, nines, Fs or Xs, with any punctuation: an all-zero UUID, 999-999-9999, "--".
_FILLER = re.compile(r"[\W_0]*|[\W_]*(?:(?:9[\W_]*){7,}|(?:f[\W_]*){12,}|(?:x[\W_]*){3,})")
_USUAL_CODE = re.compile(r"-1|-9+|9{4,}|[-_?.*]+|n/a|n\.a\.|unknown|undefined|missing|not (available|provided|set)")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_WHOLE_WITH_ZEROS = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
# These parse as numbers, but are as likely to be ids: 007, 12e345, or more digits than a float holds.
_ID_LIKE = re.compile(r"0[0-9]+|[0-9]+e[0-9]+|[+-]?[0-9]{16,}")
_pack = msgspec.msgpack.Encoder().encode


class UnreadableError(ValueError):
    """The value has no sure meaning as the kind that was asked for. The message names that kind."""


def fold(text: str) -> str:
    """The form in which names and categories are compared: without padding or letter case."""
    return text.strip().lower()


def as_number(value: Value) -> int | float | None:
    """Reads 720 or " 720 ". A comma may mark decimals or thousands, so "1,200" is unreadable."""
    if isinstance(value, str):
        if (text := fold(value)) in NO_VALUE:
            return None
        if _NUMBER.fullmatch(text) and math.isfinite(number := float(text)):
            return number
    elif not isinstance(value, bool):
        # NaN, which tables in Python have for a missing number, is the one value that differs from itself.
        return value if value == value else None
    raise UnreadableError("not a number")


def as_flag(value: Value) -> bool | None:
    """Reads true, "true", "Y" or 1, and their opposites."""
    if (text := as_category(value)) is None or text in NO_VALUE:
        return None
    if text not in FLAGS:
        raise UnreadableError("not true or false")
    return FLAGS[text]


def as_category(value: Value) -> str | None:
    """Reads any value as folded text, so that 36, 36.0 and " 36" are all "36"."""
    if value is None:
        return None
    text = fold(value if isinstance(value, str) else repr(value + 0.0 if isinstance(value, float) else value))
    if text in NULLS:
        return None
    return whole[1] if text.endswith("0") and (whole := _WHOLE_WITH_ZEROS.fullmatch(text)) else text


def comparable(value: Value) -> Value:
    """The value in the form that its other spellings share, for when no kind is declared.

    "Y", "N", "T" and "F" stay text, since they are also grades and status codes.
    """
    return _COMPARABLE[value] if isinstance(value, str) else value


class _ComparableTexts(dict[str, Value]):
    """Remembers how short texts are read. A long one may be a whole document, and seldom comes twice."""

    def __missing__(self, text: str) -> Value:
        value = _comparable_text(text)
        if len(text) <= 100:
            if len(self) >= 2**14:
                self.clear()
            self[text] = value
        return value


_COMPARABLE = _ComparableTexts()


def _comparable_text(value: str) -> Value:
    if (text := fold(value)) in NULLS:
        return None
    if _NUMBER.fullmatch(text) and not _ID_LIKE.fullmatch(text) and math.isfinite(number := float(text)):
        return number + 0.0
    return text == "true" if text in ("true", "false") else text


def spellings(choice: Scalar) -> list[Scalar]:
    """The `comparable` values that match one named in a rule or a `where`. Compare types too: True is not 1 here."""
    if (value := comparable(choice)) is None:
        return []
    if isinstance(value, bool):
        return [value, float(value), *(word for word in FLAGS if FLAGS[word] == value and comparable(word) == word)]
    flag = FLAGS.get(as_category(value) or "")
    return [value] if flag is None else [value, flag]


def matches(value: Value, choice: Scalar) -> bool:
    """Whether a value that was sent is the one that a rule or a `where` names."""
    sent = comparable(value)
    return any(sent == each and isinstance(sent, bool) == isinstance(each, bool) for each in spellings(choice))


def as_identifier(value: Value) -> str | None:
    """Reads the id of a device, a phone or the like. A placeholder, such as "unknown" or all zeros, is nobody's."""
    text = as_category(value)
    return None if text is None or text in _PLACEHOLDERS or _FILLER.fullmatch(text) else text


def looks_like_a_code(value: Scalar) -> bool:
    """Whether systems commonly send this for "no value": -1, -999, 9999, "unknown", "--" and the like."""
    return bool(_USUAL_CODE.fullmatch(as_category(value) or ""))


def lookup(attributes: Mapping[str, Value], name: str) -> Value:
    """The attribute of that name in any letter case. Where several spellings have a value, the exact one wins."""
    if (value := attributes.get(name)) is not None:
        return value
    wanted = fold(name)
    return next((value for sent, value in attributes.items() if value is not None and fold(sent) == wanted), None)


def fingerprint(attributes: Mapping[str, Value] | None) -> bytes:
    """A hash that is equal for two sets of attributes that differ only in spelling, order and missing values."""
    fields: list[Scalar] = []
    sent = attributes or {}
    for folded, name in _in_folded_order(tuple(sent)):
        value = sent[name]
        if isinstance(value, str):
            value = _COMPARABLE[value]
        # False is not 0 here: a field of numbers cannot read it, so one is a correction of the other.
        elif value is not None and value is not True and value is not False:
            value += 0.0
        if value is not None:
            fields += folded, value
    return hashlib.blake2b(_pack(fields), digest_size=12).digest()


@lru_cache(maxsize=32)
def _in_folded_order(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return sorted((fold(name), name) for name in names)


def _typed(value: Value) -> tuple[Value, bool]:
    """Keeps a code of 0 from matching false, which Python holds equal to it."""
    read = comparable(value)
    return read, isinstance(read, bool)


class MissingCodes:
    """The values that stand for "no value" in one topic's fields, matched in any spelling."""

    def __init__(self, codes: Mapping[str, Iterable[Scalar]]) -> None:
        self._codes: dict[str, set[tuple[Value, bool]]] = {}
        for name, values in codes.items():
            self._codes.setdefault(fold(name), set()).update(map(_typed, values))

    def __bool__(self) -> bool:
        return any(self._codes.values())

    def matches(self, name: str, value: Value) -> bool:
        return (codes := self._codes.get(fold(name))) is not None and _typed(value) in codes

    def drop(self, attributes: Mapping[str, Value]) -> dict[str, Value]:
        """The attributes without those that hold a code."""
        return {name: value for name, value in attributes.items() if not self.matches(name, value)}


def merge_codes(*sources: Codes) -> Codes:
    merged: Codes = {}
    for source in sources:
        for topic, fields in source.items():
            for name, codes in fields.items():
                known = merged.setdefault(topic, {}).setdefault(name, [])
                known += [code for code in codes if code not in known]
    return merged
