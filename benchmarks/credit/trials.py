"""One out-of-time trial: what a lender could learn from, and the later applications to be judged on."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.credit.public import DATA_SETS, TEST_SHARE, write_public
from lendstream.config import Config
from lendstream.config.credit import CreditSettings
from lendstream.errors import UserError
from lendstream.features.defaults import prepare_features
from lendstream.history.reader import History
from lendstream.models.credit.description import DEFAULT
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_selection import select_inputs, usable_inputs
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.training_set import TrainingSet, read_training_set
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth, truth_folder

SIMULATOR = "simulator-"


@dataclass(frozen=True)
class Trial:
    seed: int
    sample: Sample
    """Every usable input, as the rivals get them."""
    dataset: TrainingSet
    settings: CreditSettings
    hidden_labels: Floats | None
    """The outcome of every application in the sample, where the source knows it. Only the ceiling reads it."""
    test_inputs: pl.DataFrame
    test_labels: Floats
    test_rejected: Floats

    @cached_property
    def test_values(self) -> Floats:
        return self.sample.encoder.values_of_table(self.test_inputs)

    @cached_property
    def screened(self) -> Sample:
        """The inputs that Lendstream's own models get."""
        return select_inputs(self.dataset, self.settings).sample


def make_trial(source: str, seed: int, config: Config, data: Path | None) -> Trial:
    """`source` is a public data set's name, `simulator-N` for N applicants, or a history folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "history")
        if source in DATA_SETS:
            if data is None:
                raise UserError(f"{source} is a public data set. Set LENDSTREAM_DATA to their folder.")
            truth, test_from_ms = write_public(source, data, seed, folder)
            dataset = _read(History.open(folder), config)
            return split_trial(
                dataset,
                dataset.part(np.flatnonzero(dataset.outcomes["time"] < test_from_ms)),
                truth,
                config,
                seed,
            )
        if source.startswith(SIMULATOR):
            simulate(int(source.removeprefix(SIMULATOR)), seed, folder)
        else:
            folder = Path(source)
        history = History.open(folder)
        dataset = _read(history, config)
        if truth_folder(folder).is_dir():
            # Labels as they stood on the day of the split, young cohorts and all.
            earlier = _read(history.before(dataset.outcomes["time"][int(len(dataset) * (1 - TEST_SHARE))]), config)
            earlier = replace(dataset.part(slice(len(earlier))), outcomes=earlier.outcomes)
            return split_trial(dataset, earlier, read_truth(folder).applications, config, seed)
        loans = np.flatnonzero(~np.isnan(dataset.target("mob6")))
        end = loans[int(len(loans) * (1 - TEST_SHARE))] if len(loans) else 0
        return split_trial(dataset, dataset.part(slice(end)), None, config, seed)


def _read(history: History, config: Config) -> TrainingSet:
    history, features = prepare_features(history, config)
    return read_training_set(history, config, features)


def split_trial(
    dataset: TrainingSet, earlier: TrainingSet, truth: pl.DataFrame | None, config: Config, seed: int
) -> Trial:
    selection = usable_inputs(earlier, config.credit)
    if (sample := selection.sample) is None or "mob6" not in sample.stages.get(DEFAULT, []):
        raise UserError(" ".join(["the comparison needs loans with mature mob6 labels.", *selection.notes]))
    labels = dataset.target("mob6")
    if truth is not None:
        joined = dataset.outcomes.select("application_id").join(truth, "application_id", "left", maintain_order="left")
        labels = joined["mob6"].to_numpy().astype(np.float32)
    rows = len(earlier) + np.flatnonzero(~np.isnan(labels[len(earlier) :]))
    return Trial(
        seed,
        sample,
        earlier,
        config.credit,
        None if truth is None else labels[: len(earlier)],
        dataset.inputs[rows],
        labels[rows],
        dataset.target("credit")[rows] == 0,
    )
