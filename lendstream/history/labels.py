"""What became of each application, as far as the history can tell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from lendstream.config.labels import LabelSettings
from lendstream.events import topics
from lendstream.history.reader import EventSource
from lendstream.times import DAY_MS

TARGETS = ("credit", "draw_30", "draw_90", "mob1", "mob3", "mob6")
_PERIODS = {"mob1": 1, "mob3": 3, "mob6": 6}
_LONGEST = TARGETS[-1]
# A loan with no date of drawing has no draw label, while every undrawn approval has one. Only a few can be spared.
_MOST_UNDATED_SHARE = 0.05

_APPLICATION = ["applicant_id", "application_id"]
_APPROVED, _DRAWN = pl.col("is_approved"), pl.col("is_drawn")
_OVERDUE = pl.col("overdue_at").is_not_null()
_CLOSED = _OVERDUE | pl.col("repaid_at").is_not_null()
_APPROVAL_MS = pl.coalesce("approved_at", "time")


@dataclass(frozen=True)
class CreditLabels:
    # application_id, applicant_id, time and a nullable Int8 for each target, in (time, event_id) order.
    table: pl.DataFrame
    # What was left out, and why.
    notes: list[str]


def targets_in(labels: pl.DataFrame) -> list[str]:
    """The targets that a table of labels has: `TARGETS`, and that of any other horizon. Shorter ones come first."""
    defaults = [name for name in labels.columns if re.fullmatch("mob[0-9]+", name)]
    return [*(name for name in TARGETS if name not in _PERIODS), *sorted(defaults, key=lambda name: int(name[3:]))]


def standing_applications(history: EventSource, fields: Iterable[str] | None = None) -> pl.LazyFrame:
    """A row for each application, in (time, event_id) order: its highest revision.

    A revision that is dated after the final decision does not count, since its fields could give the decision away.
    `fields` are the attributes to read, as in `History.scan`.
    """
    versions, ids = history.scan(topics.APPLICATIONS, fields), history.scan(topics.APPLICATIONS, ())
    revision = pl.col("revision")
    if len(revised := ids.filter(revision > 1).select(*_APPLICATION, "revision", "time").collect()):
        outcomes = _outcomes_by_application(history, ids.select(_APPLICATION).unique().collect())
        decided_at = pl.min_horizontal("decided_at", "drawn_at", "overdue_at", "repaid_at")
        standing = (
            revised.join(outcomes, on=_APPLICATION, how="left")
            .filter(decided_at.is_null() | (pl.col("time") <= decided_at))
            .group_by(_APPLICATION)
            .agg(standing=revision.max())
        )
        versions = (
            versions.join(standing.lazy(), on=_APPLICATION, how="left")
            .filter(revision == pl.col("standing").fill_null(1))
            .drop("standing")
        )
    return versions.sort("time", "event_id", "applicant_id")


def credit_labels(history: EventSource, settings: LabelSettings) -> CreditLabels:
    """The labels of each standing application. A label is null while its outcome cannot be known."""
    applications = standing_applications(history, ()).select("application_id", "applicant_id", "time").collect()
    outcomes = _outcomes_by_application(history, applications)
    drawn = pl.col("drawn_at").is_not_null() | _CLOSED
    loans = applications.join(outcomes, on=_APPLICATION, how="left", maintain_order="left").with_columns(
        is_drawn=drawn, is_approved=drawn | (pl.col("decision") == "approved")
    )
    notes: list[str] = []
    if orphans := len(outcomes.filter("about_credit").join(applications, on=_APPLICATION, how="anti")):
        notes.append(f"The outcomes of {orphans:,} applications are left out: the history lacks the applications.")
    if undecided := loans["is_approved"].null_count():
        notes.append(f"credit: {undecided:,} applications are left out, as they have no decision.")
    labels = {
        "credit": _APPROVED,
        **_draw_labels(history, settings, loans, notes),
        **_default_labels(history, settings, loans, notes),
    }
    targets = (labels.get(target, pl.lit(None)).cast(pl.Int8).alias(target) for target in TARGETS)
    return CreditLabels(loans.with_columns(targets).select(*applications.columns, *TARGETS), notes)


def _outcomes_by_application(history: EventSource, applications: pl.DataFrame) -> pl.DataFrame:
    """A row for each application with outcomes, which says what happened to it and when.

    An outcome's `applicant_id` matters only where several applicants share the `application_id`.
    """
    owners = applications.lazy().unique("application_id", keep="none").select("application_id", owner="applicant_id")
    outcome, period = pl.col("outcome"), pl.col("period")
    decides = outcome.is_in(["approved", "rejected"])
    firsts = {
        f"{name}_at": pl.when(outcome == name).then("time").min() for name in ("approved", "drawn", "overdue", "repaid")
    }
    return (
        history.scan(topics.OUTCOMES, ())
        .join(owners, on="application_id", how="left")
        .select(
            "application_id", "time", "event_id", outcome, period, applicant_id=pl.coalesce("owner", "applicant_id")
        )
        .sort("time", "event_id")
        .group_by(_APPLICATION)
        .agg(
            **firsts,
            decision=outcome.filter(decides).last(),
            decided_at=pl.when(decides).then("time").max(),
            overdue_period=pl.when(outcome == "overdue").then(period).min(),
            period_unknown=((outcome == "overdue") & period.is_null()).any(),
            about_credit=(outcome != "abandoned").any(),
        )
        .collect()
    )


def _count(loans: pl.DataFrame, condition: pl.Expr) -> int:
    return len(loans.filter(condition))


def _draw_labels(
    history: EventSource, settings: LabelSettings, loans: pl.DataFrame, notes: list[str]
) -> dict[str, pl.Expr]:
    dated = pl.col("drawn_at").is_not_null()
    if not _count(loans, dated):
        notes.append("draw_30 and draw_90 are left out: the history has no `drawn` outcome.")
        return {}
    undated, drawn = _count(loans, _DRAWN & ~dated), _count(loans, _DRAWN)
    if undated > _MOST_UNDATED_SHARE * drawn:
        notes.append(
            f"draw_30 and draw_90 are left out: {undated:,} of {drawn:,} loans closed with no `drawn` outcome, "
            "so the rest would understate the rate of drawing. Give every loan a `drawn` outcome."
        )
        return {}
    if undated:
        notes.append(f"draw_30, draw_90: {undated:,} loans are left out, as they closed with no `drawn` outcome.")
    labels: dict[str, pl.Expr] = {}
    for target, horizon_ms in (("draw_30", settings.draw_30_ms), ("draw_90", settings.draw_90_ms)):
        due_ms = _APPROVAL_MS + horizon_ms
        undrawn, passed = _APPROVED & ~_DRAWN, due_ms <= history.watched_until(_APPROVAL_MS)
        labels[target] = pl.when(dated).then(pl.col("drawn_at") <= due_ms).when(undrawn & passed).then(False)
        if waiting := _count(loans, undrawn & ~passed):
            notes.append(
                f"{target}: {waiting:,} approved applications are left out, "
                f"as they are undrawn and under {horizon_ms / DAY_MS:g} days old."
            )
    return labels


def _default_labels(
    history: EventSource, settings: LabelSettings, loans: pl.DataFrame, notes: list[str]
) -> dict[str, pl.Expr]:
    if not _count(loans, _CLOSED):
        notes.append("mob1, mob3 and mob6 are left out: the history has no `overdue` or `repaid` outcome.")
        return {}
    if not _count(loans, _DRAWN & ~_OVERDUE):
        notes.append("mob1, mob3, mob6: only overdue loans are known. Good ones need a `drawn` or a `repaid` outcome.")
    all_closed = not _count(loans, _DRAWN & ~_CLOSED)
    if all_closed:
        notes.append(
            "Every drawn loan has a `repaid` or an `overdue`, so all are labelled. "
            "Young cohorts lack their open loans, which may skew their default rate."
        )
    period, unknown = pl.col("overdue_period"), pl.col("period_unknown")
    periods = _PERIODS
    if without_period := _count(loans, unknown & period.is_null()):
        if without_period == _count(loans, _OVERDUE):
            periods = {_LONGEST: _PERIODS[_LONGEST]}
            notes.append("mob1 and mob3 are left out: no `overdue` outcome has a `period`.")
        else:
            notes.append(f"mob1, mob3: {without_period:,} loans are left out, as their `overdue` has no `period`.")
    labels: dict[str, pl.Expr] = {}
    draw_ms = pl.coalesce("drawn_at", _APPROVAL_MS)
    for target, last_period in periods.items():
        age_ms = last_period * settings.instalment_ms + settings.overdue_after_ms
        # Early defaults of a young cohort go too: without its pending good loans they would inflate the rate.
        mature = (draw_ms + age_ms <= history.watched_until(draw_ms)) | all_closed
        if_unknown = pl.lit(True if target == _LONGEST else None, pl.Boolean)
        overdue = pl.when(period <= last_period).then(True).when(unknown).then(if_unknown).otherwise(False)
        labels[target] = pl.when(_DRAWN & mature).then(overdue)
        if young := _count(loans, _DRAWN & ~mature):
            notes.append(
                f"{target}: {young:,} drawn loans are left out, as they are under {age_ms / DAY_MS:g} days old."
            )
    return labels
