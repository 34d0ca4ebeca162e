"""Fits and calibrates the model, and scores the journeys that it held back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from lendstream._util.threads import one_thread
from lendstream.config.dropoff import DropoffSettings
from lendstream.models.dropoff.calibration import Calibration
from lendstream.models.dropoff.codes import STEP
from lendstream.models.dropoff.curves import fit_curves
from lendstream.models.dropoff.encoder import Encoder, Vocabulary
from lendstream.models.dropoff.examples import Examples
from lendstream.models.dropoff.fitting import fit, member_logits
from lendstream.models.dropoff.network import MEMBERS, Network
from lendstream.models.dropoff.prefixes import Indices, encode_steps

# The first folds are held back by one member each. The rest train all members.
_FOLDS = 2 * MEMBERS
_MOST_JUDGED_JOURNEYS = 15_000


@dataclass(frozen=True)
class Model:
    network: Network
    calibration: Calibration
    judged: pl.DataFrame
    """`journey`, `step`, `action`, `label` and `p_dropoff`, each from weights and a calibration fitted on others."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with one_thread(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def fit_model(examples: Examples, vocabulary: Vocabulary, settings: DropoffSettings, seed: int) -> Model:
    random = np.random.default_rng(seed)
    prefixes = encode_steps(examples.steps, Encoder(vocabulary))
    labels, folds = examples.journeys["label"].to_numpy(), _folds(examples.journeys, random)
    judged = np.sort(random.permutation(np.flatnonzero(folds < MEMBERS))[:_MOST_JUDGED_JOURNEYS])
    curves = fit_curves(prefixes.codes, len(vocabulary.numbers))
    with seeded(seed):
        network = Network(len(vocabulary.actions), curves, len(vocabulary.categories), settings.units)
        fit(network, prefixes, labels, folds, settings, random)
        rows, all_logits = member_logits(network, prefixes, judged)

    steps = prefixes.codes[rows, STEP]
    labels, folds = (np.repeat(values, prefixes.lengths)[rows] for values in (labels, folds))
    logits = all_logits.double().numpy()[folds, np.arange(len(rows))]
    scores = np.empty(len(rows))
    for own in (folds == member for member in range(MEMBERS)):
        scores[own] = Calibration.fit(steps[~own], logits[~own], labels[~own]).probabilities(steps[own], logits[own])
    table = examples.steps.select("journey", "step", "action")[rows].with_columns(label=labels, p_dropoff=scores)
    return Model(network, Calibration.fit(steps, logits, labels), table.sort("journey", "step"))


def _folds(journeys: pl.DataFrame, random: np.random.Generator) -> Indices:
    """An applicant's journeys share a fold, and every fold gets its share of those who dropped off."""
    applicants = journeys.group_by("applicant_id", maintain_order=True).agg(pl.col("dropped").any())
    order = np.lexsort([random.random(len(applicants)), applicants["dropped"].to_numpy()])
    return journeys["applicant_id"].replace_strict(applicants["applicant_id"], order.argsort() % _FOLDS).to_numpy()
