"""How well the scores, as they were issued, foretold the outcomes that have since come."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from river import metrics

from lendstream.config.labels import LabelSettings
from lendstream.history.journeys import journey_ends
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.services.monitor.sample import Sample
from lendstream.services.monitor.store import MonitorStore

WINDOW_ROWS = 10_000
LEAST_OF_EACH_CLASS = 10
DROPOFF = "dropoff"
_BUNDLES_SHOWN = 3
_CALIBRATION_GROUPS = 10
_LEAST_GROUP_ROWS = 50
_SCORE, _LABEL = pl.col("score"), pl.col("label")


@dataclass(frozen=True)
class Accuracy:
    bundle: str
    target: str
    # When the judged scores were issued.
    from_ms: int
    until_ms: int
    rows: int
    auc: float
    # Half the width of the 95% interval.
    auc_margin: float
    brier: float
    predicted_rate: float
    observed_rate: float
    # The mean score and the observed rate of equal groups, by rising score.
    calibration: list[tuple[float, float]]
    calibration_error: float


def measure_accuracy(store: MonitorStore, sample: Sample, settings: LabelSettings) -> list[Accuracy]:
    """By target, with the bundle that scored last first. A target is absent until enough of it has matured."""
    found = []
    for target, labelled in _mature_scores(store, sample, settings):
        judged = labelled.filter(pl.col("time") >= store.facts.watched_from_ms).drop_nulls()
        newest_first = judged.sort("time", "application_id", descending=True)
        for rows in newest_first.partition_by("bundle")[:_BUNDLES_SHOWN]:
            window = rows.head(WINDOW_ROWS)
            positives = window["label"].sum()
            if min(positives, len(window) - positives) >= LEAST_OF_EACH_CLASS:
                found.append(_judge(target, window))
    return found


def _mature_scores(store: MonitorStore, sample: Sample, settings: LabelSettings) -> Iterator[tuple[str, pl.DataFrame]]:
    keys: dict[str, type] = {"application_id": str, "time": int, "bundle": str}
    scores = store.table(keys | dict.fromkeys(TARGETS, float), f"credit_scores WHERE {store.sampled}")
    approvals = sample.outcomes.filter(outcome="approved").group_by("application_id").agg(approved_ms=pl.min("time"))
    loans = (
        scores.sort("time")
        .unique("application_id", keep="first")
        .join(credit_labels(sample, settings).table, on="application_id", suffix="_label")
        .join(approvals, on="application_id", how="left")
    )
    # A draw or a submission is known at once, and its absence only later. Young cohorts would hold the first alone.
    waits_ms = {"draw_30": settings.draw_30_ms, "draw_90": settings.draw_90_ms}
    for target in TARGETS:
        mature = pl.coalesce("approved_ms", "time") + waits_ms.get(target, 0) <= sample.watched_until_ms
        yield target, loans.filter(mature).select(*keys, score=target, label=f"{target}_label")
    steps = store.table(keys | {"p_dropoff": float}, f"dropoff_scores WHERE picked AND {store.sampled}")
    journeys = (
        steps.join(journey_ends(sample, settings).collect(), on="application_id")
        .join(sample.journeys, on="application_id")
        .filter(pl.col("last_ms") + settings.dropoff_horizon_ms <= sample.watched_until_ms)
    )
    yield DROPOFF, journeys.select(*keys, score="p_dropoff", label=pl.col("dropped").cast(pl.Int8))


def _judge(target: str, rows: pl.DataFrame) -> Accuracy:
    auc, brier = metrics.ROCAUC(), metrics.MSE()
    for label, score in rows.select(_LABEL, _SCORE).iter_rows():
        auc.update(bool(label), score)
        brier.update(label, score)
    group_count = min(_CALIBRATION_GROUPS, max(1, len(rows) // _LEAST_GROUP_ROWS))
    groups = (
        rows.sort(_SCORE, maintain_order=True)
        .group_by(group=pl.int_range(pl.len()) * group_count // pl.len(), maintain_order=True)
        .agg(_SCORE.mean(), _LABEL.mean())
        .select(_SCORE, _LABEL)
    )
    positives = int(rows["label"].sum())
    return Accuracy(
        bundle=rows["bundle"][0],
        target=target,
        from_ms=rows["time"][-1],
        until_ms=rows["time"][0],
        rows=len(rows),
        auc=auc.get(),
        auc_margin=_auc_margin(auc.get(), positives, len(rows) - positives),
        brier=brier.get(),
        predicted_rate=rows.select(_SCORE.mean()).item(),
        observed_rate=positives / len(rows),
        calibration=groups.rows(),
        calibration_error=groups.select((_SCORE - _LABEL).abs().mean()).item(),
    )


def _auc_margin(auc: float, positives: int, negatives: int) -> float:
    """By Hanley and McNeil's standard error."""
    among_positives = (positives - 1) * (auc / (2 - auc) - auc**2)
    among_negatives = (negatives - 1) * (2 * auc**2 / (1 + auc) - auc**2)
    return 1.96 * math.sqrt(max(0, auc * (1 - auc) + among_positives + among_negatives) / (positives * negatives))
