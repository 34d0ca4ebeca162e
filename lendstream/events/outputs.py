"""What Lendstream publishes. Fields are in the order in which they are written."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Base64Bytes, BaseModel, ConfigDict, Field

from lendstream.events import topics
from lendstream.events.inputs import Id

MAX_JOURNEY_STEPS = 30
MAX_DEAD_LETTER_BYTES = 64 * 1024

Probability = Annotated[float, Field(ge=0, le=1)]
Decision = Literal["approve", "refer", "decline"]


class Output(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: Id = Field(description="The same cause always gives the same id.")
    applicant_id: Id
    application_id: Id
    time: AwareDatetime = Field(description="The event time of the cause.")
    bundle: Id = Field(description="The models' version.")
    policy: str = Field(description="The rules' version.")


class Reason(BaseModel):
    """What counts against an application: the knock-out that declined it, or inputs that score worse than average."""

    model_config = ConfigDict(frozen=True)

    feature: str
    text: str
    value: bool | int | float | str | None
    effect: float = Field(description="How much this adds to the log-odds of default. 0 for a knock-out.")
    code: str | None = Field(None, description="A stable name, such as `income_low`. The first release wrote none.")


class InputIssue(BaseModel):
    """Something wrong with one field of an application."""

    model_config = ConfigDict(frozen=True)

    field: str
    problem: str


class CreditScore(Output):
    """The score of one revision of an application. A probability is null if its stage was not trained."""

    revision: int = Field(1, ge=1, le=2**31, description="One more each time the fields change. The highest stands.")
    p_approve: Probability | None
    p_draw: Probability | None = Field(description="Given approval.")
    p_default: Probability | None = Field(description="Given a draw, for the longest trained target.")
    points: float | None = Field(None, description="`p_default` on a points scale. Higher is safer.")
    targets: dict[str, Probability | None]
    features: dict[str, bool | int | float | str | None]
    reasons: list[Reason]
    model: str | None
    incomplete_features: list[str] = Field(
        description="Features that the model or a rule reads, and that were computed on less than their whole window."
    )
    input_issues: list[InputIssue] = Field([], description="Empty for sound input.")
    decision: Decision | None = None
    rule: str | None = Field(None, description="The cut-off, band, knock-out or doubt behind the decision.")
    terms: dict[str, bool | float | str] = Field({}, description="What the band that decided set, such as a limit.")
    explored: bool = Field(False, description="Whether the random cell approved it.")
    explore_share: Probability | None = Field(None, description="If explored, the chance that it had of that.")


class DropoffScore(Output):
    """The risk that a journey is never submitted, after one of its first 30 actions."""

    step: int = Field(ge=1, le=MAX_JOURNEY_STEPS)
    action: Id
    p_dropoff: Probability


class Intervention(Output):
    """A contact or a staff alert that a rule asked for, and what became of it."""

    rule: str
    channel: str
    status: Literal["send", "holdout", "suppressed"]
    reason: str = Field(description="Why the rule fired or, if suppressed, what stopped it.")
    expires: AwareDatetime
    replayed: bool = Field(description="Caused by replayed history: never deliver it.")
    trigger: Literal["dropoff_risk", "stalled", "undrawn", "review"]
    arm: Literal["contact", "holdout"] | None = Field(description="The applicant's trial arm; null for staff alerts.")
    variant: str | None = Field(None, description="Which of the rule's variants to send, if it has any.")
    last_action: str | None = Field(None, description="The journey's last action, for a rule on journeys.")
    risk: Probability | None = Field(
        None, description="By trigger: `p_dropoff`, `p_no_return`, `1 - p_draw` or `p_default`."
    )
    fields: dict[str, bool | int | float | str | None] = Field({}, description="Those that the rule names.")


class DeadLetter(BaseModel):
    """A message that could not be used, and why."""

    model_config = ConfigDict(frozen=True)

    id: str
    applicant_id: str | None = None
    application_id: str | None = None
    time: AwareDatetime | None = None
    bundle: str | None = None
    policy: str | None = None
    topic: str
    partition: int
    offset: int
    error: str
    original: Base64Bytes = Field(description="The message's first 64 KB, in Base64.")
    length: int = Field(description="The whole message's size in bytes.")
    sha256: str = Field(description="The whole message's hash.")


OUTPUT_SCHEMAS: dict[str, type[BaseModel]] = {
    topics.CREDIT_SCORES: CreditScore,
    topics.DROPOFF_SCORES: DropoffScore,
    topics.INTERVENTIONS: Intervention,
    topics.DEAD_LETTERS: DeadLetter,
    topics.SHADOW_SCORES: CreditScore,
}
