"""The contact stage: turns rules' requests into interventions, past pause, consent, quiet hours, caps and holdout.

It runs after scoring, and hears each person's signals in the order in which they happened.
"""

from bisect import insort
from operator import attrgetter
from zoneinfo import ZoneInfo

from lendstream.config.policy import Channel, Policy
from lendstream.engine.outputs import Emitter
from lendstream.engine.plan import Plan
from lendstream.engine.policy.contact import (
    MAX_REMEMBERED,
    WEEK_MS,
    Consented,
    Contact,
    Contacted,
    Content,
    Decided,
    Erased,
    Request,
    Signal,
    Submitted,
    UnlikelyDraw,
)
from lendstream.engine.policy.gate import OpenPeriod, arm_of, open_period, variant_of
from lendstream.engine.stages.batches import Applied, Notice, Scored
from lendstream.engine.state import keys
from lendstream.engine.state.partition_state import PartitionState
from lendstream.engine.time.timers import NO_TIMER
from lendstream.engine.time.watermark import END_OF_TIME
from lendstream.events import Intervention
from lendstream.events.control import LIVE, REPLAYED, SILENT
from lendstream.events.encoding import output_id, output_struct
from lendstream.events.topics import APPLICANTS, INTERVENTIONS
from lendstream.times import DAY_MS, format_duration, format_time

_Intervention = output_struct(Intervention)


