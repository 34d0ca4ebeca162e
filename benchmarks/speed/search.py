"""Candidates evaluated each second by the feature search, beside a Polars join and group-by for each candidate.

The history is synthetic: every applicant has 50 events and a labelled loan, the search's hardest case. Both sides
hold the events in memory, and compute the values and their information value. The search looks at a sample of the
loans, so Polars is timed on that sample as well as on all of them.
"""

import tempfile
import time
from pathlib import Path
from random import Random

import cyclopts
import numpy as np
import polars as pl
import torch

from lendstream.config import Config
from lendstream.features.derived import divide_columns
from lendstream.features.program import PICKING_AGGREGATES
from lendstream.features.search.agent import Agent
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import split_loans, thinned
from lendstream.features.search.rewards import information_reward
from lendstream.features.search.screening import screen, survey_sources
from lendstream.features.search.search_run import SearchRun, advance
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.times import DAY_MS, parse_duration

EVENTS_EACH, EVALUATIONS, PEER_SAMPLE = 50, 2000, 40
ACTIONS = ["purchase", "login", "deposit", "withdrawal", "transfer", "payment_failed"]


def generate(folder, applicants):
    chance = np.random.default_rng(5)
    applied_ms = 1_700_000_000_000 + chance.integers(0, 365 * DAY_MS, applicants)
    person = chance.permutation(np.repeat(np.arange(applicants), EVENTS_EACH))
    age_ms = chance.integers(1, 180 * DAY_MS, len(person))
    action = chance.choice(len(ACTIONS), len(person), p=[0.4, 0.25, 0.15, 0.1, 0.07, 0.03])
    amount = chance.lognormal(3.5, 1, len(person)).round(2)
    withdrawn = np.bincount(person, amount * (action == 3) * (age_ms < 30 * DAY_MS))
    bad = chance.random(applicants) < 1 / (1 + np.exp(3 - 0.3 * np.log1p(withdrawn)))

    def events(prefix, people, times_ms, **columns):
        ids = pl.format(f"{prefix}{{}}", pl.int_range(pl.len()))
        table = pl.DataFrame({"applicant_id": people, "time": times_ms, **columns})
        return table.with_columns(pl.col("applicant_id").cast(pl.String), event_id=ids).sort("time")

    attributes = pl.DataFrame({"amount": amount, "shop": chance.integers(0, 8, len(person))})
    attributes = attributes.with_columns(shop=pl.format("shop{}", "shop")).to_struct()
    people = np.arange(applicants)
    loan = {"application_id": people.astype(str)}
    tables = {
        "activity": events(
            "e", person, applied_ms[person] - age_ms, action=pl.Series(ACTIONS).gather(action), attributes=attributes
        ),
        "applications": events("a", people, applied_ms, **loan),
        "outcomes": events("o", people, applied_ms + DAY_MS, **loan, outcome=np.where(bad, "overdue", "repaid")),
    }
    write_history(folder, tables)


def by_polars(events, asked, part):
    age, value = pl.col("asked") - pl.col("time"), pl.col(part.field or "time")
    tests = [pl.col(field).is_in(list(values)) for field, values in part.where]
    special = {
        "count": pl.len(),
        "distinct": value.n_unique(),
        "std": value.std(ddof=0),
        "trend": pl.when(age.n_unique() > 1).then(pl.cov(-age / DAY_MS, value) / (age / DAY_MS).var()),
        "first": value.sort_by("time").first(),
        "last": value.sort_by("time").last(),
        "since_first": age.max() / 1000,
        "since_last": age.min() / 1000,
    }
    aggregate = special[part.aggregate] if part.aggregate in special else getattr(value, part.aggregate)()
    pairs = asked.join(events, on="applicant_id").filter(age.is_between(1, parse_duration(part.window)), *tests)
    found = pairs.group_by("application_id").agg(value=aggregate)
    values = asked.join(found, on="application_id", how="left", maintain_order="left").collect()["value"]
    values = values.fill_null(0) if part.aggregate in ("count", "sum", "distinct") else values
    return (values.rank("dense") if values.dtype == pl.String else values).cast(pl.Float64).to_numpy()


def run_polars(history, loans, candidates):
    asked = loans.applications.lazy().select("application_id", "applicant_id", asked="time")
    events = history.scan("activity").join(asked, on="applicant_id", how="semi")
    events = events.select("applicant_id", "time", "action", amount="number:amount", shop="text:shop").collect().lazy()
    started, values = time.perf_counter(), []
    for candidate in candidates:
        columns = [by_polars(events, asked, part) for part in candidate.parts]
        values.append(columns[0] if len(columns) == 1 else divide_columns(*columns))
        Binning.fit(values[-1], loans.bad).information_value()
    return len(candidates) / (time.perf_counter() - started), values


def measure(history):
    config, started = Config(), time.perf_counter()
    split, survey = split_loans(history, config.labels, 0), survey_sources(history, config)
    evaluator = Evaluator(history, thinned(split.loans.only(split.searched), 0), survey.fields)
    space, loans, trial = (
        screen(evaluator, survey, 0),
        evaluator.loans,
        SearchRun(evaluator, information_reward(evaluator.loans.bad), 20),
    )
    agent = Agent(space, trial, 0)
    print(
        f"{len(split.loans):,} loans, {len(loans):,} searched; {time.perf_counter() - started:.1f} s to load and screen"
    )
    started = time.perf_counter()
    advance(agent, trial, EVALUATIONS)
    rate = len(trial.rewards) / (time.perf_counter() - started)

    print(f"{'lendstream, agent included':<28}{rate:7.0f} candidates/s")
    sample = Random(0).sample(list(trial.rewards), PEER_SAMPLE)
    for name, rows in [("polars, every loan", split.loans), ("polars, the searched loans", loans)]:
        peer_rate, peer_values = run_polars(history, rows, sample)
        print(f"{name:<28}{peer_rate:7.0f} candidates/s  {rate / peer_rate:.1f}x")
    for candidate, theirs in zip(sample, peer_values, strict=True):
        # The two sides number categories differently.
        if candidate.part.aggregate not in PICKING_AGGREGATES or candidate.part.field == "amount":
            np.testing.assert_allclose(evaluator.values(candidate), theirs, rtol=1e-6, atol=1e-6)


def main(*, applicants: int = 100_000, work: Path | None = None) -> None:
    """`work` keeps the generated history between runs."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if not (folder := (work or Path(scratch)) / f"labelled-{applicants}").exists():
            generate(folder, applicants)
        measure(History.open(folder))


if __name__ == "__main__":
    cyclopts.run(main)
