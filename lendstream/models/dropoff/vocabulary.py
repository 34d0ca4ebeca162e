"""Chooses the actions, attributes and categories that a history has enough of to learn from."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from lendstream.config.dropoff import MAX_JOURNEY_ATTRIBUTES
from lendstream.errors import UserError
from lendstream.events.values import fold
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.models.dropoff.action_encoder import Vocabulary
from lendstream.models.dropoff.trail_kernel import CODE_COUNT

_MOST_ACTIONS = 5000
_FEWEST_JOURNEYS_PER_ACTION = 3
# This also keeps identifiers, which belong to one person, out of the bundle.
_FEWEST_APPLICANTS_PER_CATEGORY = 20
_BINS, _SCREENING_BINS = 64, 5
_LEAST_EVIDENCE = 2.0


def choose_vocabulary(
    steps: pl.DataFrame, wanted: list[str] | None, excludes: Callable[[str], bool]
) -> tuple[Vocabulary, list[str]]:
    """Chooses from the steps of `Examples`. Also returns notes on what was left out."""
    kinds = {
        name: kind for kind, name in attributes_among(steps.columns) if steps[attribute_column(kind, name)].count()
    }
    if wanted is not None:
        spelt = {fold(name): name for name in kinds}
        wanted = [spelt.get(fold(name), name) for name in wanted]
    _check_wanted(wanted or [], set(kinds), excludes)
    candidates = [name for name in kinds if not excludes(name) and (wanted is None or name in wanted)]
    outcomes = steps["label"].filter(steps["step"] == 1)
    levels: dict[str, list[str | bool]] = {}
    evidence: dict[str, float] = {}
    for name in candidates:
        column = attribute_column(kinds[name], name)
        rows = steps.select("journey", "applicant_id", "label", value=column).drop_nulls("value")
        if kinds[name] != "number":
            levels[name] = _common(rows, "value", "applicant_id", _FEWEST_APPLICANTS_PER_CATEGORY, CODE_COUNT - 3)
            rows = rows.filter(pl.col("value").is_in(levels[name]))
        if len(rows):
            evidence[name] = _evidence(rows, outcomes)

    ranked = sorted(evidence, key=lambda name: (-evidence[name], kinds[name] == "number", name))
    chosen = [name for name in ranked if wanted or evidence[name] >= _LEAST_EVIDENCE][:MAX_JOURNEY_ATTRIBUTES]
    vocabulary = Vocabulary(
        actions=_common(steps, "action", "journey", _FEWEST_JOURNEYS_PER_ACTION, _MOST_ACTIONS),
        numbers={name: _edges(steps[attribute_column("number", name)]) for name in chosen if name not in levels},
        categories={name: levels[name] for name in chosen if name in levels},
    )
    left_out = {
        "as protected or excluded": set(filter(excludes, kinds)),
        "as too rare or too weak a sign of leaving": set(candidates) - set(chosen),
    }
    notes = [f"The drop-off model leaves out {_listed(names)} {why}." for why, names in left_out.items() if names]
    return vocabulary, notes


def _check_wanted(wanted: list[str], found: set[str], excludes: Callable[[str], bool]) -> None:
    for name in wanted:
        if name not in found:
            raise UserError(
                f"dropoff.attributes: expected attributes of journeys' actions ({_listed(found) or 'there are none'}), "
                f"found {name!r}. Correct the name or remove it."
            )
        if excludes(name):
            raise UserError(
                f"dropoff.attributes: {name!r} is protected or excluded by the [credit] section. "
                "Remove it, or allow it there."
            )


def _listed(names: set[str]) -> str:
    shown = sorted(names)[:12]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")


def _common(rows: pl.DataFrame, column: str, among: str, fewest: int, most: int) -> list[Any]:
    counts = rows.group_by(column).agg(count=pl.col(among).n_unique()).filter(pl.col("count") >= fewest)
    return counts.sort("count", column, descending=[True, False])[column].head(most).to_list()


def _evidence(rows: pl.DataFrame, outcomes: pl.Series) -> float:
    """How far the drop-off rate varies with a journey's last value: chi-squared, in deviations above chance."""
    last = rows.unique("journey", keep="last")
    value = pl.col("value")
    level = value.rank("min") * _SCREENING_BINS // (pl.len() + 1) if last["value"].dtype.is_numeric() else value
    counts = last.group_by(level).agg(pl.len(), pl.col("label").sum()).sort("value").drop("value").to_numpy()
    # Being sent at all mostly tells how far a journey got, so it counts only where there is nothing else to compare.
    if len(counts) == 1 and len(last) < len(outcomes):
        counts = np.array([counts[0], np.array([len(outcomes), outcomes.sum()]) - counts[0]])
    sizes, drops = counts.T
    rate, freedom = drops.sum() / sizes.sum(), len(sizes) - 1
    if not freedom or rate in (0, 1):
        return -math.inf
    chi_squared = ((drops - rate * sizes) ** 2 / sizes).sum() / (rate * (1 - rate))
    return float((chi_squared - freedom) / math.sqrt(2 * freedom))


def _edges(values: pl.Series) -> list[float]:
    # Rounded as a trail rounds its values, so that a value on an edge stays on it.
    limit = float(np.finfo(np.float32).max)
    rounded = values.drop_nulls().clip(-limit, limit).cast(pl.Float32).to_numpy()
    edges: list[float] = np.unique(np.quantile(rounded, np.arange(1, _BINS + 1) / _BINS, method="lower")).tolist()
    return edges
