"""The lender's application form, and how people go through it: many at once, a field at a time.

Whether a person leaves is decided as they go, from a hidden commitment, the page and the errors that they have met.
Commitment and skill also colour what they do, which is all that a model gets to see.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from lendstream.simulator.lender.sampling import Array, Columns, around, happens, sigmoid
from lendstream.times import DAY_MS, HOUR_MS, SECOND_MS


class Page(NamedTuple):
    name: str
    fields: str
    # Log-odds, against an ordinary page, of leaving at each field.
    hurdle: float = 0
    # The chance of having to come back later, say with a document.
    pause: float = 0.01
    # Verbs that belong to this page alone, and the chance of each.
    extras: tuple[tuple[str, float], ...] = ()


PAGES = (
    Page("loan", "amount term purpose payday", 0.0, extras=(("use_calculator", 0.4),)),
    Page("person", "first_name last_name birth_date gender marital_status dependants", -0.4, 0.05),
    Page("contact", "email phone password contact_hours", 0.2, 0.08, (("confirm_phone", 0.9),)),
    Page("identity", "ssn id_type id_number citizenship", 1.3, 0.2),
    Page("address", "street city state zip housing housing_cost move_in_date", -0.3, 0.04),
    Page("work", "employment employer industry job_title start_date work_phone", -0.5, 0.06),
    Page("income", "income pay_frequency other_income expenses debts", -0.2, 0.14),
    Page("bank", "bank_name account_type routing_number account_number", 0.0, 0.22, (("connect_bank", 0.7),)),
    Page("documents", "id_front id_back selfie pay_stub bank_statement", -0.5, 0.5, (("retake_photo", 0.3),)),
    Page("references", "reference_name reference_phone relationship education", -1.2, 0.08),
    Page("review", "autopay credit_check privacy terms signature", -1.0, 0.12, (("download_agreement", 0.3),)),
)
# Fields that take many people several tries.
AWKWARD_FIELDS = {
    "password", "ssn", "id_number", "start_date", "routing_number", "account_number", "id_front", "selfie", "pay_stub",
    "bank_statement",
}  # fmt: skip
OPTIONAL_FIELDS = {"gender", "marital_status", "contact_hours", "industry", "work_phone", "other_income", "education"}

VERBS = (
    *("start_application", "save_for_later", "resume_application", "submit_application"),
    *("view_rates", "view_faq", "open_chat"),
    *(f"{verb}_{page.name}" for page in PAGES for verb in ("view", "save", "back_to")),
    *(verb for page in PAGES for verb, _ in page.extras),
    *(
        f"{verb}_{field}"
        for page in PAGES
        for field in page.fields.split()
        for verb in ("focus", "enter", "error", "help")
    ),
)
# A nudge wins back this share of those who would leave, and puts off this share of those who would finish.
NUDGE_WINS_BACK = 0.25
NUDGE_PUTS_OFF = 0.01

_CODES = {verb: code for code, verb in enumerate(VERBS)}
_LEAVING_LOG_ODDS = -6.62
_LONGEST_PAUSE_MS = 12 * DAY_MS


def walk_form(rng: Generator, attempts: Columns) -> tuple[Columns, Columns]:
    """The actions (`row` in attempts, `verb` in VERBS, `time`), and how each attempt ends, with and without a nudge."""
    walk = _Walk(rng, attempts)
    walk.act("start_application", walk.present)
    for number, page in enumerate(PAGES):
        walk.fill_page(page, PAGES[number - 1] if number else None)
    walk.act("submit_application", walk.present)
    completes = walk.present | (attempts["channel"] != "direct")
    swayed = happens(rng, np.where(completes, NUDGE_PUTS_OFF, NUDGE_WINS_BACK))
    rows, verbs, times = map(np.concatenate, zip(*walk.log, strict=True))
    return {"row": rows, "verb": verbs, "time": times}, {
        "end_ms": walk.time_ms + SECOND_MS,
        "completes": completes,
        "completes_if_nudged": completes ^ swayed,
        "cancels": ~completes & (rng.random(len(completes)) < 0.08),
    }


class _Walk:
    def __init__(self, rng: Generator, attempts: Columns) -> None:
        self.rng, self.count = rng, len(attempts["channel"])
        self.log: list[tuple[Array, Array, Array]] = []
        self.present = attempts["channel"] == "direct"
        self.time_ms = attempts["start_ms"].copy()
        self.frustration = np.zeros(self.count)
        mobile, practised = attempts["device_type"] == "mobile", (attempts["attempt"] > 1) | (attempts["ring"] >= 0)
        self.doubt = (
            rng.normal(size=self.count)
            + 0.45 * np.log(attempts["amount"] / 1300)
            + 0.3 * (mobile - 0.6)
            - 0.5 * practised
            - 0.2 * attempts["stress"]
        )
        self.clumsiness = rng.normal(0, 0.6, self.count) + 0.3 * mobile + (attempts["age"] - 38) / 60 - 0.4 * practised
        self.pace_ms = around(rng, 9 * SECOND_MS * np.exp(0.25 * self.doubt + 0.3 * self.clumsiness), 0.3, self.count)
        self.autofill = rng.beta(2.1, 4, self.count)

    def some(self, probability: Array | float, among: Array | None = None) -> Array:
        return np.asarray((self.present if among is None else among) & (self.rng.random(self.count) < probability))

    def act(self, verb: str, who: Array, slowness: float = 1) -> None:
        rows = np.flatnonzero(who)
        self.time_ms[rows] += 200 + around(self.rng, slowness * self.pace_ms[rows], 0.8, len(rows)).astype(np.int64)
        self.log.append((rows, np.full(len(rows), _CODES[verb]), self.time_ms[rows]))

    def fill_page(self, page: Page, previous: Page | None) -> None:
        self.act(f"view_{page.name}", self.present, 0.3)
        for verb, chance in ("view_rates", 0.055), ("view_faq", 0.03), ("open_chat", 0.008):
            self.act(verb, self.some(chance * np.exp(0.9 * self.doubt)), 3)
        self.break_off(page, self.some(page.pause * np.exp(0.2 * self.doubt)), 16 * HOUR_MS)
        for field in page.fields.split():
            self.fill_field(field)
            self.consider_leaving(page)
        for verb, chance in page.extras:
            self.act(verb, self.some(chance), 3)
        if previous:
            self.go_back(page, previous, self.some(0.06 * np.exp(0.5 * self.doubt)))
        self.act(f"save_{page.name}", self.present, 0.5)
        self.frustration *= 0.7

    def fill_field(self, field: str) -> None:
        who = self.some(sigmoid(0.6 - 0.5 * self.doubt)) if field in OPTIONAL_FIELDS else self.present
        typing = self.some(1 - self.autofill, who)
        self.act(f"focus_{field}", typing, 0.4)
        self.act(f"help_{field}", self.some(0.015 * np.exp(0.35 * self.doubt + 0.6 * self.clumsiness), typing), 2)
        self.act(f"enter_{field}", who)
        error_chance = sigmoid(self.clumsiness + (-2.1 if field in AWKWARD_FIELDS else -3.7))
        for _ in range(3):
            typing = self.some(error_chance, typing)
            self.frustration += typing
            self.act(f"error_{field}", typing, 0.1)
            self.act(f"enter_{field}", typing, 1.5)
            error_chance = np.maximum(error_chance, 0.25)

    def go_back(self, page: Page, previous: Page, who: Array) -> None:
        self.act(f"back_to_{previous.name}", who)
        for field in previous.fields.split():
            self.act(f"enter_{field}", self.some(0.25, who), 1.5)
        self.act(f"view_{page.name}", who)

    def break_off(self, page: Page, who: Array, median_ms: int) -> None:
        """A pause, and a return visit."""
        self.act("save_for_later", self.some(0.35, who))
        pause_ms = np.minimum(around(self.rng, median_ms, 1.2, who.sum()), _LONGEST_PAUSE_MS)
        self.time_ms[who] += pause_ms.astype(np.int64)
        self.act("resume_application", who)
        self.act(f"view_{page.name}", who, 0.3)

    def consider_leaving(self, page: Page) -> None:
        log_odds = _LEAVING_LOG_ODDS + page.hurdle + 1.4 * self.doubt + 0.3 * np.minimum(self.frustration, 5)
        leaving = self.some(sigmoid(log_odds))
        self.present = self.present & ~leaving
        # Many come back for one more look before they give up.
        self.break_off(page, self.some(0.4, leaving), 3 * HOUR_MS)
