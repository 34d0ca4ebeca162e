"""The public logs, imported with the example mappings and split into training and test journeys."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

from lendstream.config import read_toml
from lendstream.config.labels import LabelSettings
from lendstream.history.mapping.pipeline import import_history
from lendstream.history.mapping.schema import Mapping
from lendstream.history.reader import History
from lendstream.models.dropoff.examples import Examples, read_examples
from lendstream.times import DAY_MS, to_ms

MAPPINGS = Path(__file__).parents[2] / "examples/mappings"


def by_start(firsts: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    cut_ms = to_ms(datetime(2012, 1, 10, tzinfo=UTC))
    return firsts["time"] < cut_ms, firsts["time"].is_between(cut_ms, cut_ms + 31 * DAY_MS, closed="left")


def at_random(firsts: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    visits = firsts["applicant_id"].cast(pl.Int64).to_numpy()
    training = pl.Series(np.random.default_rng(0).permutation(len(visits))[visits] < 0.75 * len(visits))
    return training, ~training


SPLITS = {"bpic2012": by_start, "clickstream": at_random}


def load(name: str, data: Path, scratch: Path) -> tuple[Examples, Examples]:
    import_history(read_toml(MAPPINGS / f"{name}.toml", Mapping), data, scratch / name)
    examples = read_examples(History.open(scratch / name), LabelSettings())
    training, test = (_part(examples, kept) for kept in SPLITS[name](examples.steps.filter(pl.col("step") == 1)))
    return training, test


def _part(examples: Examples, kept: pl.Series) -> Examples:
    journeys = examples.journeys.filter(kept)
    steps, actions = (
        table.join(journeys, on="journey", how="semi", maintain_order="left")
        for table in (examples.steps, examples.actions)
    )
    return Examples(journeys, steps, actions, [])
