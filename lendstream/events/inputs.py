"""What a lender sends. Each constraint is stated once, for both pydantic and the worker's decoder."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, convert
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from lendstream.events import topics
from lendstream.events.values import NO_ID, fold
from lendstream.times import MINUTE_MS, to_ms

MAX_MESSAGE_BYTES = 1_000_000
MAX_ATTRIBUTES = 1000
MAX_ID_LENGTH = 512
MAX_AHEAD_MS = 5 * MINUTE_MS
# The years 1900 to 9000, which leaves room to add any duration.
EARLIEST_MS, LATEST_MS = -2_208_988_800_000, 221_845_392_000_000
# As milliseconds these fall between 2 January and 26 April 1970. As seconds they are the years 1973 to 2286.
EPOCH_SECONDS = range(10**8, 10**10)


def wrong_unit(time: float) -> str | None:
    """Why a number that was sent as epoch milliseconds must be in another unit, or None if it need not be."""
    for unit, per_second in (("seconds", 1), ("microseconds", 10**6), ("nanoseconds", 10**9)):
        if (
            EPOCH_SECONDS.start <= time // per_second < EPOCH_SECONDS.stop
            and not EPOCH_SECONDS.stop <= time <= LATEST_MS
        ):
            return f"`time` looks like epoch {unit}; send epoch milliseconds, or RFC 3339 with an offset"
    return None


def placeholder_problem(field: str, value: str) -> str:
    return f"`{field}` is {value[:40]!r}, a placeholder; send the real id, or strangers' events would be mixed up"


def _limits(**bounds: Any) -> tuple[Any, Any]:
    return Field(**bounds), Meta(**bounds)


_ID, _TIME = _limits(min_length=1, max_length=MAX_ID_LENGTH), _limits(ge=EARLIEST_MS, le=LATEST_MS)
_PERIOD, _ATTRIBUTES = _limits(ge=1, le=10_000), _limits(max_length=MAX_ATTRIBUTES)
# Features compute in 64-bit floats, where larger integers would silently merge.
_WHOLE = _limits(ge=-(2**53), le=2**53)

Id = Annotated[str, _ID[0], _ID[1]]
EpochMs = Annotated[int, _TIME[0], _TIME[1]]
Period = Annotated[int, _PERIOD[0], _PERIOD[1]]
AttributeValue = bool | Annotated[int, _WHOLE[0], _WHOLE[1]] | float | str | None
Attributes = Annotated[dict[str, AttributeValue], _ATTRIBUTES[0], _ATTRIBUTES[1]]
OutcomeName = Literal["approved", "rejected", "drawn", "overdue", "repaid", "abandoned", "submitted", "identified"]
# These end a journey and say nothing of credit. A journey is `submitted` if it led to an application with another id,
# and `identified` if it goes on under the applicant whom its visitor turned out to be.
JOURNEY_ENDS = ("abandoned", "submitted", "identified")
# Starts the applicant id of someone who has not logged in.
VISITOR = "visitor:"
# Starts the id of an action that was sent as a visitor's, and is sent again as the applicant's. It counts only in the
# applicant's own windows and journey, and gets no second score.
MOVED = "moved:"


class InputEvent(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    event_id: Id = Field(description="Text that is unique within the topic and the applicant. A repeat is ignored.")
    applicant_id: Id = Field(description="The person, and the message's key.")
    time: EpochMs | AwareDatetime = Field(description="RFC 3339 with an offset, or epoch milliseconds.")
    attributes: Attributes | None = Field(None, description="Absent or null means missing, never zero.")

    @field_validator("time", mode="before")
    @classmethod
    def _read_as_workers_do(cls, time: object) -> object:
        if isinstance(time, int | float) and (problem := wrong_unit(time)):
            raise ValueError(problem)
        return convert(time, datetime) if isinstance(time, str) else time

    @field_validator("applicant_id", "application_id", check_fields=False)
    @classmethod
    def _refuse_placeholders(cls, value: str | None, info: ValidationInfo) -> str | None:
        # What was stored under a placeholder can still be erased.
        if value is None or fold(value) not in NO_ID or cls is ApplicantUpdate:
            return value
        if cls.model_fields[field := info.field_name or ""].is_required():
            raise ValueError(placeholder_problem(field, value))
        return None

    @property
    def time_ms(self) -> int:
        return to_ms(self.time) if isinstance(self.time, datetime) else self.time


class Activity(InputEvent):
    """Something that a person did."""

    action: Id
    application_id: Id | None = Field(None, description="Makes the action a step of that application's journey.")


class Application(InputEvent):
    """A submitted application. Its attributes are the credit model's fields."""

    application_id: Id


class Outcome(InputEvent):
    """What became of an application. The attributes `decided_by` and `reason` may say who decided, and why."""

    application_id: Id
    outcome: OutcomeName
    period: Period | None = Field(None, description="The instalment that went more than 30 days unpaid.")


class ApplicantUpdate(InputEvent):
    """A change of consent or time zone, or a request to be erased. What is left out stays as it was."""

    consent: dict[Id, bool] | None = Field(None, description="Whether the person may be contacted, by channel.")
    time_zone: Id | None = Field(None, description="An IANA name, such as Europe/Prague.")
    erase: bool | None = Field(None, description="Forget all that is held on the person, and refuse earlier events.")


INPUT_SCHEMAS: dict[str, type[InputEvent]] = {
    topics.ACTIVITY: Activity,
    topics.APPLICATIONS: Application,
    topics.OUTCOMES: Outcome,
    topics.APPLICANTS: ApplicantUpdate,
}
