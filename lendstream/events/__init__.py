"""The messages on Lendstream's topics, as pydantic models."""

from lendstream.events.inputs import (
    INPUT_SCHEMAS,
    Activity,
    ApplicantUpdate,
    Application,
    Attributes,
    AttributeValue,
    InputEvent,
    Outcome,
)
from lendstream.events.outputs import (
    OUTPUT_SCHEMAS,
    CreditScore,
    DeadLetter,
    DropoffScore,
    InputIssue,
    Intervention,
    Reason,
)

__all__ = [
    "INPUT_SCHEMAS",
    "OUTPUT_SCHEMAS",
    "Activity",
    "ApplicantUpdate",
    "Application",
    "AttributeValue",
    "Attributes",
    "CreditScore",
    "DeadLetter",
    "DropoffScore",
    "InputEvent",
    "InputIssue",
    "Intervention",
    "Outcome",
    "Reason",
]
