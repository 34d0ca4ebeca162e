"""Account activity around each attempt, outside the form, and the part of it that drives default."""

import numpy as np
from numpy.random import Generator

from lendstream.config.features import Velocity
from lendstream.simulator.lender.sampling import Array, Columns, around, happens, pick, sigmoid
from lendstream.times import DAY_MS

ACTIONS = ("login", "check_balance", "purchase", "deposit", "cash_withdrawal", "pay_bill", "payment_failed")
DAYS_BEFORE, _DAYS_AFTER = 60, 10
_SHOPS = {"groceries": 0.36, "fuel": 0.17, "dining": 0.19, "shopping": 0.18, "travel": 0.04, "health": 0.06}

# What default depends on, as the lender would define it in a config file.
DRIVERS = {
    name: Velocity.model_validate({"aggregate": aggregate, "field": field, "where": where, "window": window})
    for name, aggregate, field, where, window in [
        ("gambling_30d", "sum", "amount", {"action": "purchase", "category": "gambling"}, "30d"),
        ("failed_payments_30d", "count", None, {"action": "payment_failed"}, "30d"),
        ("cash_14d", "sum", "amount", {"action": "cash_withdrawal"}, "14d"),
        ("deposits_30d", "sum", "amount", {"action": "deposit"}, "30d"),
    ]
}


def draw_account_activity(rng: Generator, attempts: Columns) -> Columns:
    """A row for each event: its attempt's `row`, `action` (an index into ACTIONS), `time`, `amount` and `category`."""
    count, stress, income = len(attempts["stress"]), attempts["stress"], attempts["true_income"]
    use = around(rng, np.where(attempts["ring"] >= 0, 0.5, 1), 0.45, count)
    gambler = happens(rng, sigmoid(-2 - 0.3 * attempts["reliability"] + 0.7 * stress))
    parts = []

    def add(action: str, expected: Array, days: int, income_share: float = np.nan, category: str = "") -> Columns:
        row = np.repeat(np.arange(count), rng.poisson(expected))
        offset_ms = rng.integers(-days * DAY_MS, _DAYS_AFTER * DAY_MS, len(row))
        part = {
            "row": row,
            "action": np.full(len(row), ACTIONS.index(action)),
            "time": attempts["start_ms"][row] + offset_ms,
            "amount": around(rng, income_share * income[row], 0.7, len(row)).round(2),
            "category": np.full(len(row), category),
        }
        parts.append(part)
        return part

    # Habits, over the whole time.
    add("login", 4 * use, DAYS_BEFORE)
    add("check_balance", 1.5 * use, DAYS_BEFORE)
    purchases = add("purchase", 8.5 * use, DAYS_BEFORE, 0.015)
    purchases["category"] = pick(rng, _SHOPS, len(purchases["row"]))
    add("purchase", 2 * gambler, DAYS_BEFORE, 0.015, "gambling")
    add("deposit", 4.2 * np.exp(-0.35 * stress), DAYS_BEFORE, 0.25)
    add("cash_withdrawal", 1.2 * use, DAYS_BEFORE, 0.025)
    add("pay_bill", 1.8 * use, DAYS_BEFORE, 0.05)
    add("payment_failed", 0.25 * np.exp(-0.5 * attempts["reliability"]), DAYS_BEFORE, 0.05)
    # Money trouble, in the last weeks.
    add("check_balance", 1.5 * stress, 14)
    add("purchase", 3 * stress * gambler, 25, 0.03, "gambling")
    add("cash_withdrawal", 2 * stress, 14, 0.05)
    add("payment_failed", 1.2 * stress, 25, 0.05)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def recent_behaviour(attempts: Columns, activity: Columns) -> Columns:
    """The value of each of DRIVERS at the end of each attempt, from all of the person's logged events."""
    person = attempts["person"] - attempts["person"].min()
    totals = {name: np.zeros(len(person)) for name in DRIVERS}
    for number in np.unique(attempts["attempt"]):
        row_of_person = np.full(person.max() + 1, -1)
        rows = np.flatnonzero(attempts["attempt"] == number)
        row_of_person[person[rows]] = rows
        row = row_of_person[person[activity["row"]]]
        age_ms = attempts["end_ms"][row] - activity["time"]
        for name, driver in DRIVERS.items():
            counted = (row >= 0) & (age_ms > 0) & (age_ms <= driver.window_ms)
            counted &= activity["action"] == ACTIONS.index(str(driver.where["action"]))
            if "category" in driver.where:
                counted &= activity["category"] == driver.where["category"]
            weights = activity[driver.field][counted] if driver.field else None
            totals[name] += np.bincount(row[counted], weights, len(person))
    return totals
