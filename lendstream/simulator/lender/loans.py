"""What the legacy policy decides, and what every applicant would do with a loan, approved or not."""

import numpy as np
from numpy.random import Generator

from lendstream.simulator.lender.attempts import Period
from lendstream.simulator.lender.sampling import Array, Columns, around, happens, sigmoid
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, NEVER

INSTALMENT_MS = 30 * DAY_MS
# Of those who draw, the share that does so promptly, within 30 days.
_PROMPT_SHARE = 0.85


def draw_fates(rng: Generator, attempts: Columns, period: Period) -> Columns:
    """Each target and its true probability (`p_`), and the times that turn them into events."""
    count = len(attempts["person"])
    p_credit = _approval_chance(rng, attempts, period)
    referred = rng.random(count) < 0.3
    wait_ms = around(rng, np.where(referred, 5 * HOUR_MS, 2 * MINUTE_MS), 0.7, count).astype(np.int64)
    fates = {"p_credit": p_credit, "credit": happens(rng, p_credit), "decided_ms": attempts["end_ms"] + wait_ms}
    return fates | _drawing(rng, attempts, fates["decided_ms"]) | _repayment(rng, attempts)


def _approval_chance(rng: Generator, attempts: Columns, period: Period) -> Array:
    """A scorecard, plus an underwriter's impression that is never logged. Neither looks at account activity."""
    bureau = (np.nan_to_num(attempts["bureau_score"], nan=605) - 640) / 62
    delinquencies = np.minimum(np.nan_to_num(attempts["delinquencies_2y"]), 3)
    debt, jobless = attempts["debt_to_income"] - 0.3, attempts["employment"] == "unemployed"
    impression = 0.7 * attempts["character"] + 0.3 * attempts["reliability"] + rng.normal(0, 0.6, len(bureau))
    first = 1.1 + 1.7 * bureau - 0.5 * delinquencies - 3 * debt - 1.5 * jobless + 1.1 * impression
    # The second policy is stricter, and cares more for what the person can afford.
    second = (
        -0.5
        + 1.3 * bureau
        - 0.8 * delinquencies
        - 5 * debt
        - 2.5 * jobless
        - 1.1 * _burden(attempts, attempts["income"])
        + 0.8 * attempts["income_verified"]
        + 0.8 * impression
    )
    return sigmoid(np.where(attempts["end_ms"] < (period.policy_change_ms or NEVER), first, second))


def _burden(attempts: Columns, income: Array) -> Array:
    """The instalment against income, as a logarithm that is about 0 for a typical loan."""
    return np.asarray(np.log(attempts["amount"] / attempts["term_months"] / income / 0.055))


def _drawing(rng: Generator, attempts: Columns, decided_ms: Array) -> Columns:
    """Who draws the loan. Good risks have other offers and often go silent; those in trouble take the money."""
    count = len(decided_ms)
    p_draw = sigmoid(
        0.95
        - 0.45 * attempts["reliability"]
        + 0.7 * attempts["stress"]
        + 3 * (attempts["ring"] >= 0)
        - 0.9 * (attempts["channel"] == "marketplace")
        + 0.7 * (attempts["channel"] == "retailer")
        + 0.5 * np.isin(attempts["purpose"], ["bills", "medical"])
        - 0.3 * np.log(attempts["amount"] / 1300)
    )
    draws, prompt = happens(rng, p_draw), rng.random(count) < _PROMPT_SHARE
    delay_ms = np.where(prompt, rng.beta(0.5, 5, count) * 29, 30 + rng.beta(1, 2, count) * 59) * DAY_MS
    return {
        "p_draw_30": p_draw * _PROMPT_SHARE,
        "p_draw_90": p_draw,
        "draw_30": draws & prompt,
        "draw_90": draws,
        "drawn_ms": decided_ms + MINUTE_MS + delay_ms.astype(np.int64),
    }


def _repayment(rng: Generator, attempts: Columns) -> Columns:
    """Who defaults. `overdue_period` is the first unpaid instalment, or 0. Fraudsters mostly miss the very first."""
    fraud, income = attempts["ring"] >= 0, attempts["true_income"]
    stretched = np.maximum(attempts["debt_to_income"] - 0.4, 0)
    log_odds = (
        -2.75
        - 0.95 * attempts["reliability"]
        - 0.45 * attempts["character"]
        + 0.35 * _burden(attempts, income)
        + 2 * stretched
        + 0.5 * (attempts["employment"] == "unemployed")
        + 0.3 * np.isin(attempts["employment"], ["gig", "self_employed"])
        + 0.25 * (attempts["purpose"] == "debt")
        + 0.55 * np.log1p(attempts["gambling_30d"] / 50)
        + 0.45 * np.minimum(attempts["failed_payments_30d"], 3)
        + 0.3 * np.log1p(attempts["cash_14d"] / 100)
        - 0.6 * (np.minimum(attempts["deposits_30d"] / income, 1) - 0.5)
    )
    p_mob6 = np.where(fraud, 0.75, sigmoid(log_odds))
    periods = np.arange(1, attempts["term_months"].max(initial=6) + 1)
    overdue_by = 1 - (1 - p_mob6[:, None]) ** (periods / 6) ** np.where(fraud, 0.15, 0.9)[:, None]
    period = 1 + (overdue_by <= rng.random(len(fraud))[:, None]).sum(axis=1)
    repayment = {"overdue_period": np.where(period <= attempts["term_months"], period, 0)}
    for months in 1, 3, 6:
        repayment |= {f"p_mob{months}": overdue_by[:, months - 1], f"mob{months}": period <= months}
    return repayment
