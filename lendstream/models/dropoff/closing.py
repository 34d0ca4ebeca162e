"""Finds the actions that give a journey's outcome away, such as those on a form's last page."""

import polars as pl

from lendstream.models.dropoff.examples import Examples

_FEWEST_JOURNEYS = 10
_MOST_ACTIONS_LEFT = 10
# How much rarer than usual one of the outcomes must be after the action.
_RARITY = 0.2


def closing_actions(examples: Examples) -> list[str]:
    """Actions that come near a journey's end, and after which one outcome hardly ever happens."""
    rate = examples.journeys["dropped"].to_numpy().mean()
    dropped, left = pl.col("dropped").mean(), (pl.col("length") - pl.col("step")).median()
    one_sided = (dropped < _RARITY * rate) | (1 - dropped < _RARITY * (1 - rate))
    return (
        examples.steps.lazy()
        .group_by("action", "journey")
        .agg(pl.col("step").min())
        .join(examples.journeys.lazy(), on="journey")
        .group_by("action")
        .agg(closing=one_sided & (left <= _MOST_ACTIONS_LEFT) & (pl.len() >= _FEWEST_JOURNEYS))
        .filter("closing")
        .sort("action")
        .collect()["action"]
        .to_list()
    )


def before_closing(scored: pl.DataFrame, closing: list[str]) -> pl.DataFrame:
    """Each journey's rows up to, and without, its first closing action."""
    return scored.filter(pl.col("action").is_in(closing).cum_sum().over("journey") == 0)
