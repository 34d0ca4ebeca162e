"""A fitted credit model, and the two ways to fit one.

A target's log-odds are a weighted sum of a linear model, boosted trees and the MSIS ensemble. The `msis` recipe fits
all three, and the `xgboost` recipe only the trees.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.approval_prior import fit_approval_prior
from lendstream.models.credit.description import APPROVAL, DEFAULT, Stages, has_longer
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.msis import Msis
from lendstream.models.credit.sample import FOLDS, Sample, Task
from lendstream.models.credit.scorecard import Linear, fit_scorecard
from lendstream.models.credit.stacking import fit_stack
from lendstream.models.credit.train_loop import Loss, Objective, Schedule, outputs_of, train_network
from lendstream.models.credit.trees import Trees, fit_trees

_CHUNK_ROWS = 1024

# Past these many rows times columns a learner takes a random sample, which bounds its time and memory.
_LAST_STAGE_CELLS, _EARLIER_STAGE_CELLS = 30_000_000, 12_000_000


@dataclass(frozen=True)
class Mix:
    """The parts of one target's log-odds, with their weights."""

    direct: Linear
    network_weight: float = 0.0
    trees: Trees | None = None
    trees_weight: float = 0.0


class Blend(nn.Module):
    """Adds up each target's parts. It is exported as the graph that serves."""

    def __init__(self, mixes: list[Mix], network: nn.Module | None) -> None:
        super().__init__()
        self.network = network
        self.direct = _constant(np.column_stack([mix.direct.weights for mix in mixes]))
        self.biases = _constant([mix.direct.bias for mix in mixes])
        self.network_weights = _constant([mix.network_weight for mix in mixes])
        self.trees_weights = _constant(np.diag([mix.trees_weight for mix in mixes])[[bool(mix.trees) for mix in mixes]])

    def forward(self, design: Tensor, margins: Tensor) -> Tensor:
        log_odds = torch.addmm(self.biases, design, self.direct) + margins @ self.trees_weights
        if self.network is None:
            return log_odds
        outputs: Tensor = self.network(design)
        return log_odds + outputs.mean(dim=0).T * self.network_weights


@dataclass(frozen=True)
class Model:
    """A fitted credit model, before it is exported."""

    name: str
    encoder: Encoder
    stages: Stages
    blend: Blend
    trees: list[Trees]
    held_out: Floats
    """The last stage's log-odds for each row of the sample, from parts that did not see it. NaN where there is none."""
    facts: dict[str, float]
    """The weights that the report shows."""

    def log_odds(self, values: Floats) -> Floats:
        margins = np.column_stack([trees.margins(values) for trees in self.trees])
        count = math.ceil(len(values) / _CHUNK_ROWS)
        chunks = zip(np.array_split(values, count), np.array_split(margins, count), strict=True)
        with torch.no_grad():
            parts = [self.blend(torch.from_numpy(self.encoder.design(a)), torch.from_numpy(b)) for a, b in chunks]
        return torch.cat(parts).numpy()

    def predict(self, values: Floats) -> dict[str, Doubles]:
        """Each target's probabilities."""
        probabilities = kernels.to_probabilities(self.log_odds(values), has_longer(self.stages))
        names = [name for targets in self.stages.values() for name in targets]
        return dict(zip(names, probabilities.T, strict=True))


def _constant(values: object) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float32), requires_grad=False)


@dataclass(frozen=True)
class Recipe:
    """The choices in `fit_msis` that the benchmark varies."""

    objective: Objective = field(default_factory=Objective)
    approval_path: bool = True
    parts: tuple[str, ...] = ("network", "scorecard", "trees")


def fit_msis(sample: Sample, seed: int, recipe: Recipe | None = None) -> Model:
    """Fits the networks, a scorecard and trees, and stacks them.

    Each learns what to add to a stage's starting log-odds: its base rate or, for default, the approval prior.
    """
    recipe = recipe or Recipe()
    tasks, last = _tasks(sample, seed), sample.last_stage
    starts = {stage: Linear.constant(sample, task.base) for stage, task in tasks.items()}
    scorecards: dict[str, Linear] = {}
    facts = {}
    for stage, task in tasks.items():
        if stage == DEFAULT and APPROVAL in tasks and recipe.approval_path:
            starts[stage], facts["approval_slope"] = fit_approval_prior(starts[APPROVAL] + scorecards[APPROVAL], task)
        scorecards[stage] = fit_scorecard(sample, task, starts[stage])
    trees = fit_trees(sample, tasks[last], starts[last].held_out[tasks[last].rows] + tasks[last].offsets, seed)
    generator = torch.Generator().manual_seed(seed)
    network = Msis(len(sample.encoder.sources), sample.stages, FOLDS, generator)
    train_network(network, sample, Loss(sample, starts[last].held_out, recipe.objective), Schedule(), seed)

    mixes = [Mix(Linear.constant(sample, float(base)), network_weight=1.0) for base in sample.base_log_odds()]
    for stage, task in tasks.items():
        index = sample.targets.index(sample.stages[stage][-1])
        outputs = outputs_of(network, sample.encoder, sample.values[task.rows]).numpy()
        parts = {
            "network": outputs[sample.folds[task.rows], index, np.arange(len(task.rows))],
            "scorecard": scorecards[stage].held_out[task.rows],
            **({"trees": trees.held_out} if stage == last else {}),
        }
        parts = {name: part for name, part in parts.items() if name in recipe.parts}
        stack = fit_stack(task, starts[stage].held_out[task.rows], parts, follows_latest=stage == APPROVAL)
        weights = dict.fromkeys(Recipe.parts, 0.0) | stack.weights
        direct = starts[stage] + scorecards[stage].scaled(weights["scorecard"], stack.bias)
        mixes[index] = Mix(direct, weights["network"], trees if stage == last else None, weights["trees"])

    held_out = _spread(sample, tasks[last], stack.log_odds)
    name = "msis+xgboost" if weights["trees"] else "msis"
    return Model(name, sample.encoder, sample.stages, Blend(mixes, network), [trees], held_out, weights | facts)


def fit_xgboost(sample: Sample, seed: int) -> Model:
    """Fits trees for each stage's longest target. A shorter target is a fixed share of that."""
    mixes = [Mix(Linear.constant(sample, float(base))) for base in sample.base_log_odds()]
    for stage, task in _tasks(sample, seed).items():
        start = np.full(len(task.rows), task.base, np.float32)
        trees = fit_trees(sample, task, start + task.offsets, seed)
        stack = fit_stack(task, start, {"trees": trees.held_out}, follows_latest=stage == APPROVAL)
        index = sample.targets.index(sample.stages[stage][-1])
        direct = Linear.constant(sample, task.base + stack.bias)
        mixes[index] = Mix(direct, trees=trees, trees_weight=stack.weights.get("trees", 0.0))
    held_out = _spread(sample, task, stack.log_odds)
    boosted = [mix.trees for mix in mixes if mix.trees]
    return Model("xgboost", sample.encoder, sample.stages, Blend(mixes, None), boosted, held_out, stack.weights)


def _tasks(sample: Sample, seed: int) -> dict[str, Task]:
    cells = dict.fromkeys(sample.stages, _EARLIER_STAGE_CELLS) | {sample.last_stage: _LAST_STAGE_CELLS}
    width = max(len(sample.encoder.sources), 100)
    return {stage: sample.task(stage, most // width, seed) for stage, most in cells.items()}


def _spread(sample: Sample, task: Task, log_odds: Floats) -> Floats:
    spread = np.full(len(sample.values), np.nan, np.float32)
    spread[task.rows] = log_odds
    return spread
