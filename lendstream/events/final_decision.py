"""The lender's final decision on an application, which an outcome reports, and whether it overrides Lendstream's."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PlainSerializer

from lendstream.events.values import Value, as_category, lookup
from lendstream.times import format_time, to_datetime, to_ms

FINAL_OUTCOMES = ("approved", "rejected")
# The attributes of an outcome that say who decided, and why.
DECIDED_BY, REASON = "decided_by", "reason"
_LONGEST_TEXT = 500


def is_override(decision: str | None, outcome: str) -> bool:
    """Whether the outcome goes against the decision. Staff who settle a referral override nothing."""
    return (decision, outcome) in (("approve", "rejected"), ("decline", "approved"))


def text_of(attributes: Mapping[str, Value] | None, name: str) -> str | None:
    value = lookup(attributes or {}, name)
    return None if value is None else (value if isinstance(value, str) else as_category(value) or "")[:_LONGEST_TEXT]


class FinalDecision(BaseModel):
    """The latest outcome that approves or rejects an application."""

    model_config = ConfigDict(frozen=True)

    outcome: Literal["approved", "rejected"]
    time: Annotated[AwareDatetime, PlainSerializer(lambda time: format_time(to_ms(time)), str, when_used="json")]
    decided_by: str | None = Field(description="The outcome's attribute of that name.")
    reason: str | None = Field(description="The outcome's attribute of that name.")
    override: bool = Field(description="Whether it approves what the score declined, or rejects what it approved.")

    @classmethod
    def of(cls, outcome: str, time_ms: int, attributes: Mapping[str, Value] | None, decision: str | None) -> Self:
        """`decision` is the score's."""
        texts = {name: text_of(attributes, name) for name in (DECIDED_BY, REASON)}
        found = {"outcome": outcome, "time": to_datetime(time_ms), "override": is_override(decision, outcome)}
        return cls.model_validate(found | texts)
