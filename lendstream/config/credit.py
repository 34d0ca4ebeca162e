"""The `[credit]` section: how the credit model is trained, and what no model may read."""

import re
from fnmatch import fnmatchcase
from typing import Literal

from pydantic import Field

from lendstream.config.section import Section

# A name is protected if these words, in this order, are among its own: `applicantSex`, `CODE_GENDER`, `is_married`.
_PROTECTED_PHRASES = re.compile(
    r"\b(sex|gender|male|female|salutation|honorific|race|racial|ethnic|ethnicity|hispanic|latino|caste|tribe"
    r"|skin colou?r|religion|religious|faith|creed|marital|marriage|married|divorced|widowed|spouse"
    r"|(civil|family|personal|relationship) status|(marital|civil|family|personal)status"
    r"|nationality|national origin|citizen|citizenship|foreign worker|immigrant|immigration|country of origin"
    r"|birth|birthday|birthdate|birthplace|birthyear|dateofbirth|dob|yob|born"
    r"|disability|disabled|handicap|handicapped|pregnant|pregnancy|maternity|sexual|sexuality|transgender"
    r"|political|union member(ship)?|veteran|public assistance)\b"
)
# Accounts, devices and cars have ages too, so `age` counts only among words that mean a person's.
_AGE_WORDS = frozenset(
    "age applicant borrower customer client person user holder owner cust co in at of the application app"  # noqa: SIM905
    " years year yrs days group band bucket bracket range bin cat category".split()
)


def is_protected(name: str) -> bool:
    """Whether a column name is a usual one for an attribute that lending law protects."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    return bool(_PROTECTED_PHRASES.search(" ".join(words))) or ("age" in words and _AGE_WORDS.issuperset(words))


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
        return name in self.fairness_groups or (is_protected(name) and name not in self.allow_protected)

    def excludes(self, name: str) -> bool:
        """Whether an attribute or a feature of this name is kept from every model and from the feature search."""
        return self.protects(name) or any(_matches(name, pattern) for pattern in self.exclude)

    def unmatched(self, names: set[str]) -> list[tuple[str, str]]:
        """The key and the entry of each setting that refers to none of these names."""
        keys = ("allow_protected", "allow_leaks", "fairness_groups", "reason_labels", "reason_texts")
        return [
            *(("exclude", pattern) for pattern in self.exclude if not any(_matches(name, pattern) for name in names)),
            *((key, name) for key in keys for name in getattr(self, key) if name not in names),
        ]


def _matches(name: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks occur in real column names.
    return fnmatchcase(name.lower(), re.sub(r"([\[?])", r"[\1]", pattern.lower()))