class ContactStage:
    def __init__(self, state: PartitionState, plan: Plan, out: Emitter) -> None:
        self._state, self._plan, self._out = state, plan, out
        self._policy, self._triggers, self._memory_ms = plan.policy, plan.triggers, plan.settings.consent_memory_ms
        self._channels, self._consents_unread = plan.policy.known_channels, False

    def run(self, applied: Applied, requests: list[Notice], scores: list[Scored], *, consents_unread: bool) -> None:
        """`requests` come from drop-off scores. With `consents_unread`, a refusal may be waiting to be read."""
        self._consents_unread = consents_unread
        concerned: dict[str, Contact] = {}

        def contact_of(applicant_id: str) -> Contact:
            if applicant_id not in concerned:
                concerned[applicant_id] = self._state.contacts.get(keys.contact(applicant_id)) or Contact()
            return concerned[applicant_id]

        for applicant_id in applied.woken:
            contact_of(applicant_id).wake_ms = NO_TIMER
        for notice in sorted(applied.notices + requests, key=attrgetter("position")):
            contact_of(notice.applicant_id).unheard.append(notice.signal)
        for scored in scores:
            self._on_score(contact_of(scored.pending.applicant_id), scored)
        for applicant_id, contact in concerned.items():
            self._settle(applicant_id, contact, applied.fired_before_ms)

    def _on_score(self, contact: Contact, scored: Scored) -> None:
        """Completes the application's signal, which lets those behind it go on."""
        pending, time_ms = scored.pending, scored.pending.time_ms
        for signal in contact.unheard:
            if isinstance(signal, Submitted) and signal.event_id == pending.event_id:
                signal.awaits_score, signal.p_draw = False, None if pending.decided else scored.assessment.p_draw
                signal.is_referred, signal.reminders = scored.assessment.decision == "refer", scored.firings.reminders
                signal.alerts = [
                    Request(
                        time_ms,
                        time_ms,
                        pending.application_id,
                        each.rule,
                        each.reason,
                        pending.mode is not LIVE,
                        each.content,
                    )
                    for each in scored.firings.alerts
                ]

    def _settle(self, applicant_id: str, contact: Contact, until_ms: int) -> None:
        """Hears the person's signals up to the first that awaits a score, then sets their timer and stores them."""
        heard = 0
        for signal in contact.unheard:
            if isinstance(signal, Submitted) and signal.awaits_score:
                break
            self._hear(applicant_id, contact, signal)
            heard += 1
        del contact.unheard[:heard]
        key, due_ms = keys.contact(applicant_id), NO_TIMER
        if not contact.unheard:
            self._advance(applicant_id, contact, until_ms)
            due_ms = contact.next_due_ms(self._memory_ms)
        contact.wake_ms = self._state.timers.move(key, contact.wake_ms, due_ms)
        if contact.unheard or due_ms != NO_TIMER:
            self._state.contacts.put(key, contact)
        else:
            self._state.contacts.delete(key)

    def _hear(self, applicant_id: str, contact: Contact, signal: Signal) -> None:
        self._advance(applicant_id, contact, signal.time_ms)
        contact.active_ms = max(contact.active_ms, signal.time_ms)
        match signal:
            case Request():
                self._judge(applicant_id, contact, signal)
            case Submitted():
                self._on_submission(applicant_id, contact, signal)
            case Decided():
                self._on_outcome(applicant_id, contact, signal)
            case Consented():
                contact.note_consent(signal)
            case Erased():
                contact.erase()
            case Contacted():
                has_own_caps = (self._channels.get(signal.channel) or Channel()).has_own_caps
                counted_ms = contact.capped_ms.setdefault(signal.channel, []) if has_own_caps else contact.contacted_ms
                if signal.sent_ms not in counted_ms:
                    counted_ms.append(signal.sent_ms)

    def _advance(self, applicant_id: str, contact: Contact, time_ms: int) -> None:
        """Judges the waiting requests that are due before this time."""
        while contact.waiting and contact.waiting[0].time_ms < time_ms:
            request = contact.waiting.pop(0)
            contact.forget_before(request.time_ms, self._memory_ms)
            # A replay's timers end with it.
            if not request.replayed or request.time_ms < self._state.progress.last_mark_ms:
                self._judge(applicant_id, contact, request)
        contact.forget_before(time_ms, self._memory_ms)

    def _judge(self, applicant_id: str, contact: Contact, request: Request) -> None:
        policy, time_ms = self._policy, request.time_ms
        if (rule := policy.rules.get(request.rule)) is None:
            return  # The policy has dropped the rule since.
        channel = self._channels.get(rule.channel) or Channel()
        zone = ZoneInfo(contact.time_zone.name) if contact.time_zone else policy.time_zone
        any_time = OpenPeriod(time_ms, END_OF_TIME)
        opens_ms, closes_ms = open_period(time_ms, policy.quiet_hours, zone) if channel.keeps_quiet_hours else any_time
        consent = contact.consent.get(rule.channel)
        counted_ms = contact.capped_ms.get(rule.channel, []) if channel.has_own_caps else contact.contacted_ms
        if self._plan.deployment.is_paused_at(time_ms):
            obstacle = "paused"
        elif rule.trigger != "undrawn" and request.application_id in contact.submitted:
            obstacle = "submitted"
        elif request.obstacle:
            obstacle = request.obstacle
        elif not (consent.allowed if consent else not channel.needs_consent):
            obstacle = "no consent"
        elif self._may_have_refused(consent.given_ms if consent else END_OF_TIME):
            obstacle = "consent unknown"
        elif opens_ms >= request.fired_ms + rule.expires_after_ms:
            obstacle = "expired"
        elif opens_ms > time_ms:
            request.time_ms = opens_ms
            self._wait(applicant_id, contact, request)
            return
        elif cap := _cap_reached(channel if channel.has_own_caps else policy, counted_ms, time_ms):
            obstacle = cap
        else:
            counted_ms.append(time_ms)
            if channel.has_own_caps:
                contact.capped_ms[rule.channel] = counted_ms
            status = "holdout" if arm_of(applicant_id, policy) == "holdout" else "send"
            self._publish(applicant_id, request, status, request.reason, closes_ms)
            return
        self._publish(applicant_id, request, "suppressed", obstacle)

    def _may_have_refused(self, consented_ms: int) -> bool:
        """Whether a later refusal could be among input that is unread or lost."""
        lost = self._state.coverage.topics[APPLICANTS].lost_here
        return self._consents_unread or any(consented_ms < span.until_ms for span in lost)

    def _wait(self, applicant_id: str, contact: Contact, request: Request) -> None:
        if len(contact.waiting) < MAX_REMEMBERED:
            insort(contact.waiting, request, key=attrgetter("time_ms"))
        else:
            self._publish(applicant_id, request, "suppressed", "too many waiting")

    def _on_submission(self, applicant_id: str, contact: Contact, signal: Submitted) -> None:
        application_id, draws = signal.application_id, contact.unlikely_draws
        self._alert_staff(applicant_id, contact, signal)
        self._cancel(applicant_id, contact, signal, "submitted")
        contact.note_submitted(application_id)
        if signal.p_draw is not None:
            draws.pop(application_id, None)
            if self._triggers.unlikely_to_draw(signal.p_draw):
                draws[application_id] = UnlikelyDraw(signal.p_draw, signal.time_ms, signal.reminders)
            if len(draws) > MAX_REMEMBERED:
                del draws[next(iter(draws))]

    def _alert_staff(self, applicant_id: str, contact: Contact, signal: Submitted) -> None:
        """Staff pass no gate. They hear of a referral once, however many revisions are referred."""
        is_known = contact.note_referral(signal)
        for request in signal.alerts:
            if (rule := self._triggers.review.get(request.rule)) and not (rule.referrals and is_known):
                self._publish(applicant_id, request, "send", request.reason, event_id=signal.event_id)

    def _on_outcome(self, applicant_id: str, contact: Contact, signal: Decided) -> None:
        draw = contact.unlikely_draws.pop(signal.application_id, None)
        if signal.outcome != "abandoned":
            contact.note_submitted(signal.application_id)
        if signal.outcome != "approved":
            self._cancel(applicant_id, contact, signal, signal.outcome)
        elif draw and signal.mode is not SILENT:
            for rule in self._triggers.unlikely_to_draw(draw.p_draw):
                if rule not in draw.reminders and self._triggers.undrawn[rule].when is not None:
                    continue
                content = draw.reminders.get(rule) or Content(risk=1 - draw.p_draw)
                wait_ms = self._triggers.undrawn[rule].wait_ms
                reason = f"approved {format_duration(wait_ms)} ago, with a {draw.p_draw:.0%} chance of drawing"
                fired_ms = signal.time_ms + wait_ms
                # An approval that is sent late is judged when it arrives, and may have expired by then.
                time_ms = max(fired_ms, signal.arrived_ms)
                request = Request(
                    time_ms, fired_ms, signal.application_id, rule, reason, signal.mode is REPLAYED, content
                )
                self._wait(applicant_id, contact, request)

    def _cancel(self, applicant_id: str, contact: Contact, signal: Submitted | Decided, cause: str) -> None:
        """Drops the application's waiting requests. Only an outcome drops a reminder to draw."""
        for request in list(contact.waiting):
            is_ended = isinstance(signal, Decided) or request.rule not in self._triggers.undrawn
            if request.application_id == signal.application_id and is_ended:
                contact.waiting.remove(request)
                # One that has not fired yet was never an intervention.
                if request.fired_ms < request.time_ms and request.rule in self._policy.rules:
                    request.time_ms = max(signal.time_ms, request.fired_ms)
                    self._publish(applicant_id, request, "suppressed", cause)

    def _publish(
        self,
        applicant_id: str,
        request: Request,
        status: str,
        reason: str,
        closes_ms: int = END_OF_TIME,
        event_id: str = "",
    ) -> None:
        rule, application_id = self._policy.rules[request.rule], request.application_id
        arm = None if rule.trigger == "review" else arm_of(applicant_id, self._policy)
        intervention = _Intervention(
            id=output_id(INTERVENTIONS, applicant_id, application_id, request.rule, str(request.fired_ms), event_id),
            applicant_id=applicant_id,
            application_id=application_id,
            time=format_time(request.time_ms),
            bundle=self._plan.champion.bundle.version,
            policy=self._plan.policy_version,
            rule=request.rule,
            channel=rule.channel,
            status=status,
            reason=reason,
            # A delivery that is held up must not run into the next quiet hours.
            expires=format_time(min(request.fired_ms + rule.expires_after_ms, closes_ms)),
            replayed=request.replayed,
            trigger=rule.trigger,
            arm=arm,
            variant=None if arm == "holdout" else variant_of(applicant_id, request.rule, rule.variants, self._policy),
            last_action=request.content.last_action,
            risk=request.content.risk,
            fields=request.content.fields,
        )
        self._out.emit(INTERVENTIONS, intervention)
        self._out.result.tally.interventions[request.rule, status] += 1


def _cap_reached(caps: Channel | Policy, contacted_ms: list[int], time_ms: int) -> str | None:
    """Counts to both sides, since a late request may have been overtaken."""
    for name, cap, period_ms in ("daily cap", caps.max_per_day, DAY_MS), ("weekly cap", caps.max_per_week, WEEK_MS):
        if cap is not None and sum(abs(time_ms - sent_ms) < period_ms for sent_ms in contacted_ms) >= cap:
            return name
    return None
