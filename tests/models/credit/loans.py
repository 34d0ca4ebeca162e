"""A small lender whose true risk is known."""

import numpy as np
import polars as pl
from scipy.special import expit

from lendstream.config import Config
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.models.credit.evaluation import fit_models
from lendstream.models.credit.input_selection import select_inputs
from lendstream.models.credit.training_set import read_training_set
from lendstream.models.training import train_bundle
from lendstream.times import DAY_MS, HOUR_MS

START_MS = 1_600_000_000_000
FIELDS = ["debt", "income", "housing", "verified", "noise", "gender"]


def applicants(count, seed=0, policy="good"):
    random = np.random.default_rng(seed)
    debt, income, noise = random.normal(size=(3, count))
    housing = random.choice(["own", "rent", "none"], count, p=[0.5, 0.35, 0.15])
    verified = random.random(count) < 0.7
    log_odds = -2 + 1.1 * debt - 0.6 * income + 0.9 * (housing == "none") - 0.5 * verified
    judged = {"good": log_odds, "poor": 2 * noise}[policy] + 0.5 * random.normal(size=count)
    defaults = random.random(count) < expit(log_odds)
    table = pl.DataFrame(
        {
            "debt": debt,
            "income": np.where(random.random(count) < 0.1, np.nan, np.round(2000 * np.exp(income / 3))),
            "housing": housing,
            "verified": verified,
            "noise": noise,
            "gender": random.choice(["female", "male"], count),
            "risk": expit(log_odds),
            "approved": judged < np.quantile(judged, 0.6),
            "draw_day": random.choice([1, 50, np.nan], count, p=[0.6, 0.15, 0.25]),
            "period": np.where(defaults, random.integers(1, 7, count), 0),
        }
    )
    return table.fill_nan(None)


def lend(folder, people, fields=FIELDS, kinds=("approved", "rejected", "drawn", "overdue", "repaid"), days=400, **more):
    """Writes the history of these people, an hour apart, watched for so many days after the last."""
    row = pl.int_range(pl.len())
    people = people.with_columns(
        event_id=pl.format("e{}", row),
        applicant_id=pl.format("u{}", row),
        application_id=pl.format("a{}", row),
        time=START_MS + row * HOUR_MS,
    )
    ids = ["event_id", "applicant_id", "application_id", "time"]
    drawn, overdue = pl.col("approved") & pl.col("draw_day").is_not_null(), pl.col("period") > 0
    steps = {
        "approved": (pl.col("approved"), pl.lit(0)),
        "rejected": (~pl.col("approved"), pl.lit(0)),
        "drawn": (drawn, pl.col("draw_day")),
        "overdue": (drawn & overdue, pl.col("draw_day") + 30 * pl.col("period") + 30),
        "repaid": (drawn & ~overdue, pl.col("draw_day") + 300),
    }
    end_ms = START_MS + len(people) * HOUR_MS + days * DAY_MS
    outcomes = [
        people.filter(steps[kind][0])
        .with_columns(pl.col("event_id") + kind, pl.col("time") + steps[kind][1].cast(pl.Int64) * DAY_MS + 1)
        .select(*ids, outcome=pl.lit(kind), period=pl.when(kind == "overdue").then("period"))
        .filter(pl.col("time") < end_ms)
        for kind in kinds
    ]
    attributes = pl.DataFrame([people.get_column(name) for name in fields]).to_struct("attributes")
    tables = {"applications": people.select(ids).with_columns(attributes), **more}
    write_history(folder, tables | ({"outcomes": pl.concat(outcomes)} if outcomes else {}), end_ms)
    return History.open(folder)


def config_of(features=None, **credit):
    return Config.model_validate({"features": features or {}, "credit": credit})


def dataset_of(history, features=None, **credit):
    config = config_of(features, **credit)
    return read_training_set(history, config, config.features)


def selection_from(history, **credit):
    return select_inputs(dataset_of(history, **credit), config_of(**credit).credit)


def fit_with(history, **credit):
    settings = config_of(**credit).credit
    return fit_models(select_inputs(dataset_of(history, **credit), settings).sample, settings, 0)[settings.model]


def values_of(model, people):
    return model.encoder.values_of_table(people.rename(lambda name: f"field:{name}"))


def train(history, out, **credit):
    return train_bundle(history, config_of(**credit), out)


def score(bundle, people):
    rows = people.to_dicts()
    return bundle.credit.score(rows, [{}] * len(rows))
