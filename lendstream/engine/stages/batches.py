"""What the stages of a step hand to one another."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from lendstream.engine.policy.assessment import Assessment
from lendstream.engine.policy.contact import Signal
from lendstream.engine.state.records import Journey, Pending
from lendstream.engine.time.merge import Arrival
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.features.online.window_store import View


class Action(msgspec.Struct, gc=False):
    """One of a journey's first steps, which the drop-off model is to score."""

    journey: Journey
    # The journey's memory before this batch.
    memory: bytes
    step: int
    arrival: Arrival
    # False if it came so late that its risk is no reason to contact anyone.
    is_timely: bool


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
