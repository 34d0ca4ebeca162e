"""The `[credit]` section: how the credit model is trained, and what no model may read."""

import math
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from lendstream.config.section import Section
from lendstream.errors import UserError, suggest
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
    r"|political|union member(ship)?|veteran"
    r"|(public|social|government|govt|state) ?(assistance|assist|aid|benefits?)|welfare|food ?stamps?|tanf|medicaid"
    r"|marstat(us)?|marital\w+|(cust|customer|client|applicant|borrower|person) ?(sex|gender|race|colou?r))\b"
    r"|^colou?r$"
)
# An `age` is taken for a person's unless its name says what else it is the age of.
_THINGS_WITH_AGES = re.compile(
    r"\b(account|acct|address|asset|building|bureau|business|car|card|company|cookie|credit|device|domain|email|file"
    r"|history|home|house|line|loan|phone|property|record|session|sim|trade|tradeline|vehicle)s?\b"
)
# Except that these always mean the person: `age_at_loan`, `account_holder_age`.
_PERSON_AGE = re.compile(r"\bage (at|on|when)\b|\b(applicant|borrower|client|cust|customer|holder|owner|person) ?age\b")
_BIRTH = re.compile(r"\b(birth(day|date|year)?|dateofbirth|dob|yob|born)\b(?! (place|country|city))")
_BIRTHPLACE = re.compile(r"\b(place|country|city) (of )?birth\b")


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def is_age(name: str) -> bool:
    """Whether a column name is a usual one for a person's age or date of birth."""
    words = _words(name)
    if "age" in words.split() and not _THINGS_WITH_AGES.search(words):
        return True
    return bool(_PERSON_AGE.search(words) or (_BIRTH.search(words) and not _BIRTHPLACE.search(words)))


def is_protected(name: str) -> bool:
    """Whether a column name is a usual one for an attribute that lending law protects."""
    return is_age(name) or bool(_PROTECTED_PHRASES.search(_words(name)))


class PointsScale(Section):
    """Points are linear in the log-odds of default, and higher is safer."""

    base: float = Field(600, description="The points of an applicant whose odds are `base_odds`.")
    base_odds: PositiveFloat = Field(50, description="Good loans for each default, at `base` points.")
    to_double: PositiveFloat = Field(20, description="How many more points double those odds.")

    @property
    def per_log_odds(self) -> float:
        return self.to_double / math.log(2)

    @property
    def at_even_odds(self) -> float:
        return self.base - self.per_log_odds * math.log(self.base_odds)

    def points(self, log_odds: Any) -> Any:
        """The points of log-odds of default, which may be a number or an array."""
        return self.at_even_odds - self.per_log_odds * log_odds


class ReasonSettings(Section):
    """The keys of `[credit]` that word reasons. Workers read these too, so changing them takes no training."""

    reason_labels: dict[str, str] = Field({}, description="What reasons call an input, by its name.")
    reason_texts: dict[str, str] = Field(
        {}, description="A reason's whole text, by its code. By an input's name, it is used only where it is true."
    )

    def reason_label(self, name: str) -> str | None:
        return _words_for(name, self.reason_labels)

    def reason_text(self, name: str) -> str | None:
        return _words_for(name, self.reason_texts)


