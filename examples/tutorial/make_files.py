"""Writes loans.csv and clicks.csv: a synthetic lender's last two years, as its own systems might export them."""

import tempfile
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from lendstream.simulator.lender import simulate
from lendstream.times import DAY_MS, now_ms, to_ms

# The lender is simulated on fixed dates, so that it is the same on any day, and then moved to end yesterday.
END_MS = to_ms(datetime(2025, 12, 31, tzinfo=UTC))
shift = pl.duration(milliseconds=now_ms() - DAY_MS - END_MS)

with tempfile.TemporaryDirectory() as scratch:
    history = Path(scratch, "history")
    simulate(1500, 1, history, end_ms=END_MS)
    activity, applications, outcomes = (
        pl.read_parquet(history / f"{name}.parquet").with_columns(pl.col("time") + shift)
        for name in ("activity", "applications", "outcomes")
    )

names = {"applicant_id": "customer", "application_id": "loan"}
statuses = {"rejected": "declined", "approved": "offered", "drawn": "running", "repaid": "good", "overdue": "bad"}
outcome = pl.col("outcome")
fates = outcomes.group_by("application_id").agg(
    status=outcome.last().replace(statuses),
    paid_out=pl.col("time").filter(outcome == "drawn").first(),
    closed=pl.col("time").filter(outcome.is_in(["repaid", "overdue"])).last(),
)
fields = pl.col("attributes").struct.field("amount", "income", "bureau_score", "purpose", "device_id")
loans = applications.join(fates, on="application_id").select(*names, "time", fields, "status", "paid_out", "closed")
loans.rename(names).write_csv("loans.csv")
activity.select(*names, "time", page="action").rename(names).write_csv("clicks.csv")
