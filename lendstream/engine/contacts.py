"""The policy stage: passes each person's signals through the contact gate, once the models have scored the step."""

from operator import itemgetter

from lendstream.engine import keys
from lendstream.engine.agenda import Agenda
from lendstream.engine.context import Context
from lendstream.engine.policy.contact import Contact
from lendstream.engine.policy.gate import Gate
from lendstream.engine.policy.signals import Signal, Submitted
from lendstream.engine.table import Table
from lendstream.times import NEVER


class Contacts:
    def __init__(self, context: Context, timers: Agenda) -> None:
        self._timers = timers
        self._consent_memory_ms = context.config.engine.consent_memory_ms
        self._table = Table(context.store, Contact)
        self.gate = Gate(context)
        # The number of the step's scored actions that came before; whether the next one is the cause; who; what.
        self.signals: list[tuple[int, bool, str, Signal]] = []
        # The chance of a draw, by applicant and by the application's event id.
        self.scored: list[tuple[str, str, float | None]] = []
        self._concerned: dict[str, Contact] = {}

    def wake(self, applicant_id: str) -> None:
        self._open(applicant_id).wake_ms = NEVER

    def run(self, until_ms: int) -> None:
        if not (self.signals or self.scored or self._concerned):
            return
        self.signals.sort(key=itemgetter(0, 1))
        for _, _, applicant_id, signal in self.signals:
            self._open(applicant_id).unheard.append(signal)
        for applicant_id, event_id, p_draw in self.scored:
            for signal in self._open(applicant_id).unheard:
                if isinstance(signal, Submitted) and signal.event_id == event_id:
                    signal.awaits_score, signal.p_draw = False, p_draw
        for applicant_id, contact in self._concerned.items():
            self._settle(applicant_id, contact, until_ms)
        self.signals.clear()
        self.scored.clear()
        self._concerned.clear()

    def save(self) -> None:
        self._table.save()

    def _open(self, applicant_id: str) -> Contact:
        if applicant_id not in self._concerned:
            self._concerned[applicant_id] = self._table.get(keys.contact(applicant_id)) or Contact()
        return self._concerned[applicant_id]

    def _settle(self, applicant_id: str, contact: Contact, until_ms: int) -> None:
        heard = 0
        for signal in contact.unheard:
            if isinstance(signal, Submitted) and signal.awaits_score:
                break
            self.gate.hear(applicant_id, contact, signal)
            heard += 1
        del contact.unheard[:heard]
        key, due_ms = keys.contact(applicant_id), NEVER
        if not contact.unheard:
            self.gate.advance(applicant_id, contact, until_ms)
            due_ms = contact.next_due_ms(self._consent_memory_ms)
        contact.wake_ms = self._timers.move(key, contact.wake_ms, due_ms)
        if contact.unheard or due_ms != NEVER:
            self._table.put(key, contact)
        else:
            self._table.delete(key)
