"""How well the scores, as they were issued, foretold the outcomes that have since come."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from lendstream import stats
from lendstream.config.labels import LabelSettings
from lendstream.history.journeys import journey_ends
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.history.outputs import standing_scores
from lendstream.services.monitor.database import MonitorStore
from lendstream.services.monitor.trimming import Sample

WINDOW_ROWS = 10_000
LEAST_OF_EACH_CLASS = 10
DROPOFF = "dropoff"
_BUNDLES_SHOWN = 3
_APPLICATION = ["person", "application_id"]


@dataclass(frozen=True)
class Accuracy:
    """The figures of one bundle on one target."""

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
        judged = labelled.filter(pl.col("time") >= max(store.facts.watched_from_ms, store.kept_from_ms)).drop_nulls()
        newest_first = judged.sort("time", "application_id", descending=True)
        for rows in newest_first.partition_by("bundle")[:_BUNDLES_SHOWN]:
            window = rows.head(WINDOW_ROWS)
            positives = window["label"].sum()
            if min(positives, len(window) - positives) >= LEAST_OF_EACH_CLASS:
                found.append(_judge(target, window))
    return found


def _mature_scores(store: MonitorStore, sample: Sample, settings: LabelSettings) -> Iterator[tuple[str, pl.DataFrame]]:
    keys: dict[str, type] = {"person": int, "application_id": str, "time": int, "bundle": str}
    columns = keys | {"revision": int} | dict.fromkeys(TARGETS, float)
    scores = store.table(columns, f"credit_scores WHERE {store.sampled}").rename({"person": "applicant_id"})
    approvals = sample.outcomes.filter(outcome="approved").group_by(_APPLICATION).agg(approved_ms=pl.min("time"))
    labels = credit_labels(sample, settings).table
    loans = (
        standing_scores(scores.lazy(), labels.lazy())
        .collect()
        .join(labels, on=["applicant_id", "application_id"], suffix="_label")
        .rename({"applicant_id": "person"})
        .join(approvals, on=_APPLICATION, how="left")
    )
    # A draw or a submission is known at once, and its absence only later. Young cohorts would hold the first alone.
    waits_ms = {"draw_30": settings.draw_30_ms, "draw_90": settings.draw_90_ms}
    # A horizon under six instalments has no labels for the longer targets.
    for target in filter(labels.columns.__contains__, TARGETS):
        mature = pl.coalesce("approved_ms", "time") + waits_ms.get(target, 0) <= sample.watched_until_ms
        yield target, loans.filter(mature).select(*keys, score=target, label=f"{target}_label")
    steps = store.table(keys | {"p_dropoff": float}, f"dropoff_scores WHERE picked AND {store.sampled}")
    journeys = (
        steps.join(journey_ends(sample, settings).rename({"applicant_id": "person"}).collect(), on=_APPLICATION)
        .join(sample.journeys, on=_APPLICATION)
        .filter(pl.col("last_ms") + settings.dropoff_horizon_ms <= sample.watched_until_ms)
    )
    yield DROPOFF, journeys.select(*keys, score="p_dropoff", label=pl.col("dropped").cast(pl.Int8))


def _judge(target: str, rows: pl.DataFrame) -> Accuracy:
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    auc, groups = stats.auc_estimate(labels, scores), stats.calibration(labels, scores)
    return Accuracy(
        bundle=rows["bundle"][0],
        target=target,
        from_ms=rows["time"][-1],
        until_ms=rows["time"][0],
        rows=len(rows),
        auc=auc.value,
        auc_margin=max(auc.value - auc.low, auc.high - auc.value),
        brier=stats.brier(labels, scores),
        predicted_rate=float(scores.mean()),
        observed_rate=float(labels.mean()),
        calibration=list(zip(groups.predicted.tolist(), groups.observed.tolist(), strict=True)),
        calibration_error=groups.error,
    )
