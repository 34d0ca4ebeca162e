"""What the stages of a step hand to one another."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from lendstream.engine.policy.assessment import Assessment
from lendstream.engine.policy.contact import Request, Signal
from lendstream.engine.policy.triggers import ApplicationFirings
from lendstream.engine.state.records import Journey, Pending
from lendstream.engine.time.merge import Arrival
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.events.values import Value
from lendstream.features.online.window_store import View
from lendstream.models.dropoff.return_model import Silence


class Action(msgspec.Struct, gc=False):
    """One of a journey's first steps, which the drop-off model is to score."""

    journey: Journey
    # The journey's memory before this batch.
    memory: bytes
    step: int
    arrival: Arrival
    # False if it came so late that its risk is no reason to contact anyone.
    is_timely: bool
    # The journey's kept attributes, as of this action.
    fields: dict[str, Value] | None


class Stall(NamedTuple):
    """A rule's silence has passed. Whether the rule fires is settled once the batch's actions have their scores."""

    journey: Journey
    # It takes its place among the notices at once, and is completed or withdrawn then.
    request: Request
    # The journey as it was at that moment. Its `p_dropoff` is from before this batch.
    silence: Silence
    fields: dict[str, Value] | None


class Viewed(NamedTuple):
    """An application, with its applicant's windows as they were when it came."""

    pending: Pending
    view: View


class Notice(msgspec.Struct, gc=False):
    """A signal for the contact stage."""

    # How many of the batch's actions came before it. Signals from their scores are sorted in by this.
    position: int
    applicant_id: str
    signal: Signal


@dataclass(slots=True)
class Applied:
    """The work that the applicant stage leaves for the later ones."""

    actions: list[Action] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    applications: list[Viewed] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    # The applicants whose contact timers have fired.
    woken: list[str] = field(default_factory=list)
    # Every timer before this time has fired.
    fired_before_ms: int = START_OF_TIME

    def signal(self, applicant_id: str, signal: Signal) -> None:
        self.notices.append(Notice(len(self.actions), applicant_id, signal))


class Scored(NamedTuple):
    """An application, with what the champion made of it."""

    pending: Pending
    assessment: Assessment
    firings: ApplicationFirings
