"""What became of each application, as far as the history can tell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from lendstream.config.labels import LabelSettings
from lendstream.events import topics
from lendstream.events.inputs import JOURNEY_ENDS
from lendstream.history.reader import EventSource
from lendstream.history.typed_columns import columns_of, read_column
from lendstream.times import DAY_MS, format_duration

TARGETS = ("credit", "draw_30", "draw_90", "mob1", "mob3", "mob6")
_PERIODS = {"mob1": 1, "mob3": 3, "mob6": 6}
LATENESS = "days_past_due"
# A loan with no date of drawing has no draw label, while every undrawn approval has one. Only a few can be spared.
_MOST_UNDATED_SHARE = 0.05

_APPLICATION = ["applicant_id", "application_id"]
_APPROVED, _DRAWN = pl.col("is_approved"), pl.col("is_drawn")
_OVERDUE = pl.col("overdue_at").is_not_null()
_CLOSED = _OVERDUE | pl.col("repaid_at").is_not_null()
_PERIOD, _PERIOD_UNKNOWN = pl.col("overdue_period"), pl.col("period_unknown")
_APPROVAL_MS = pl.coalesce("approved_at", "time")
_DRAW_MS = pl.coalesce("drawn_at", _APPROVAL_MS)


@dataclass(frozen=True)
class CreditLabels:
    # application_id, applicant_id, time and a nullable Int8 for each target, in (time, event_id) order.
    table: pl.DataFrame
    # What was left out, and why.
    notes: list[str]
    # What a 1 stands for, by target.
    meanings: dict[str, str]
    # A row for each drawn loan: drawn_ms, instalments_seen, is_overdue and overdue_period.
    loans: pl.DataFrame
    # Whether no default has a period, so that the longest target is default at any time.
    is_lifetime: bool


def default_targets(names: Iterable[str]) -> list[str]:
    """The names that are targets of default, shortest first."""
    return sorted((name for name in names if re.fullmatch("mob[0-9]{1,3}", name)), key=lambda name: int(name[3:]))


def targets_in(labels: pl.DataFrame) -> list[str]:
    """The targets that a table of labels has: `TARGETS`, and that of any other horizon. Shorter ones come first."""
    return [*(name for name in TARGETS if name not in _PERIODS), *default_targets(labels.columns)]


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
    outcomes = _outcomes_by_application(history, applications, settings.days_past_due)
    drawn = pl.col("drawn_at").is_not_null() | _CLOSED | pl.col("was_late").fill_null(False)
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
    is_lifetime = bool(_count(loans, _OVERDUE)) and not loans["overdue_period"].count()
    meanings = _meanings(settings, is_lifetime, some_undated=bool(_count(loans, _PERIOD_UNKNOWN & _PERIOD.is_null())))
    targets = (labels.get(target, pl.lit(None)).cast(pl.Int8).alias(target) for target in meanings)
    seen = (history.watched_until(_DRAW_MS) - _DRAW_MS - settings.wait_ms) // settings.instalment_ms
    drawn_loans = loans.filter(_DRAWN).select(_PERIOD, drawn_ms=_DRAW_MS, instalments_seen=seen, is_overdue=_OVERDUE)
    table = loans.with_columns(targets).select(*applications.columns, *meanings)
    return CreditLabels(table, notes, meanings, drawn_loans, is_lifetime)


def _periods(settings: LabelSettings) -> dict[str, int]:
    """The default targets up to the horizon, shortest first, each with its last instalment."""
    shorter = {target: period for target, period in _PERIODS.items() if period < settings.horizon}
    return shorter | {f"mob{settings.horizon}": settings.horizon}


def _meanings(settings: LabelSettings, is_lifetime: bool, some_undated: bool) -> dict[str, str]:
    overdue = f"{settings.days_past_due} days past due" if settings.days_past_due else "overdue"
    periods = sorted((_PERIODS | _periods(settings)).items(), key=lambda pair: pair[1])
    meanings = {
        "credit": "approved",
        "draw_30": f"drawn within {format_duration(settings.draw_30_ms)} of approval",
        "draw_90": f"drawn within {format_duration(settings.draw_90_ms)} of approval",
        **{target: f"{overdue} by instalment {period}" for target, period in periods},
    }
    if is_lifetime:
        meanings[f"mob{settings.horizon}"] = f"{overdue} at any time in the loan's life"
    elif some_undated:
        meanings[f"mob{settings.horizon}"] += ", or at an unknown time"
    return meanings


def _outcomes_by_application(
    history: EventSource, applications: pl.DataFrame, days_past_due: int | None = None
) -> pl.DataFrame:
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
        _outcomes(history, days_past_due)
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
            was_late=outcome.is_in(["late", "unmeasured"]).any(),
            lateness_unknown=(outcome == "unmeasured").any(),
            about_credit=(~outcome.is_in(JOURNEY_ENDS)).any(),
        )
        .collect()
    )


def _outcomes(history: EventSource, days_past_due: int | None) -> pl.LazyFrame:
    """An `overdue` that fell short of `days_past_due` becomes `late`, and one that does not say, `unmeasured`."""
    if days_past_due is None:
        return history.scan(topics.OUTCOMES, ())
    outcomes = history.scan(topics.OUTCOMES, [LATENESS]).collect()
    parts = columns_of(outcomes, LATENESS)
    days = pl.lit(read_column(parts, "number").values) if parts else pl.lit(None, pl.Float64)
    outcome = pl.col("outcome").cast(pl.String)
    stands = (outcome != "overdue") | (days >= days_past_due)
    return outcomes.with_columns(
        outcome=pl.when(stands).then(outcome).when(days.is_null()).then(pl.lit("unmeasured")).otherwise(pl.lit("late"))
    ).lazy()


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
    periods, longest = _periods(settings), f"mob{settings.horizon}"
    names, shorter = ", ".join(periods), ", ".join(list(periods)[:-1])
    unmeasured = pl.col("lateness_unknown").fill_null(False) & ~_OVERDUE
    if lacking := _count(loans, unmeasured):
        if not _count(loans, _OVERDUE):
            notes.append(
                f"{names}: left out, as `labels.days_past_due` is set, but `overdue` outcomes lack the attribute "
                f"`{LATENESS}`. If each of them means that many days, set `overdue_after` in its place."
            )
            return {}
        notes.append(f"{names}: {lacking:,} overdue loans are left out, as they lack `{LATENESS}`. Rates are too low.")
    if not _count(loans, _CLOSED):
        notes.append(f"{names}: left out, as the history has no `overdue` or `repaid` outcome.")
        return {}
    if not _count(loans, _DRAWN & ~_OVERDUE):
        notes.append(f"{names}: only overdue loans are known. Good ones need a `drawn` or a `repaid` outcome.")
    all_closed = not _count(loans, _DRAWN & ~_CLOSED)
    if all_closed:
        notes.append(
            "Every drawn loan has a `repaid` or an `overdue`, so all are labelled. "
            "Young cohorts lack their open loans, which may skew their default rate."
        )
    if without_period := _count(loans, _PERIOD_UNKNOWN & _PERIOD.is_null()):
        if without_period == _count(loans, _OVERDUE):
            periods = {longest: settings.horizon}
            notes.append(
                f"No `overdue` outcome has a `period`. So {longest} and `p_default` are of default at any time in a "
                "loan's life, whatever the name says, and shorter targets are left out."
            )
        else:
            notes.append(
                f"{without_period:,} loans have an `overdue` with no `period`. They count as defaults for {longest}"
                f"{f', and are left out of {shorter}' if shorter else ''}."
            )
    if later := _count(loans, (pl.col("overdue_period") > settings.horizon) & ~_PERIOD_UNKNOWN):
        notes.append(
            f"{later:,} of {_count(loans, _OVERDUE):,} overdue loans became so after instalment {settings.horizon}, "
            f"and count as good for {longest}. To count them, raise `labels.horizon`."
        )
    labels: dict[str, pl.Expr] = {}
    for target, last_period in periods.items():
        age_ms = last_period * settings.instalment_ms + settings.wait_ms
        # Early defaults of a young cohort go too: without its pending good loans they would inflate the rate.
        mature = (_DRAW_MS + age_ms <= history.watched_until(_DRAW_MS)) | all_closed
        if_unknown = pl.lit(True if target == longest else None, pl.Boolean)
        overdue = (
            pl.when(pl.col("overdue_period") <= last_period)
            .then(True)
            .when(_PERIOD_UNKNOWN)
            .then(if_unknown)
            .otherwise(False)
        )
        labels[target] = pl.when(_DRAWN & mature & ~unmeasured).then(overdue)
        if young := _count(loans, _DRAWN & ~mature):
            notes.append(
                f"{target}: {young:,} drawn loans are left out, as they are under {age_ms / DAY_MS:g} days old."
            )
    return labels
