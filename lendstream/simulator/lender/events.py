"""Turns what happened into the events that a lender would have logged."""

import numpy as np
import polars as pl
from numpy.random import Generator

from lendstream.simulator.lender.accounts import ACTIONS, DAYS_BEFORE
from lendstream.simulator.lender.attempts import FIELD_GAPS
from lendstream.simulator.lender.form import VERBS
from lendstream.simulator.lender.loans import INSTALMENT_MS
from lendstream.simulator.lender.sampling import Columns
from lendstream.times import DAY_MS, SECOND_MS

_IDS = "applicant_id", "application_id"


def attempt_table(attempts: Columns, seed: int) -> pl.DataFrame:
    """The attempts with their ids. Ids hold the seed, so that two histories can be streamed to one worker."""
    return pl.DataFrame(attempts, nan_to_null=True).with_columns(
        applicant_id=pl.format(f"u{seed}-{{}}", "person"),
        application_id=pl.format(f"a{seed}-{{}}-{{}}", "person", "attempt"),
        device_id=pl.format("d{}", "device_id"),
        phone=pl.format("p{}", "phone"),
        bank_account=pl.format("b{}", "bank_account"),
        ring=pl.when(pl.col("ring") >= 0).then(pl.format(f"r{seed}-{{}}", "ring")),
    )


def activity_events(attempts: pl.DataFrame, steps: Columns, account: Columns) -> pl.DataFrame:
    opening = pl.col("action") == "start_application"
    on_form = attempts.select(*_IDS, "device_id", "device_type", "term_months", requested_amount="amount")[steps["row"]]
    on_form = on_form.with_columns(
        time=pl.Series(steps["time"]), action=pl.Series(VERBS).gather(steps["verb"])
    ).with_columns(pl.when(opening).then(pl.col("device_type", "term_months", "requested_amount")))
    on_account = attempts.select("applicant_id", "device_id")[account["row"]].with_columns(
        time=pl.Series(account["time"]),
        action=pl.Series(ACTIONS).gather(account["action"]),
        amount=pl.Series(account["amount"], nan_to_null=True),
        category=pl.Series(account["category"]).replace("", None),
    )
    attributes = pl.struct("device_id", "amount", "category", "requested_amount", "term_months", "device_type")
    return pl.concat([on_form, on_account], how="diagonal").select(*_IDS, "time", "action", attributes=attributes)


def application_events(rng: Generator, submitted: pl.DataFrame) -> pl.DataFrame:
    fields = [pl.when(pl.Series(rng.random(len(submitted)) >= gap)).then(name) for name, gap in FIELD_GAPS.items()]
    return submitted.select(*_IDS, time="end_ms", attributes=pl.struct(fields))


def loan_events(applications: pl.DataFrame) -> pl.DataFrame:
    """The outcomes that follow from the truth's rows, where `credit` says who is approved."""
    overdue = pl.col("overdue_period") > 0
    loans = applications.filter("credit", "draw_90")
    closed_ms = pl.col("drawn_ms") + pl.col("term_months") * INSTALMENT_MS
    overdue_ms = pl.col("drawn_ms") + pl.col("overdue_period") * INSTALMENT_MS + 30 * DAY_MS + SECOND_MS
    decision = pl.when("credit").then(pl.lit("approved")).otherwise(pl.lit("rejected"))
    return pl.concat(
        [
            applications.select(*_IDS, time="decided_ms", outcome=decision),
            loans.select(*_IDS, time="drawn_ms", outcome=pl.lit("drawn")),
            loans.filter(~overdue).select(*_IDS, time=closed_ms, outcome=pl.lit("repaid")),
            loans.filter(overdue).select(*_IDS, time=overdue_ms, outcome=pl.lit("overdue"), period="overdue_period"),
        ],
        how="diagonal",
    )


def outcome_events(attempts: pl.DataFrame) -> pl.DataFrame:
    cancelled = attempts.filter("cancels").select(*_IDS, time="end_ms", outcome=pl.lit("abandoned"))
    return pl.concat([loan_events(attempts.filter("completes")), cancelled], how="diagonal")


def applicant_events(rng: Generator, attempts: pl.DataFrame) -> pl.DataFrame:
    """Consents and time zones. Most people state them on opening their account, and a few opt out later."""
    people = attempts.filter(pl.col("attempt") == 1)
    count = len(people)
    people = people.with_columns(
        email=pl.Series(rng.random(count) < 0.88),
        sms=pl.Series(rng.random(count) < 0.6),
        push=pl.Series(rng.random(count) < 0.4),
        opt_out_ms=pl.col("start_ms") + pl.Series(rng.exponential(20 * DAY_MS, count).astype(np.int64)),
    )
    channels = "email", "sms", "push"
    opened = people.filter(rng.random(count) < 0.95).select(
        "applicant_id", "time_zone", time=pl.col("start_ms") - DAYS_BEFORE * DAY_MS, consent=pl.struct(channels)
    )
    refusal = pl.struct(pl.repeat(False, pl.len()).alias(channel) for channel in channels)
    opted_out = people.filter(rng.random(count) < 0.04).select("applicant_id", time="opt_out_ms", consent=refusal)
    return pl.concat([opened, opted_out], how="diagonal")


def logged(events: pl.DataFrame, id_prefix: str, end_ms: int) -> pl.DataFrame:
    """The events that happen before the history ends, with their ids."""
    return events.filter(pl.col("time") < end_ms).select(
        pl.concat_str(pl.lit(id_prefix), pl.int_range(pl.len())).alias("event_id"), pl.all()
    )
