"""The gate that every contact passes: pause, consent, quiet hours, expiry, caps and the holdout."""

from bisect import insort
from zoneinfo import ZoneInfo

from lendstream.engine.arrivals import REPLAYED, SILENT
from lendstream.engine.context import Context
from lendstream.engine.policy.contact import WEEK_MS, Contact
from lendstream.engine.policy.holdout import arm_of
from lendstream.engine.policy.quiet_hours import open_period
from lendstream.engine.policy.signals import Consented, Decided, Request, Signal, Submitted
from lendstream.events.topics import INTERVENTIONS
from lendstream.times import DAY_MS, format_duration, format_time

# Keeps one person's record small, however many journeys a bot starts.
MAX_REMEMBERED = 32


class Gate:
    def __init__(self, context: Context) -> None:
        self._policy, self._triggers = context.config.policy, context.triggers
        self._consent_memory_ms = context.config.engine.consent_memory_ms
        self._roster, self._progress, self._outputs = context.roster, context.progress, context.outputs

    def hear(self, applicant_id: str, contact: Contact, signal: Signal) -> None:
        self.advance(applicant_id, contact, signal.time_ms)
        contact.active_ms = max(contact.active_ms, signal.time_ms)
        if isinstance(signal, Request):
            self._judge(applicant_id, contact, signal)
        elif isinstance(signal, Submitted):
            self._cancel(applicant_id, contact, signal.application_id, "submitted", False, signal.time_ms)
            is_new = _note_submitted(contact, signal.application_id)
            if is_new and signal.p_draw is not None and self._triggers.unlikely_to_draw(signal.p_draw):
                contact.unlikely_draws[signal.application_id] = signal.p_draw, signal.time_ms
                if len(contact.unlikely_draws) > MAX_REMEMBERED:
                    del contact.unlikely_draws[next(iter(contact.unlikely_draws))]
        elif isinstance(signal, Decided):
            self._on_outcome(applicant_id, contact, signal)
        elif isinstance(signal, Consented):
            _update_consent(contact, signal)
        else:
            contact.consent, contact.time_zone, contact.submitted = {}, None, []
            contact.contacted_ms, contact.unlikely_draws, contact.waiting = [], {}, []

    def advance(self, applicant_id: str, contact: Contact, time_ms: int) -> None:
        """Judges the waiting requests that are due before this time."""
        while contact.waiting and contact.waiting[0].time_ms < time_ms:
            request = contact.waiting.pop(0)
            contact.forget_before(request.time_ms, self._consent_memory_ms)
            if self._stands(request):
                self._judge(applicant_id, contact, request)
        contact.forget_before(time_ms, self._consent_memory_ms)

    def alert_staff(self, applicant_id: str, request: Request, event_id: str) -> None:
        self._publish(applicant_id, request, "send", request.reason, event_id=event_id)

    def _stands(self, request: Request) -> bool:
        """A replay's timers end with it, and a rule's timers end when the policy drops it."""
        in_time = not request.replayed or request.time_ms < self._progress.last_mark_ms
        return in_time and request.rule in self._policy.rules

    def _judge(self, applicant_id: str, contact: Contact, request: Request) -> None:
        if (rule := self._policy.rules.get(request.rule)) is None:
            return
        policy, time_ms = self._policy, request.time_ms
        zone = ZoneInfo(contact.time_zone[0]) if contact.time_zone else policy.time_zone
        opens_ms, closes_ms = open_period(time_ms, policy.quiet_hours, zone)
        if self._roster.paused:
            obstacle = "paused"
        elif rule.trigger != "undrawn" and request.application_id in contact.submitted:
            obstacle = "submitted"
        elif not contact.consent.get(rule.channel, (False,))[0]:
            obstacle = "no consent"
        elif opens_ms >= request.fired_ms + rule.expires_after_ms:
            obstacle = "expired"
        elif opens_ms > time_ms:
            request.time_ms = opens_ms
            self._wait(applicant_id, contact, request)
            return
        elif _count_near(contact.contacted_ms, time_ms, DAY_MS) >= policy.max_per_day:
            obstacle = "daily cap"
        elif _count_near(contact.contacted_ms, time_ms, WEEK_MS) >= policy.max_per_week:
            obstacle = "weekly cap"
        else:
            contact.contacted_ms.append(time_ms)
            status = "holdout" if arm_of(applicant_id, policy) == "holdout" else "send"
            self._publish(applicant_id, request, status, request.reason, closes_ms)
            return
        self._publish(applicant_id, request, "suppressed", obstacle)

    def _wait(self, applicant_id: str, contact: Contact, request: Request) -> None:
        if len(contact.waiting) < MAX_REMEMBERED:
            insort(contact.waiting, request, key=lambda waiting: waiting.time_ms)
        else:
            self._publish(applicant_id, request, "suppressed", "too many waiting")

    def _on_outcome(self, applicant_id: str, contact: Contact, signal: Decided) -> None:
        draw = contact.unlikely_draws.pop(signal.application_id, None)
        if signal.outcome != "abandoned":
            _note_submitted(contact, signal.application_id)
        if signal.outcome != "approved":
            self._cancel(applicant_id, contact, signal.application_id, signal.outcome, True, signal.time_ms)
        elif draw and signal.mode != SILENT:
            for name in self._triggers.unlikely_to_draw(draw[0]):
                wait_ms = self._triggers.undrawn[name].wait_ms
                reason = f"approved {format_duration(wait_ms)} ago, with a {draw[0]:.0%} chance of drawing"
                due_ms = signal.time_ms + wait_ms
                request = Request(due_ms, due_ms, signal.application_id, name, reason, signal.mode == REPLAYED)
                self._wait(applicant_id, contact, request)

    def _cancel(
        self, applicant_id: str, contact: Contact, application_id: str, cause: str, undrawn: bool, time_ms: int
    ) -> None:
        for request in list(contact.waiting):
            if request.application_id == application_id and (undrawn or request.rule not in self._triggers.undrawn):
                contact.waiting.remove(request)
                # One that has not fired yet was never an intervention.
                if request.fired_ms < request.time_ms and request.rule in self._policy.rules:
                    request.time_ms = max(time_ms, request.fired_ms)
                    self._publish(applicant_id, request, "suppressed", cause)

    def _publish(
        self,
        applicant_id: str,
        request: Request,
        status: str,
        reason: str,
        closes_ms: int | None = None,
        event_id: str = "",
    ) -> None:
        rule = self._policy.rules[request.rule]
        expires_ms = request.fired_ms + rule.expires_after_ms
        fields = {
            "rule": request.rule,
            "channel": rule.channel,
            "status": status,
            "reason": reason,
            # A delivery that is held up must not run into the next quiet hours.
            "expires": format_time(min(expires_ms, closes_ms or expires_ms)),
            "replayed": request.replayed,
            "trigger": rule.trigger,
            "arm": None if rule.trigger == "review" else arm_of(applicant_id, self._policy),
        }
        cause = request.application_id, request.rule, str(request.fired_ms), event_id
        self._outputs.emit(INTERVENTIONS, cause, applicant_id, request.application_id, request.time_ms, fields)
        self._outputs.result.tally.interventions[request.rule, status] += 1


def _note_submitted(contact: Contact, application_id: str) -> bool:
    """Whether this is news. Without consent nobody is contacted, so there is nothing to prevent."""
    is_new = application_id not in contact.submitted
    if is_new and contact.consent:
        contact.submitted = [*contact.submitted, application_id][-MAX_REMEMBERED:]
    return is_new


def _count_near(contacted_ms: list[int], time_ms: int, period_ms: int) -> int:
    """A late request counts the contacts after it too."""
    return sum(abs(time_ms - sent_ms) < period_ms for sent_ms in contacted_ms)


def _update_consent(contact: Contact, signal: Consented) -> None:
    """The latest word wins, whichever arrives first. On a tie, a refusal does."""
    for channel, allowed in signal.consent.items():
        known = contact.consent.get(channel)
        if known is None or (signal.given_ms, not allowed) > (known[1], not known[0]):
            contact.consent[channel] = allowed, signal.given_ms
    for channel in sorted(contact.consent, key=lambda channel: contact.consent[channel][1])[:-MAX_REMEMBERED]:
        del contact.consent[channel]
    if signal.time_zone and (contact.time_zone is None or signal.given_ms >= contact.time_zone[1]):
        contact.time_zone = signal.time_zone, signal.given_ms
