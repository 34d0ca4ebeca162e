"""The `[credit]` section: how the credit model is trained, and what no model may read."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field

from lendstream.config.section import Section
from lendstream.events.values import fold

# A name is protected if these words, in this order, are among its own: `applicantSex`, `CODE_GENDER`, `is_married`.
_PROTECTED_PHRASES = re.compile(
    r"\b(sex|gender|male|female|salutation|honorific|race|racial|ethnic|ethnicity|hispanic|latino|caste|tribe"
    r"|skin colou?r|religion|religious|faith|creed|marital|marriage|married|divorced|widowed|spouse"
    r"|(civil|family|personal|relationship) status|(marital|civil|family|personal)status"
    r"|nationality|national origin|citizen|citizenship|foreign worker|immigrant|immigration|country of origin"
    r"|birth|birthday|birthdate|birthplace|birthyear|dateofbirth|dob|yob|born"
    r"|disability|disabled|handicap|handicapped|pregnant|pregnancy|maternity|sexual|sexuality|transgender"
    r"|is single|mar stat(us)?|(applicant|borrower|client|customer|name|person) title"
    r"|political|union member(ship)?|veteran|public assistance)\b"
)
# An `age` is taken for a person's unless its name says what else it is the age of.
_THINGS_WITH_AGES = re.compile(
    r"\b(account|acct|address|asset|building|bureau|business|car|card|company|cookie|credit|device|domain|email|file"
    r"|history|home|house|line|loan|phone|property|record|session|sim|trade|tradeline|vehicle)s?\b"
)
# Except that these always mean the person: `age_at_loan`, `account_holder_age`.
_PERSON_AGE = re.compile(r"\bage (at|on|when)\b|\b(applicant|borrower|client|customer|holder|owner|person) age\b")


def is_protected(name: str) -> bool:
    """Whether a column name is a usual one for an attribute that lending law protects."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    is_age = "age" in words.split() and not _THINGS_WITH_AGES.search(words)
    return is_age or bool(_PROTECTED_PHRASES.search(words) or _PERSON_AGE.search(words))


class CreditSettings(Section):
    model: Literal["msis", "xgboost"] = Field("msis", description="Which model serves. Both are always fitted.")
    exclude: list[str] = Field([], description="Attributes and features that no model reads. `*` matches any text.")
    exclude_clickstream: bool = Field(False, description="The credit model reads no feature over `activity`.")
    allow_protected: list[str] = Field([], description="Names that look protected but may be used.")
    allow_leaks: list[str] = Field([], description="Inputs to use although they predict default almost perfectly.")
    fairness_groups: list[str] = Field([], description="Further fields to compare groups by; no model reads them.")
    reason_labels: dict[str, str] = Field({}, description="What reasons call an input, by its name.")
    reason_texts: dict[str, str] = Field({}, description="A reason's whole text, by its input's name.")

    def protects(self, name: str) -> bool:
        return _among(name, self.fairness_groups) or (is_protected(name) and not _among(name, self.allow_protected))

    def allows_leak(self, name: str) -> bool:
        return _among(name, self.allow_leaks)

    def reason_label(self, name: str) -> str | None:
        return _words_for(name, self.reason_labels)

    def reason_text(self, name: str) -> str | None:
        return _words_for(name, self.reason_texts)

    def excludes(self, name: str) -> bool:
        """Whether an attribute or a feature of this name is kept from every model and from the feature search."""
        return self.protects(name) or any(_matches(name, pattern) for pattern in self.exclude)

    def unmatched(self, names: set[str]) -> list[tuple[str, str]]:
        """The key and the entry of each setting that refers to none of these names."""
        keys = ("allow_protected", "allow_leaks", "fairness_groups", "reason_labels", "reason_texts")
        return [
            *(("exclude", pattern) for pattern in self.exclude if not any(_matches(name, pattern) for name in names)),
            *((key, name) for key in keys for name in getattr(self, key) if not _among(name, names)),
        ]


def _among(name: str, names: Iterable[str]) -> bool:
    return fold(name) in map(fold, names)


def _words_for(name: str, words: dict[str, str]) -> str | None:
    return words.get(name, next((text for key, text in words.items() if fold(key) == fold(name)), None))


def _matches(name: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks occur in real column names.
    return fnmatchcase(fold(name), re.sub(r"([\[?])", r"[\1]", fold(pattern)))
