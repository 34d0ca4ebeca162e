"""One out-of-time trial: what a lender could learn from, and the later applications to be judged on."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.credit.public import DATA_SETS, TEST_SHARE, write_public
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.features.defaults import prepare_features
from lendstream.history.reader import History
from lendstream.models.credit.book import Book, read_book
from lendstream.models.credit.kernels import Floats
from lendstream.models.credit.preparing import prepare
from lendstream.models.credit.sample import Sample
from lendstream.models.credit.targets import DEFAULT
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth, truth_folder

SIMULATOR = "simulator-"


@dataclass(frozen=True)
class Trial:
    seed: int
    sample: Sample
    hidden_labels: Floats | None
    """The outcome of every application in the sample, where the source knows it. Only the ceiling reads it."""
    test_values: Floats
    test_labels: Floats
    test_rejected: Floats


def make_trial(source: str, seed: int, config: Config, data: Path | None) -> Trial:
    """`source` is a public data set's name, `simulator-N` for N applicants, or a history folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "history")
        if source in DATA_SETS:
            if data is None:
                raise UserError(f"{source} is a public data set. Set LENDSTREAM_DATA to their folder.")
            truth, test_from_ms = write_public(source, data, seed, folder)
            book = _read(History.open(folder), config)
            return _split(book, book.part(np.flatnonzero(book.outcomes["time"] < test_from_ms)), truth, config, seed)
        if source.startswith(SIMULATOR):
            simulate(int(source.removeprefix(SIMULATOR)), seed, folder)
        else:
            folder = Path(source)
        history = History.open(folder)
        book = _read(history, config)
        if truth_folder(folder).is_dir():
            # Labels as they stood on the day of the split, young cohorts and all.
            earlier = _read(history.before(book.outcomes["time"][int(len(book) * (1 - TEST_SHARE))]), config)
            earlier = replace(book.part(slice(len(earlier))), outcomes=earlier.outcomes)
            return _split(book, earlier, read_truth(folder).applications, config, seed)
        loans = np.flatnonzero(~np.isnan(book.target("mob6")))
        end = loans[int(len(loans) * (1 - TEST_SHARE))] if len(loans) else 0
        return _split(book, book.part(slice(end)), None, config, seed)


def _read(history: History, config: Config) -> Book:
    history, features = prepare_features(history, config)
    return read_book(history, config, features)


def _split(book: Book, earlier: Book, truth: pl.DataFrame | None, config: Config, seed: int) -> Trial:
    prepared = prepare(earlier, config.credit, seed)
    if (sample := prepared.sample) is None or "mob6" not in sample.stages.get(DEFAULT, []):
        raise UserError(" ".join(["the comparison needs loans with mature mob6 labels.", *prepared.notes]))
    labels = book.target("mob6")
    if truth is not None:
        joined = book.outcomes.select("application_id").join(truth, "application_id", "left", maintain_order="left")
        labels = joined["mob6"].to_numpy().astype(np.float32)
    rows = len(earlier) + np.flatnonzero(~np.isnan(labels[len(earlier) :]))
    return Trial(
        seed,
        sample,
        None if truth is None else labels[: len(earlier)],
        sample.encoder.values_of_table(book.inputs[rows]),
        labels[rows],
        book.target("credit")[rows] == 0,
    )