class CreditSettings(ReasonSettings):
    model: Literal["msis", "scorecard", "xgboost"] = Field(
        "msis", description="Which model serves. MSIS and XGBoost are always tested beside it."
    )
    risk_rises_with: list[str] = Field([], description="Numbers and flags whose rise never lowers anyone's risk.")
    risk_falls_with: list[str] = Field([], description="Numbers and flags whose rise never raises anyone's risk.")
    points: PointsScale = Field(PointsScale(), description="The scale of a score's `points`.")
    benchmark: str | None = Field(
        None, description="The field that holds the lender's present score. It is compared with, and no model reads it."
    )
    segments: list[str] | None = Field(
        None, description="Fields to show results by. By default, up to three text fields with few values."
    )
    exclude: list[str] = Field([], description="Attributes and features that no model reads. `*` matches any text.")
    exclude_clickstream: bool = Field(False, description="The credit model reads no feature over `activity`.")
    allow_protected: list[str] = Field([], description="Names that look protected but may be used.")
    allow_protected_in_rules: list[str] = Field(
        [], description="Names that look protected, which knock-outs and bands may read although no model does."
    )
    allow_leaks: list[str] = Field([], description="Inputs to use although they predict default almost perfectly.")
    fairness_groups: list[str] = Field([], description="Further fields to compare groups by; no model reads them.")
    reason_groups: dict[str, list[str]] = Field(
        {}, description="Further inputs that count as one reason, by any name for the group."
    )

    @model_validator(mode="after")
    def _check_directions(self) -> Self:
        if both := [name for name in self.risk_rises_with if _among(name, self.risk_falls_with)]:
            raise ValueError(f"{both[0]!r} is in both risk_rises_with and risk_falls_with. Keep it in one")
        return self

    @property
    def reported_fields(self) -> list[str]:
        """The fields that the report needs, however few applications have them."""
        return [*self.fairness_groups, *(self.segments or []), *filter(None, [self.benchmark])]

    def direction(self, name: str) -> int:
        """1 if risk is declared to rise with this input, -1 if it is declared to fall, and else 0."""
        return _among(name, self.risk_rises_with) - _among(name, self.risk_falls_with)

    def is_benchmark(self, name: str) -> bool:
        return self.benchmark is not None and fold(name) == fold(self.benchmark)

    def reason_group(self, name: str) -> str | None:
        return next((group for group, names in self.reason_groups.items() if _among(name, names)), None)

    def protects(self, name: str) -> bool:
        return _among(name, self.fairness_groups) or (is_protected(name) and not _among(name, self.allow_protected))

    def allows_in_rules(self, name: str) -> bool:
        return _among(name, [*self.allow_protected, *self.allow_protected_in_rules])

    def allows_leak(self, name: str) -> bool:
        return _among(name, self.allow_leaks)

    def excludes(self, name: str) -> bool:
        """Whether an attribute or a feature of this name is kept from every model and from the feature search."""
        is_named = self.is_benchmark(name) or any(_matches(name, pattern) for pattern in self.exclude)
        return is_named or self.protects(name)

    def check_names(self, fields: Collection[str], features: Collection[str]) -> None:
        """Refuses a setting that would be lost, since it names no field of the applications and no feature."""
        inputs = [*fields, *features]
        for key, names, known in (
            ("risk_rises_with", self.risk_rises_with, inputs),
            ("risk_falls_with", self.risk_falls_with, inputs),
            ("reason_groups", [name for group in self.reason_groups.values() for name in group], inputs),
            ("segments", self.segments or [], fields),
            ("benchmark", [self.benchmark] if self.benchmark else [], fields),
        ):
            for name in (name for name in names if not _among(name, known)):
                raise UserError(
                    f"`credit.{key}` names {name!r}, but the history's applications have no such field"
                    f"{', and no feature is called so' if known is inputs else ''}. {suggest(name, known)}"
                )

    def unmatched(self, names: set[str]) -> list[tuple[str, str]]:
        """The key and the entry of each other setting that refers to none of these attributes and features."""
        named = {key: getattr(self, key) for key in ("allow_protected", "allow_leaks", "fairness_groups")}
        return [
            *(("exclude", pattern) for pattern in self.exclude if not any(_matches(name, pattern) for name in names)),
            *((key, name) for key, its_names in named.items() for name in its_names if not _among(name, names)),
        ]


def _among(name: str, names: Iterable[str]) -> bool:
    return fold(name) in map(fold, names)


def _words_for(name: str, words: dict[str, str]) -> str | None:
    return words.get(name, next((text for key, text in words.items() if fold(key) == fold(name)), None))


def _matches(name: str, pattern: str) -> bool:
    # Only `*` is special: brackets and question marks occur in real column names.
    return fnmatchcase(fold(name), re.sub(r"([\[?])", r"[\1]", fold(pattern)))
