"""Fits and calibrates the drop-off model, and writes it as the files that `DropoffScorer` loads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from lendstream._util.threads import one_thread
from lendstream.config.dropoff import DropoffSettings
from lendstream.models.dropoff.action_encoder import Encoder, Vocabulary
from lendstream.models.dropoff.calibration import Calibration
from lendstream.models.dropoff.dropoff_scorer import DESCRIPTION, GRAPH, Description
from lendstream.models.dropoff.examples import Examples
from lendstream.models.dropoff.gru import MEMBERS, Network, fit_curves
from lendstream.models.dropoff.gru_fitting import Indices, encode_steps, fit, member_logits
from lendstream.models.dropoff.memory import STATE
from lendstream.models.dropoff.trail_kernel import STEP
from lendstream.models.onnx_export import export_graph

# The first folds are held back by one member each. The rest train all members.
_FOLDS = 2 * MEMBERS
_MOST_VALIDATION_JOURNEYS = 15_000

# A GRU's state lies between -1 and 1, so 16-bit fixed point keeps it to 3e-5 in half the bytes.
_STATE_SCALE = np.iinfo(STATE).max - 1
_MOST_LOG_ODDS = 12


@dataclass(frozen=True)
class Model:
    network: Network
    calibration: Calibration
    validation: pl.DataFrame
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
    validation = np.sort(random.permutation(np.flatnonzero(folds < MEMBERS))[:_MOST_VALIDATION_JOURNEYS])
    curves = fit_curves(prefixes.codes, len(vocabulary.numbers))
    with seeded(seed):
        network = Network(len(vocabulary.actions), curves, len(vocabulary.categories), settings.units)
        fit(network, prefixes, labels, folds, settings, random)
        rows, all_logits = member_logits(network, prefixes, validation)

    steps = prefixes.codes[rows, STEP]
    labels, folds = (np.repeat(values, prefixes.lengths)[rows] for values in (labels, folds))
    logits = all_logits.double().numpy()[folds, np.arange(len(rows))]
    scores = np.empty(len(rows))
    for own in (folds == member for member in range(MEMBERS)):
        scores[own] = Calibration.fit(steps[~own], logits[~own], labels[~own]).probabilities(steps[own], logits[own])
    table = examples.steps.select("journey", "step", "action")[rows].with_columns(label=labels, p_dropoff=scores)
    return Model(network, Calibration.fit(steps, logits, labels), table.sort("journey", "step"))


def _folds(journeys: pl.DataFrame, random: np.random.Generator) -> Indices:
    """Each journey's fold. An applicant's journeys share one, and every fold gets its share of those who left."""
    applicants = journeys.group_by("applicant_id", maintain_order=True).agg(pl.col("dropped").any())
    order = np.lexsort([random.random(len(applicants)), applicants["dropped"].to_numpy()])
    return journeys["applicant_id"].replace_strict(applicants["applicant_id"], order.argsort() % _FOLDS).to_numpy()


class _Step(nn.Module):
    """One action of each journey: the calibrated score, and the next state."""

    def __init__(self, network: Network, calibration: Calibration) -> None:
        super().__init__()
        self.network = network
        # Steps count from one.
        self.slopes = torch.tensor([0, *calibration.slopes / MEMBERS], dtype=torch.float32)
        self.shifts = torch.tensor([0, *calibration.shifts], dtype=torch.float32)

    def forward(self, codes: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        gates, context = self.network.embed(codes)
        state = self.network.advance(gates, state.transpose(0, 1).float() * (1 / _STATE_SCALE))
        # Added one by one, as a reduction's order depends on the number of rows.
        first, *others = self.network.head(state, context).split(1)
        steps = codes[:, STEP]
        odds = sum(others, first) * self.slopes.index_select(0, steps) + self.shifts.index_select(0, steps)
        p_dropoff = torch.sigmoid(odds.clamp(-_MOST_LOG_ODDS, _MOST_LOG_ODDS))
        return p_dropoff.view(-1), (state * _STATE_SCALE).to(torch.int16).transpose(0, 1)


def save_model(folder: Path, network: Network, calibration: Calibration, vocabulary: Vocabulary) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    example = {
        "codes": torch.zeros(2, Encoder(vocabulary).width, dtype=torch.int32),
        "state": torch.zeros(2, MEMBERS, network.units, dtype=torch.int16),
    }
    export_graph(_Step(network, calibration), folder / GRAPH, example, ["p_dropoff", "next_state"])
    (folder / DESCRIPTION).write_bytes(msgspec.json.encode(Description(vocabulary, MEMBERS, network.units)))
