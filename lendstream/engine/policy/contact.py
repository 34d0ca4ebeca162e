"""What the contact gate remembers about one person."""

import msgspec

from lendstream.engine.policy.signals import Request, Signal
from lendstream.times import DAY_MS, NEVER

WEEK_MS = 7 * DAY_MS
# How long a low chance of drawing is remembered while the approval is awaited.
APPROVAL_MEMORY_MS = 90 * DAY_MS


class Contact(msgspec.Struct, array_like=True):
    # By channel: whether it is allowed, and since when.
    consent: dict[str, tuple[bool, int]] = msgspec.field(default_factory=dict)
    time_zone: tuple[str, int] | None = None
    # When the person last gave consent or did something that the gate heard of.
    active_ms: int = -NEVER
    # The past week's contacts, held-out ones included, so that both arms meet the same caps.
    contacted_ms: list[int] = msgspec.field(default_factory=list)
    # By application: the chance of a draw, and when it was scored.
    unlikely_draws: dict[str, tuple[float, int]] = msgspec.field(default_factory=dict)
    # The latest applications known to be submitted, kept as long as consent is, and so longer than their journeys.
    submitted: list[str] = msgspec.field(default_factory=list)
    # Requests that are not yet due, or are deferred past quiet hours, earliest first.
    waiting: list[Request] = msgspec.field(default_factory=list)
    unheard: list[Signal] = msgspec.field(default_factory=list)
    wake_ms: int = NEVER

    def forget_before(self, time_ms: int, consent_memory_ms: int) -> None:
        if self.active_ms + consent_memory_ms < time_ms:
            self.consent, self.time_zone, self.submitted = {}, None, []
        self.contacted_ms = [sent_ms for sent_ms in self.contacted_ms if sent_ms + WEEK_MS >= time_ms]
        if self.unlikely_draws:
            self.unlikely_draws = {
                application_id: draw
                for application_id, draw in self.unlikely_draws.items()
                if draw[1] + APPROVAL_MEMORY_MS >= time_ms
            }

    def next_due_ms(self, consent_memory_ms: int) -> int:
        """When there is next something to do, or NEVER once nothing is left to remember."""
        if self.waiting:
            return self.waiting[0].time_ms
        ends = [sent_ms + WEEK_MS for sent_ms in self.contacted_ms]
        ends += [scored_ms + APPROVAL_MEMORY_MS for _, scored_ms in self.unlikely_draws.values()]
        if self.consent or self.time_zone:
            ends.append(self.active_ms + consent_memory_ms)
        return max(ends, default=NEVER)
