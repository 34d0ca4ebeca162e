"""The credit model on many worlds: `python -m benchmarks.credit.worlds`. It needs `LENDSTREAM_DATA`.

A world is a public data set, an old policy, a number of past applicants and a number of columns of pure noise. Every
approved applicant draws. All models are judged on the same later applicants, rejects included.
"""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks.credit import public
from benchmarks.credit.contenders import CEILING, RANDOM_LOANS, STUDIES, XGBOOST
from benchmarks.credit.trials import Trial, split_trial
from lendstream._util.threads import one_thread
from lendstream.config import Config
from lendstream.config.credit import is_protected
from lendstream.history.labels import TARGETS
from lendstream.models.credit.evaluation import fit_models
from lendstream.models.credit.training_set import TrainingSet
from lendstream.stats import auc

_TEST_ROWS = 12_000
_PEOPLE = {"gmsc": public.gmsc_people, "taiwan": public.taiwan_people, "lendingclub": public.lendingclub_people}


class World(NamedTuple):
    data: str
    policy: str
    applicants: int
    noise: int
    approval_rate: float = 0.4


WORLDS = [
    World("gmsc", "scorecard", 16_000, 0),
    World("gmsc", "scorecard", 50_000, 30),
    World("gmsc", "poor", 4000, 30),
    World("gmsc", "poor", 105_000, 0, approval_rate=0.7),
    World("taiwan", "scorecard", 2200, 0),
    World("taiwan", "scorecard", 15_000, 30),
    World("taiwan", "poor", 1200, 30),
    World("taiwan", "poor", 15_000, 0),
    World("lendingclub", "scorecard", 2600, 0),
    World("lendingclub", "scorecard", 24_000, 30),
    World("lendingclub", "poor", 1800, 30),
    World("lendingclub", "poor", 24_000, 0),
]


@cache
def _people(name: str) -> tuple[pl.DataFrame, pl.Series]:
    return _PEOPLE[name](Path(os.environ["LENDSTREAM_DATA"]))


def trial_in(world: World, seed: int) -> Trial:
    rows = world.applicants + _TEST_ROWS
    table, _ = public.under_policy(*_people(world.data), rows, world.policy, seed, world.approval_rate)
    noise = np.random.default_rng([seed, 1]).normal(size=(world.noise, rows))
    fields = table["attributes"].struct.unnest().with_columns(**{f"noise_{at}": each for at, each in enumerate(noise)})
    inputs = fields.drop(filter(is_protected, fields.columns)).rename(lambda name: f"field:{name}")
    known = {"credit": pl.col("approved"), "mob6": pl.when("approved").then("defaults")}
    table = table.with_columns(application_id=pl.int_range(rows), applicant_id=pl.int_range(rows))
    labels = (known.get(target, pl.lit(None)).cast(pl.Int8).alias(target) for target in TARGETS)
    dataset = TrainingSet(table.select("application_id", "applicant_id", "time", *labels), {}, inputs, {}, [], [])
    truth = table.select("application_id", mob6=pl.col("defaults").cast(pl.Int8))
    return split_trial(dataset, dataset.part(slice(world.applicants)), truth, Config(), seed)


def main(seeds: range = range(2)) -> None:
    rivals = {
        XGBOOST: STUDIES["targets"][XGBOOST],
        "on random loans": RANDOM_LOANS,
        CEILING: STUDIES["targets"][CEILING],
    }
    headers = [*World._fields[:4], "defaults", *rivals, "Lendstream", "its scorecard", "noise columns kept"]
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for world in WORLDS:
        runs = []
        for seed in seeds:
            trial = trial_in(world, seed)
            models = fit_models(trial.screened, trial.settings.model_copy(update={"model": "scorecard"}), seed)
            risks = [rival.fit(trial, {})[0] for rival in rivals.values()]
            risks += [model.risk(model.encoder.values_of_table(trial.test_inputs)) for model in models.values()]
            kept = sum(item.affects_risk and item.name.startswith("noise_") for item in models["msis"].encoder.inputs)
            runs.append([np.nansum(trial.sample.target("mob6")), *(auc(trial.test_labels, r) for r in risks), kept])
        defaults, *aucs, noise = np.mean(runs, axis=0)
        cells = [*map(str, world[:4]), f"{defaults:.0f}", *(f"{each:.4f}" for each in aucs), f"{noise:g}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with one_thread():
        main()
