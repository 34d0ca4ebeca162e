"""What the contact stage is told about a person, and what it remembers of them."""

import msgspec
from msgspec import field

from lendstream.engine.time.timers import NO_TIMER
from lendstream.engine.time.watermark import START_OF_TIME
from lendstream.events.consent import Consent, updated
from lendstream.events.control import Mode
from lendstream.events.values import Value
from lendstream.times import DAY_MS

WEEK_MS = 7 * DAY_MS
# How long a low chance of drawing or a referral is remembered while the outcome is awaited.
APPROVAL_MEMORY_MS = 90 * DAY_MS
# Keeps one person's record small, however many journeys a bot starts.
MAX_REMEMBERED = 32


class Content(msgspec.Struct, frozen=True, array_like=True):
    """What an intervention carries for its message."""

    last_action: str | None = None
    risk: float | None = None
    fields: dict[str, Value] = field(default_factory=dict)


class _Signal(msgspec.Struct, array_like=True):
    time_ms: int


class Request(_Signal, tag=1):
    """A rule asks for a contact. It fired at `fired_ms`, and is next looked at at `time_ms`."""

    fired_ms: int
    application_id: str
    rule: str
    reason: str
    replayed: bool
    content: Content = field(default_factory=Content)
    # Set if nobody is to be contacted, whatever the gate would say.
    obstacle: str | None = None


class Submitted(_Signal, tag=2):
    """A version of an application has come."""

    application_id: str
    event_id: str
    # Until its score is in, later signals wait, so that their outcome does not depend on how long that takes.
    awaits_score: bool
    p_draw: float | None = None
    is_referred: bool = False
    # What its score asks for: alerts to staff now, and by rule a reminder if it is approved and not drawn.
    alerts: list[Request] = field(default_factory=list)
    reminders: dict[str, Content] = field(default_factory=dict)


class Decided(_Signal, tag=3):
    """An outcome has come."""

    application_id: str
    outcome: str
    mode: Mode
    arrived_ms: int = START_OF_TIME


class Consented(_Signal, tag=4):
    """A change of consent or time zone. A late one is heard at the partition's clock, but ranks by `given_ms`."""

    given_ms: int
    consent: dict[str, bool]
    time_zone: str | None
    live: bool = False


class Erased(_Signal, tag=5):
    """The person has been erased."""


class Contacted(_Signal, tag=6):
    """A warm replay tells of a contact that another prefix made."""

    sent_ms: int
    channel: str


Signal = Request | Submitted | Decided | Consented | Erased | Contacted


class TimeZone(msgspec.Struct, frozen=True, array_like=True):
    name: str
    given_ms: int


class UnlikelyDraw(msgspec.Struct, frozen=True, array_like=True):
    p_draw: float
    scored_ms: int
    reminders: dict[str, Content] = field(default_factory=dict)


class Contact(msgspec.Struct, array_like=True):
    """One person's stored consent, past contacts and waiting requests."""

    # By channel.
    consent: dict[str, Consent] = field(default_factory=dict)
    time_zone: TimeZone | None = None
    # The time of the latest signal.
    active_ms: int = START_OF_TIME
    # The past week's contacts, held-out ones included, so that both arms meet the same caps.
    contacted_ms: list[int] = field(default_factory=list)
    # By application.
    unlikely_draws: dict[str, UnlikelyDraw] = field(default_factory=dict)
    # The latest applications known to be submitted, kept as long as consent is, and so longer than their journeys.
    submitted: list[str] = field(default_factory=list)
    # Requests that are not yet due, or are deferred past quiet hours, earliest first.
    waiting: list[Request] = field(default_factory=list)
    # Signals that wait behind an application's score.
    unheard: list[Signal] = field(default_factory=list)
    wake_ms: int = NO_TIMER
    # As `contacted_ms`, for each channel that has caps of its own.
    capped_ms: dict[str, list[int]] = field(default_factory=dict)
    # When each application whose referral staff know of was last scored.
    referred: dict[str, int] = field(default_factory=dict)

    def note_consent(self, signal: Consented) -> None:
        for channel, allowed in signal.consent.items():
            self.consent[channel] = updated(self.consent.get(channel), allowed, signal.given_ms, live=signal.live)
        for channel in sorted(self.consent, key=lambda channel: self.consent[channel].given_ms)[:-MAX_REMEMBERED]:
            del self.consent[channel]
        if signal.time_zone and (self.time_zone is None or signal.given_ms >= self.time_zone.given_ms):
            self.time_zone = TimeZone(signal.time_zone, signal.given_ms)

    def note_submitted(self, application_id: str) -> None:
        # Without consent nobody is contacted, so there is nothing to prevent.
        if self.consent and application_id not in self.submitted:
            self.submitted = [*self.submitted, application_id][-MAX_REMEMBERED:]

    def note_referral(self, signal: Submitted) -> bool:
        """Returns whether the application was referred before, and has been ever since."""
        was_referred = self.referred.pop(signal.application_id, None) is not None
        if signal.is_referred:
            self.referred[signal.application_id] = signal.time_ms
            if len(self.referred) > MAX_REMEMBERED:
                del self.referred[next(iter(self.referred))]
        return was_referred and signal.is_referred

    def erase(self) -> None:
        self.consent, self.time_zone, self.submitted = {}, None, []
        self.contacted_ms, self.unlikely_draws, self.waiting = [], {}, []
        self.capped_ms, self.referred = {}, {}

    def forget_before(self, time_ms: int, consent_memory_ms: int) -> None:
        if self.active_ms + consent_memory_ms < time_ms:
            self.consent, self.time_zone, self.submitted = {}, None, []
        self.contacted_ms = [sent_ms for sent_ms in self.contacted_ms if sent_ms + WEEK_MS >= time_ms]
        if self.capped_ms:
            self.capped_ms = {
                channel: recent
                for channel, times_ms in self.capped_ms.items()
                if (recent := [sent_ms for sent_ms in times_ms if sent_ms + WEEK_MS >= time_ms])
            }
        if self.referred:
            self.referred = {
                key: at_ms for key, at_ms in self.referred.items() if at_ms + APPROVAL_MEMORY_MS >= time_ms
            }
        if self.unlikely_draws:
            self.unlikely_draws = {
                application_id: draw
                for application_id, draw in self.unlikely_draws.items()
                if draw.scored_ms + APPROVAL_MEMORY_MS >= time_ms
            }

    def next_due_ms(self, consent_memory_ms: int) -> int:
        """When there is next something to do, or `NO_TIMER` once nothing is left to remember."""
        if self.waiting:
            return self.waiting[0].time_ms
        ends = [sent_ms + WEEK_MS for times_ms in (self.contacted_ms, *self.capped_ms.values()) for sent_ms in times_ms]
        ends += [scored_ms + APPROVAL_MEMORY_MS for scored_ms in self.referred.values()]
        ends += [draw.scored_ms + APPROVAL_MEMORY_MS for draw in self.unlikely_draws.values()]
        if self.consent or self.time_zone:
            ends.append(self.active_ms + consent_memory_ms)
        return max(ends, default=NO_TIMER)
