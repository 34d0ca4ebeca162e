"""Who is in the trial, and how each of them fared.

Everything that decides whether a person counts is settled before their first contact, so it is alike in both arms.
"""

from typing import Literal

import polars as pl

from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.history.reader import History

Goal = Literal["completion", "draw"]

_TIME, _ARM, _STATUS = pl.col("time"), pl.col("arm"), pl.col("status")
PASSED_GATE = _STATUS != "suppressed"
_VALID = {
    "an applicant_id": pl.col("applicant_id").is_not_null(),
    "a time": _TIME.is_not_null(),
    "a status of send, holdout or suppressed": _STATUS.is_in(["send", "holdout", "suppressed"]),
    "an arm of contact or holdout, if any": _ARM.is_null() | _ARM.is_in(["contact", "holdout"]),
}


def trial_records(interventions: pl.LazyFrame, include_replayed: bool, notes: list[str]) -> pl.DataFrame:
    """The interventions that have an arm, in time order, each with the `goal` that it serves."""
    records = interventions.drop("bundle", "channel", "reason", "expires").collect()
    _check(records)
    records = records.filter(pl.col("trigger").ne_missing("review"))
    live = records.filter(pl.col("replayed").ne_missing(True))
    if replayed := len(records) - len(live):
        if include_replayed:
            notes.append(f"{replayed:,} interventions come from a replay, which contacts nobody and so has no lift.")
        elif live.is_empty():
            raise UserError(
                f"All {replayed:,} interventions come from a replay, which contacts nobody, so there is no lift to "
                "measure. Use a history recorded live, or pass --include-replayed to check that the arms are alike."
            )
        else:
            notes.append(f"{replayed:,} interventions are left out, as they come from a replay.")
            records = live
    records = records.with_columns(
        arm=_ARM.fill_null(_STATUS.replace_strict({"send": "contact", "holdout": "holdout"}, default=None)),
        goal=pl.when(pl.col("trigger") == "undrawn").then(pl.lit("draw")).otherwise(pl.lit("completion")),
    )
    if unassigned := records["arm"].null_count():
        notes.append(f"{unassigned:,} suppressed interventions are left out, as they name no arm.")
    records = records.drop_nulls("arm").sort("time", "rule", "id", maintain_order=True)
    if records.is_empty():
        raise UserError(
            "Expected interventions aimed at applicants, found none. "
            "Run `lendstream record` until rules have fired on live traffic, or name a file with --interventions."
        )
    if switched := len(records.group_by("applicant_id").agg(_ARM.n_unique()).filter(_ARM > 1)):
        notes.append(f"{switched:,} people are in both arms, as after a change of holdout. They count in their first.")
    return records


def _check(records: pl.DataFrame) -> None:
    for expected, valid in _VALID.items():
        if len(invalid := records.filter(~valid.fill_null(False))):
            found = invalid.select("id", "applicant_id", "time", "status", "arm").row(0, named=True)
            raise UserError(
                f"Interventions: expected each to have {expected}; {len(invalid):,} do not, such as {found}. "
                "Mend or remove them."
            )


def entrants(records: pl.DataFrame, goal: Goal) -> pl.DataFrame:
    """Each person's first record for the goal, unless an earlier contact, real or held out, may have caused it."""
    first_contact_ms = _TIME.filter(PASSED_GATE).min().over("applicant_id")
    untouched = records.filter(first_contact_ms.is_null() | (first_contact_ms >= _TIME))
    return untouched.filter(pl.col("goal") == goal).unique("applicant_id", keep="first", maintain_order=True)


def follow_up(entered: pl.DataFrame, goal: Goal, history: History, settings: LabelSettings) -> pl.DataFrame:
    """Adds `success`, which is null for all who entered too recently, even those who have already succeeded."""
    outcomes = history.scan(topics.OUTCOMES, ())
    if goal == "completion":
        # A later revision of an application, such as one with bureau data added, completes nothing.
        successes = history.scan(topics.APPLICATIONS, ()).filter(revision=1)
        horizon_ms = settings.dropoff_horizon_ms
    else:
        successes, horizon_ms = outcomes.filter(pl.col("outcome") == "drawn"), settings.draw_30_ms
    # A nudged person may start afresh, under a new application_id.
    soon_after = (pl.col("time_right") - _TIME).is_between(0, horizon_ms)
    counts = soon_after | (pl.col("application_id") == pl.col("application_id_right"))
    pairs = entered.lazy().join(successes.select("applicant_id", "application_id", "time"), on="applicant_id")
    succeeded = pairs.filter(counts).select("applicant_id").collect().to_series()
    abandoned = outcomes.filter(pl.col("outcome") == "abandoned").select("application_id").collect().to_series()
    success = pl.col("applicant_id").is_in(succeeded.implode())
    all_closed = (success | pl.col("application_id").is_in(abandoned.implode()).fill_null(False)).all()
    mature = _TIME + horizon_ms <= history.watched_until(_TIME)
    return entered.with_columns(success=pl.when(mature | all_closed).then(success))
