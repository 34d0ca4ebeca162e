"""Each time that a person sets out to borrow: when, through which channel, and the application's 32 fields."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lendstream.simulator.lender.sampling import Array, Columns, around, happens, pick, sigmoid, take
from lendstream.times import DAY_MS, HOUR_MS

# Each field, and the share of applications that leave it empty. Thin credit files and the like add more gaps.
FIELD_GAPS = {
    "amount": 0, "term_months": 0, "purpose": 0.03, "channel": 0,
    "income": 0.04, "income_verified": 0, "employment": 0.01, "employment_years": 0.07, "industry": 0.12,
    "housing": 0.02, "housing_cost": 0.10, "years_at_address": 0.06, "region": 0, "education": 0.15,
    "dependants": 0.05, "age": 0, "gender": 0.04, "marital_status": 0.06,
    "bureau_score": 0, "credit_history_years": 0, "open_accounts": 0, "delinquencies_2y": 0,
    "months_since_delinquency": 0, "inquiries_6m": 0, "utilisation": 0, "debt_to_income": 0.05, "has_credit_card": 0,
    "email_domain": 0, "device_type": 0, "device_id": 0.01, "phone": 0.02, "bank_account": 0.01,
}  # fmt: skip
# Partners send finished applications, so only the lender's own form leaves a journey.
_CHANNELS = {"direct": 0.55, "marketplace": 0.31, "retailer": 0.14}
_PURPOSES = {"bills": 0.24, "debt": 0.22, "car": 0.15, "home": 0.13, "medical": 0.1, "goods": 0.1, "travel": 0.06}
_EMAIL_DOMAINS = {"webmail": 0.72, "provider": 0.14, "work": 0.09, "school": 0.03, "disposable": 0.02}
_RETURN_SHARE = 0.13


@dataclass(frozen=True)
class Period:
    """The days in which people start to apply. Their accounts are active for some weeks before."""

    days: int
    end_ms: int
    steady: bool

    @property
    def start_ms(self) -> int:
        return self.end_ms - self.days * DAY_MS

    @property
    def policy_change_ms(self) -> int | None:
        return None if self.steady else (self.start_ms + self.end_ms) // 2


def draw_attempts(rng: Generator, people: Columns, period: Period) -> Columns:
    """A row per attempt, with its person's columns. `stress` is a hidden, passing money trouble."""
    row, number, day = _schedule(rng, people, period.days)
    attempts = take(people, row) | {"attempt": number}
    count = len(row)
    local_hour = rng.normal(15, 4, count)
    hour = (local_hour - attempts["utc_offset_hours"] - period.start_ms % DAY_MS / HOUR_MS) % 24
    attempts["start_ms"] = period.start_ms + day * DAY_MS + (hour * HOUR_MS).astype(np.int64)
    attempts["stress"] = rng.gamma(2, 0.5, count) * happens(rng, sigmoid(-0.9 - 0.3 * attempts["reliability"]))
    attempts |= _request(rng, attempts)
    return attempts | _credit_file(rng, attempts)


def _schedule(rng: Generator, people: Columns, days: int) -> tuple[Array, Array, Array]:
    """Each attempt's person, its number for that person, and its day."""
    ring, rows = people["ring"], np.arange(len(people["ring"]))
    day = rng.integers(0, days, len(rows))
    members = ring >= 0
    # A ring strikes within two weeks.
    day[members] = (day[ring[members] - people["person"][0]] + rng.integers(0, 14, members.sum())) % days
    rounds = [(rows, np.full(len(rows), 1), day)]
    while len(rows):
        day = day + 30 + around(rng, 90, 0.7, len(rows)).astype(np.int64)
        returns = (rng.random(len(rows)) < _RETURN_SHARE) & (day < days) & (ring[rows] < 0)
        rows, day = rows[returns], day[returns]
        rounds.append((rows, np.full(len(rows), len(rounds) + 1), day))
    row, number, day = map(np.concatenate, zip(*rounds, strict=True))
    return row, number, day


def _request(rng: Generator, attempts: Columns) -> Columns:
    """What the person asks for and says. Fraudsters overstate their income and ask for more."""
    count, fraud, income = len(attempts["ring"]), attempts["ring"] >= 0, attempts["true_income"]
    adult_years, reliability = attempts["age"] - 17, attempts["reliability"]
    working = ~np.isin(attempts["employment"], ["unemployed", "retired"])
    amount = around(rng, 1300 * (income / 3000) ** 0.4 * np.where(fraud, 1.4, 1), 0.65, count)
    job_years = np.minimum(around(rng, 2.8 * np.exp(0.3 * reliability), 0.9, count), adult_years)
    disposable = happens(rng, 0.12 * fraud)
    return {
        "amount": (np.clip(amount, 200, 10_000) / 50).round() * 50,
        "term_months": np.array([6, 9, 12])[np.digitize(around(rng, amount, 0.5, count), [1100, 2000])],
        "purpose": pick(rng, _PURPOSES, count),
        "channel": pick(rng, _CHANNELS, count),
        "income": around(rng, income * np.where(fraud, 1.35, 1.04), 0.1, count).round(-1),
        "income_verified": happens(rng, np.where(fraud, 0.35, 0.62)),
        "employment_years": np.where(working, job_years.round(1), np.nan),
        "housing_cost": around(rng, income * np.where(attempts["housing"] == "family", 0.08, 0.28), 0.3, count).round(),
        "years_at_address": np.minimum(around(rng, 3.5 * np.exp(0.15 * reliability), 1, count), adult_years).round(1),
        "email_domain": np.where(disposable, "disposable", pick(rng, _EMAIL_DOMAINS, count)),
    }


def _credit_file(rng: Generator, attempts: Columns) -> Columns:
    """The bureau's noisy view of reliability. Fraudsters borrow a clean identity; the young often have no file."""
    count, age = len(attempts["age"]), attempts["age"]
    record = np.where(attempts["ring"] >= 0, rng.normal(0.5, 0.6, count), attempts["reliability"])
    delinquencies = rng.poisson(0.35 * np.exp(-0.8 * record))
    has_card = happens(rng, sigmoid(0.8 + 0.5 * record))
    on_file = {
        "bureau_score": np.clip(640 + 48 * record + rng.normal(0, 40, count), 300, 850).round(),
        "credit_history_years": ((age - 18) * rng.beta(4, 2.5, count)).round(1),
        "open_accounts": rng.poisson(2 + np.minimum(age - 18, 25) / 7),
        "delinquencies_2y": delinquencies,
        "months_since_delinquency": np.where(delinquencies > 0, rng.integers(1, 25, count), np.nan),
        "inquiries_6m": rng.poisson(np.exp(0.1 - 0.3 * record + 0.15 * attempts["stress"])),
        "utilisation": np.where(has_card, sigmoid(rng.normal(0.1 - 0.6 * record, 1)).round(2), np.nan),
    }
    thin = happens(rng, sigmoid(-1.2 - (age - 20) / 9))
    return {name: np.where(thin, np.nan, values) for name, values in on_file.items()} | {
        "debt_to_income": np.minimum(around(rng, 0.27 * np.exp(-0.15 * record), 0.4, count), 1.5).round(2),
        "has_credit_card": has_card & ~thin,
    }
