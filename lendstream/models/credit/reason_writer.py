"""Gives each reason its code and its sentence."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lendstream.config.credit import ReasonSettings
from lendstream.events.values import Value, as_category
from lendstream.models.credit.description import Wording
from lendstream.models.credit.input_encoder import Input

HIGH, LOW, MISSING, PRESENT, OTHER = "high", "low", "missing", "present", "other"

_SIDE_WORDS = re.compile(
    r"\b(?:(?P<high>high|large|big|many|much|long|excessive|heavy)"
    r"|(?P<low>low|small|few|little|short|insufficient|limited|lack))(?:er)?\b",
    re.IGNORECASE,
)
_AFTER_SUBJECT = re.compile(r",| (?:of|in|on|at|to|by|per|for|from|with|since|among|past)\b")
_DURATION = re.compile(r"(?:time|length) (?:of|since|at|in|with)\b")
_SINCE = re.compile(r"^time since (?:(?:the )?(?:last|latest) )?")


class Phrase(NamedTuple):
    code: str
    text: str


def slug(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")


def is_plural(label: str) -> bool:
    """Whether an English label takes "are", as "open accounts" does and "number of accounts" does not."""
    return bool(re.search(r"[a-z][^\W\dsui]s$", _AFTER_SUBJECT.split(label)[0]))


def sentence(words: str) -> str:
    """A label may end in a comma, which is wanted only when more words follow."""
    return words[:1].upper() + words[1:].removesuffix(",")


class ReasonWriter:
    """Words the reasons that one input can give. Of `settings`, a later one overrides an earlier one."""

    def __init__(self, item: Input, wording: Wording, settings: Sequence[ReasonSettings], *, quotes: bool) -> None:
        """`quotes` gives the sentences of a format 1 bundle, which quote the value and the typical one."""
        self._item, self._settings, self._quotes = item, settings[::-1], quotes
        self.name, self._is_number = item.name, item.kind == "number"
        self._stem = wording.stem or slug(item.name)
        labels = (each.reason_label(name) for each in self._settings for name in (item.name, self._stem))
        self._wording = Wording(**wording.model_dump() | {"label": next(filter(None, labels), wording.label)})
        self._subject = f"{self._wording.label} {'are' if is_plural(self._wording.label) else 'is'}"
        sides = [HIGH, LOW, PRESENT] if item.kind == "number" else [OTHER]
        self._sides = {side: self._phrase(side, self._words(side)) for side in [*sides, MISSING]}
        self._categories: dict[Value, Phrase] = {
            value: self._phrase(slug(wording.write(value)) or str(code), self._words_for_category(value))
            for code, value in enumerate(item.categories)
        }

    @property
    def possible_phrases(self) -> list[Phrase]:
        """The reasons that the input's shape allows."""
        item = self._item
        safe_side = None if item.turn is not None or not item.direction else LOW if item.direction > 0 else HIGH
        unusable = {safe_side, None if self._wording.typical is None else PRESENT}
        phrases = [*self._categories.values(), *(each for side, each in self._sides.items() if side not in unusable)]
        return phrases if item.affects_risk else []

    def write(self, value: Value) -> Phrase:
        if value is None or self._is_number:
            phrase = self._sides[self._side(value)]
        else:
            phrase = self._categories.get(value, self._sides[OTHER])
        return phrase if phrase.text else Phrase(phrase.code, self._wording.explain(value))

    def _side(self, value: Value) -> str:
        if value is None or isinstance(value, str):
            return MISSING
        if (typical := self._wording.typical) is not None and not isinstance(typical, str):
            return HIGH if value > typical else LOW
        # Most applicants have no value, so having one at all may be what counts against this one.
        item, middle = self._item, self._wording.middle
        if middle is None or item.turn is not None or (value - middle) * item.direction <= 0:
            return PRESENT
        return HIGH if item.direction > 0 else LOW

    def _phrase(self, side: str, words: str) -> Phrase:
        code = f"{self._stem}_{side}"
        for settings in self._settings:
            if text := settings.reason_text(code) or self._if_true(settings.reason_text(self._item.name), side):
                return Phrase(code, text)
        return Phrase(code, self._if_true(self._wording.text, side) or ("" if self._quotes else sentence(words)))

    def _if_true(self, text: str | None, side: str) -> str | None:
        """A text that is given for a whole input is not used where it would be false."""
        if text is None or side == MISSING:
            return None
        if self._item.kind != "number":
            return text
        stated = _SIDE_WORDS.search(text)
        return text if (stated.lastgroup == side if stated else self._item.turn is None) else None

    def _words(self, side: str) -> str:
        label = self._wording.label
        if side in (HIGH, LOW):
            is_duration = self._wording.in_seconds or _DURATION.match(label)
            return f"{self._subject} too {('long' if side == HIGH else 'short') if is_duration else side}"
        if side == MISSING and self._item.source == "field":
            return f"{self._subject} missing"
        if side == OTHER:
            return f"{self._subject} not a usual one"
        # What is on record is the event, and not the time since it.
        event = label if self._wording.in_seconds else _SINCE.sub("", label)
        return f"there is a record of {event}" if side == PRESENT else f"nothing is on record for {label}"

    def _words_for_category(self, value: str | bool) -> str:
        if self._item.special:
            return f"{self._subject} reported as special code {as_category(value)}"
        if isinstance(value, bool):
            return f"{self._wording.label}: {self._wording.write(value)}"
        return f"{self._subject} {self._wording.write(value).replace('_', ' ')}"
