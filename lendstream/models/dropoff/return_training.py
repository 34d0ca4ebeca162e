"""Trains the return model on the silences in past journeys, and describes the result."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl
import xgboost
from scipy.special import expit, logit

from lendstream.config.policy import Policy, StalledRule
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.values import fold
from lendstream.models.dropoff.return_model import (
    DESCRIPTION,
    GRAPH,
    PAUSE_MS,
    ActionRates,
    Description,
    Silence,
    encode_silences,
)
from lendstream.models.onnx_export import export_trees
from lendstream.reports import Section, tables
from lendstream.reports.tables import percent
from lendstream.times import format_duration, parse_duration

# A silence is an example at each of these lengths that it outlasts, so that one model serves any rule's `silence`.
_LENGTHS_MS = [parse_duration(length) for length in ("5m", "30m", "3h", "1d", "3d")]
_FOLDS = 4
_FEWEST_SILENCES = 24
_FEWEST_JOURNEYS_PER_ACTION = 3
# An action's rates are drawn towards the usual ones as if by this many further occurrences.
_PRIOR_ACTIONS = 20
_MOST_TREES, _PATIENCE = 300, 15
_SETTINGS = {
    "objective": "binary:logistic",
    "base_score": 0.5,
    "max_depth": 4,
    "min_child_weight": 3,
    "eta": 0.1,
    "subsample": 0.8,
    "nthread": 1,
}
_THRESHOLDS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9

_FOLD = pl.col("journey") % _FOLDS


class ReturnOutcome(NamedTuple):
    notes: list[str]
    sections: list[Section]


def silences_in(actions: pl.DataFrame, scores: pl.DataFrame, lengths_ms: list[int]) -> pl.DataFrame:
    """`journey`, `gone` and the fields of `Silence`, for each silence of `Examples.actions` that outlasts a length.

    `scores` has `p_dropoff` by `journey` and `step`, for some journeys or all.
    """
    step, time = pl.col("step"), pl.col("time")
    resumes = (time.diff() > PAUSE_MS).fill_null(False)
    summaries = actions.with_columns(
        last_action="action",
        pauses=resumes.cum_sum().over("journey"),
        visit_steps=step - pl.when(resumes).then(step - 1).forward_fill().fill_null(0).over("journey"),
        elapsed_ms=time - time.first().over("journey"),
        scored_step=step.clip(upper_bound=MAX_JOURNEY_STEPS),
    )
    silences = pl.concat(
        summaries.filter(pl.col("silent_ms") > length_ms).with_columns(silence_ms=pl.lit(length_ms, pl.Int64))
        for length_ms in lengths_ms
    )
    scored = scores.select("journey", "p_dropoff", scored_step="step")
    silences = silences.join(scored, on=["journey", "scored_step"], how="left", maintain_order="left")
    return silences.select("journey", "gone", *Silence._fields)


def as_silences(table: pl.DataFrame) -> list[Silence]:
    return list(map(Silence._make, table.select(Silence._fields).iter_rows()))


def train_returns(
    actions: pl.DataFrame, scores: pl.DataFrame, policy: Policy, folder: Path, seed: int
) -> ReturnOutcome:
    """Writes the model into `folder`, unless there is too little to learn from. `scores` must be out of sample."""
    silences = silences_in(actions, scores, _LENGTHS_MS).sort(_FOLD, maintain_order=True)
    folds, labels = silences.select(_FOLD).to_series().to_numpy(), silences["gone"].to_numpy()
    if silences["journey"].n_unique() < _FEWEST_SILENCES or len(set(folds)) < _FOLDS:
        note = f"No return model was trained: it takes {_FEWEST_SILENCES} journeys that fell silent."
        return ReturnOutcome([f"{note} A `stalled` rule with a threshold or costs will contact nobody."], [])
    intercept = float(logit((labels.sum() + 1) / (len(labels) + 2)))
    # No journey's own end may count in the rates that it is trained on.
    values = np.concatenate(
        [
            encode_silences(as_silences(silences.filter(own == _FOLD)), _describe(actions.filter(own != _FOLD), 0))
            for own in range(_FOLDS)
        ]
    )
    data = xgboost.DMatrix(values, labels, base_margin=np.full(len(labels), intercept), nthread=1)
    settings: dict[str, Any] = {**_SETTINGS, "seed": seed}
    held_out, counts = np.empty(len(labels)), []
    for own in (folds == number for number in range(_FOLDS)):
        training, testing = data.slice(np.flatnonzero(~own)), data.slice(np.flatnonzero(own))
        trial = xgboost.train(
            settings,
            training,
            _MOST_TREES,
            evals=[(testing, "held")],
            early_stopping_rounds=_PATIENCE,
            verbose_eval=False,
        )
        counts.append(trial.best_iteration + 1)
        held_out[own] = expit(trial.predict(testing, output_margin=True, iteration_range=(0, counts[-1])))
    export_trees([xgboost.train(settings, data, round(float(np.mean(counts))))], folder / GRAPH)
    (folder / DESCRIPTION).write_bytes(msgspec.json.encode(_describe(actions, intercept)))
    return ReturnOutcome([], [_section(silences.with_columns(p_no_return=held_out), actions, policy)])


def _describe(actions: pl.DataFrame, intercept: float) -> Description:
    gone = pl.col("gone")
    events = {"leaving": gone.sum(), "pausing": ((pl.col("silent_ms") > PAUSE_MS) * (1 - gone)).sum()}
    usual = actions.select(((count + 1) / (pl.len() + 2)).alias(name) for name, count in events.items()).row(
        0, named=True
    )
    rates = (
        actions.group_by("action")
        .agg(
            *(
                ((count + _PRIOR_ACTIONS * usual[name]) / (pl.len() + _PRIOR_ACTIONS)).alias(name)
                for name, count in events.items()
            ),
            journeys=pl.col("journey").n_unique(),
        )
        .filter(pl.col("journeys") >= _FEWEST_JOURNEYS_PER_ACTION)
        .sort("action")
    )
    # Rounded, since the order of a sum varies from run to run, and a bundle's version must not.
    by_action = {
        fold(row["action"]): ActionRates(*(float(f"{row[name]:.6g}") for name in events))
        for row in rates.iter_rows(named=True)
    }
    return Description(by_action, ActionRates(*(float(f"{usual[name]:.6g}") for name in events)), intercept)


def _section(scored: pl.DataFrame, actions: pl.DataFrame, policy: Policy) -> Section:
    rules = {name: rule for name, rule in policy.rules.items() if isinstance(rule, StalledRule)}
    wanted_ms = min((rule.silence_ms for rule in rules.values()), default=PAUSE_MS)
    length_ms = min(_LENGTHS_MS, key=lambda length_ms: abs(length_ms - wanted_ms))
    in_force = {round(rule.fires_from or 0, 4): name for name, rule in rules.items()}
    journeys = (
        actions.group_by("journey")
        .agg(left=pl.col("gone").max())
        .join(scored.filter(silence_ms=length_ms).group_by("journey").agg(pl.max("p_no_return")), "journey", "left")
    )
    rows = []
    for threshold in sorted({0, *_THRESHOLDS, *in_force}):
        left, all_left = journeys.filter(pl.col("p_no_return") >= threshold)["left"].to_numpy(), journeys["left"].sum()
        precision, reached = left.mean() if len(left) else None, left.sum() / all_left if all_left else None
        shares = threshold, len(left) / len(journeys), precision, reached
        rows.append([*map(percent, shares), in_force.get(threshold, "")])
    text = (
        f"When a journey has been silent for {format_duration(length_ms)}, the return model estimates the chance that "
        "it never resumes. A journey counts as contacted if that reaches the threshold in any of its silences. "
        "Precision is the share of the contacted who left, on journeys that the trees did not see. Someone who "
        "cancels their application is never contacted. Consent, caps and the holdout are not applied."
    )
    headers = ["Threshold", "Contacted", "Precision", "Leavers reached", "Rule in force"]
    return Section("Drop-off: who will not come back", [text, tables.table(headers, rows)])
