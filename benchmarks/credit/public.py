"""Turns public data sets into histories, each with the outcomes that its lender would not have seen."""

import zipfile
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from lendstream.history.writer import write_history
from lendstream.times import DAY_MS, MINUTE_MS, to_ms

_START_MS = to_ms(datetime(2020, 1, 1, tzinfo=UTC))
_DRAW_RATE = 0.5
_SCORECARD_NOISE = 0.5
TEST_SHARE = 0.3


def gmsc_people(data: Path) -> tuple[pl.DataFrame, pl.Series]:
    with zipfile.ZipFile(data / "gmsc/cs-training.csv.zip") as archive:
        table = pl.read_csv(archive.read(archive.namelist()[0]), null_values="NA", infer_schema_length=None)
    return table[:, 2:], table["SeriousDlqin2yrs"]


def taiwan_people(data: Path) -> tuple[pl.DataFrame, pl.Series]:
    table = pl.read_csv(data / "taiwan/UCI_Credit_Card.csv.gz", infer_schema_length=None)
    return table[:, 1:-1], table[:, -1]


def lendingclub_people(data: Path) -> tuple[pl.DataFrame, pl.Series]:
    table, _ = lendingclub(data, 0, last_year=2011)
    return table["attributes"].struct.unnest(), table["defaults"].cast(pl.Int8)


def gmsc(data: Path, policy: str, seed: int) -> tuple[pl.DataFrame, int]:
    return under_policy(*gmsc_people(data), 60_000, policy, seed)


def taiwan(data: Path, policy: str, seed: int) -> tuple[pl.DataFrame, int]:
    return under_policy(*taiwan_people(data), 25_000, policy, seed)


def lendingclub(data: Path, seed: int, last_year: int = 2010) -> tuple[pl.DataFrame, int]:
    """Loans that do not meet the credit policy stand for rejects. The rows are the same for every seed."""
    loans = pl.read_parquet(data / "lendingclub/loans.parquet").filter(pl.col("issue_d").dt.year() <= last_year)
    loans = loans.with_columns(credit_history_days=(pl.col("issue_d") - pl.col("earliest_cr_line")).dt.total_days())
    not_inputs = "loan_id issue_d earliest_cr_line grade int_rate loan_status last_pymnt_d total_pymnt"
    status = pl.col("loan_status")
    table = loans.select(
        time=pl.col("issue_d").cast(pl.Datetime("ms")).dt.epoch("ms"),
        attributes=pl.struct(pl.exclude(not_inputs.split())),
        approved=~status.str.starts_with("Does not meet"),
        draws=True,
        defaults=status.str.ends_with("Charged Off"),
    )
    return table, to_ms(datetime(2010, 1, 1, tzinfo=UTC))


def under_policy(
    fields: pl.DataFrame, defaults: pl.Series, rows: int, policy: str, seed: int, approval_rate: float = 0.4
) -> tuple[pl.DataFrame, int]:
    """`scorecard` is a noisy logistic model fitted on other rows, `poor` goes by one field of little use."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(fields))
    applicants, others = order[:rows], order[rows:]
    numbers = fields.select(pl.selectors.numeric()).fill_null(strategy="zero").cast(pl.Float64).to_numpy()
    clipped = numbers.clip(*np.quantile(numbers, [0.01, 0.99], axis=0))
    scaled = StandardScaler().fit_transform(np.sign(clipped) * np.log1p(np.abs(clipped)))
    labels = defaults.to_numpy()
    noise = random.normal(size=rows)
    if policy == "scorecard":
        risk = (
            LogisticRegression(max_iter=500).fit(scaled[others], labels[others]).decision_function(scaled[applicants])
        )
        risk += _SCORECARD_NOISE * noise
    elif policy == "poor":
        relevance = [abs(np.corrcoef(column, labels)[0, 1]) for column in scaled.T]
        risk = scaled[applicants, np.argmin(relevance)] + _SCORECARD_NOISE * noise
    else:
        risk = noise
    table = pl.DataFrame(
        {
            "time": _START_MS + 10 * MINUTE_MS * np.arange(rows),
            "attributes": fields[applicants].to_struct(),
            "approved": risk < np.quantile(risk, approval_rate),
            "draws": random.random(rows) < _DRAW_RATE,
            "defaults": labels[applicants] == 1,
        }
    )
    return table, table["time"][round(rows * (1 - TEST_SHARE))]


DATA_SETS: dict[str, Callable[..., tuple[pl.DataFrame, int]]] = {
    **{
        f"{read.__name__}-{policy}": partial(read, policy=policy)
        for read in (gmsc, taiwan)
        for policy in ("scorecard", "random", "poor")
    },
    "lendingclub": lendingclub,
}


def write_public(name: str, data: Path, seed: int, folder: Path) -> tuple[pl.DataFrame, int]:
    """Writes what the lender saw. Gives every application's `mob6`, and when the test period starts."""
    table, test_from_ms = DATA_SETS[name](data, seed=seed)
    return write_loans(table, folder), test_from_ms


def write_loans(table: pl.DataFrame, folder: Path) -> pl.DataFrame:
    """From the columns time, attributes, approved, draws and defaults."""
    row = pl.int_range(pl.len()).cast(pl.String).str.zfill(7)
    table = table.with_columns(event_id="e" + row, applicant_id="u" + row, application_id="a" + row)
    ids = ["event_id", "applicant_id", "application_id", "time"]
    approved, drawn = pl.col("approved"), pl.col("approved") & pl.col("draws")
    steps = [
        ("rejected", ~approved, 0),
        ("approved", approved, 0),
        ("drawn", drawn, 1),
        ("overdue", drawn & pl.col("defaults"), 200),
        ("repaid", drawn & ~pl.col("defaults"), 200),
    ]
    outcomes = pl.concat(
        table.filter(happened)
        .select(ids)
        .with_columns(pl.col("event_id") + outcome, pl.col("time") + days * DAY_MS + 1, outcome=pl.lit(outcome))
        for outcome, happened, days in steps
    )
    write_history(folder, {"applications": table.select(*ids, "attributes"), "outcomes": outcomes})
    return table.select("application_id", mob6=pl.col("defaults").cast(pl.Int8))
