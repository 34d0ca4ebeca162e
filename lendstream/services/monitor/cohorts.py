"""How well the scores, as they were issued, foretold the outcomes that have since come."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import polars as pl

from lendstream import stats
from lendstream.config.labels import LabelSettings
from lendstream.history.journeys import journey_ends
from lendstream.history.labels import TARGETS, credit_labels
from lendstream.history.outputs import standing_scores
from lendstream.services.monitor.database import EVERYONE, MonitorStore
from lendstream.services.monitor.erased import Erasure, add_totals, stand_ins
from lendstream.services.monitor.trimming import Sample
from lendstream.services.monitor.windows import KEPT_DIGITS
from lendstream.times import NEVER

WINDOW_ROWS = 10_000
LEAST_OF_EACH_CLASS = 10
DROPOFF = "dropoff"
_BUNDLES_SHOWN = 3
_OTHERS_LABELLED = 2000
_KEPT_OF_ERASED: dict[str, type] = {"bundle": str, "score": float, "label": int}
_APPLICATION = ["person", "application_id"]


@dataclass(frozen=True)
class Accuracy:
    """The figures of one bundle on one target."""

    bundle: str
    target: str
    # What a positive label stands for, such as "overdue by instalment 6".
    meaning: str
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
    times_ms = pl.concat([sample.applications["time"], sample.journeys["first_ms"]])
    for target, meaning, labelled in _mature_scores(store, sample, settings):
        judged = labelled.drop_nulls()
        erased = stand_ins(store, f"accuracy {target}", _KEPT_OF_ERASED, times_ms, sampled=True)
        erased = erased.filter(pl.col("time") + _waits_ms(settings).get(target, 0) <= sample.watched_until_ms)
        judged = pl.concat([judged, erased], how="diagonal_relaxed")
        judged = judged.filter(pl.col("time") >= max(store.facts.watched_from_ms, store.kept_from_ms))
        newest_first = judged.sort("time", "application_id", descending=True, maintain_order=True)
        for rows in newest_first.partition_by("bundle")[:_BUNDLES_SHOWN]:
            window = rows.head(WINDOW_ROWS)
            positives = window["label"].sum()
            if min(positives, len(window) - positives) >= LEAST_OF_EACH_CLASS:
                found.append(_judge(target, meaning, window))
    return found


def count_erased(store: MonitorStore, erasure: Erasure, settings: LabelSettings) -> None:
    """An erasure ends an open journey or an undrawn offer for good. The fate of a loan that is not mature is lost."""
    # Labels depend on what kinds of outcome a history has, so some other people are labelled too.
    others = min(store.facts.sample_limit, EVERYONE * _OTHERS_LABELLED // store.value("SELECT count(*) FROM people"))
    people = ", ".join(map(str, erasure.until_ms))
    sample = Sample(store, f"({erasure.rows} OR person < {others} AND person NOT IN ({people}))")

    def count(targets: Callable[[str], bool]) -> None:
        for target, _, labelled in _mature_scores(store, sample, settings):
            if targets(target):
                rows = labelled.filter(pl.col("person").is_in(list(erasure.until_ms))).drop_nulls()
                rows = rows.select("time", "bundle", pl.col("score").round_sig_figs(KEPT_DIGITS), "label")
                add_totals(store, f"accuracy {target}", rows, sampled=True)

    sample.watched_by_person = {who: max(until, sample.watched_until_ms) for who, until in erasure.until_ms.items()}
    count(lambda target: target not in _waits_ms(settings))
    sample.watched_by_person, sample.watched_until_ms = {}, NEVER
    count(lambda target: target in _waits_ms(settings))


def _waits_ms(settings: LabelSettings) -> dict[str, int]:
    """A draw or a submission is known at once, and its absence only later. Young cohorts would hold the first alone."""
    return {"draw_30": settings.draw_30_ms, "draw_90": settings.draw_90_ms, DROPOFF: settings.dropoff_horizon_ms}


def _mature_scores(
    store: MonitorStore, sample: Sample, settings: LabelSettings
) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Each target, its meaning, and its scores with their labels."""
    keys: dict[str, type] = {"person": int, "application_id": str, "time": int, "bundle": str}
    columns = keys | {"revision": int, "default_target": str, "p_default": float} | dict.fromkeys(TARGETS, float)
    scores = store.table(columns, f"credit_scores {sample.where}").rename({"person": "applicant_id"})
    approvals = sample.outcomes.filter(outcome="approved").group_by(_APPLICATION).agg(approved_ms=pl.min("time"))
    # A horizon of the lender's own has no column.
    longest = f"mob{settings.horizon}"
    if longest not in TARGETS:
        scores = scores.with_columns(pl.when(default_target=longest).then("p_default").alias(longest))
    found = credit_labels(sample, settings)
    labels = found.table
    loans = (
        standing_scores(scores.lazy(), labels.lazy())
        .collect()
        .join(labels, on=["applicant_id", "application_id"], suffix="_label")
        .rename({"applicant_id": "person"})
        .join(approvals, on=_APPLICATION, how="left")
    )
    waits_ms, watched_until = _waits_ms(settings), max([sample.watched_until_ms, *sample.watched_by_person.values()])
    for target, meaning in found.meanings.items():
        mature = pl.coalesce("approved_ms", "time") + waits_ms.get(target, 0) <= watched_until
        yield target, meaning, loans.filter(mature).select(*keys, score=target, label=f"{target}_label")
    steps = store.table(keys | {"p_dropoff": float}, f"dropoff_scores {sample.where} AND picked")
    journeys = (
        steps.join(journey_ends(sample, settings).rename({"applicant_id": "person"}).collect(), on=_APPLICATION)
        .join(sample.journeys, on=_APPLICATION)
        .filter(pl.col("scored_ms") + waits_ms[DROPOFF] <= watched_until)
    )
    yield DROPOFF, "dropped", journeys.select(*keys, score="p_dropoff", label=pl.col("dropped").cast(pl.Int8))


def _judge(target: str, meaning: str, rows: pl.DataFrame) -> Accuracy:
    labels, scores = rows["label"].to_numpy(), rows["score"].to_numpy()
    auc, groups = stats.auc_estimate(labels, scores), stats.calibration(labels, scores)
    return Accuracy(
        bundle=rows["bundle"][0],
        target=target,
        meaning=meaning,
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
