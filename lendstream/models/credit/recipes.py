"""A fitted credit model, and the two ways to fit one.

The `msis` recipe sums a linear model, boosted trees and the MSIS ensemble, and the `xgboost` recipe has only trees.
A network cannot be held to a shape. So for default, the ensemble and the linear model teach one curve for each input,
and the curves serve in their place.
"""

import copy
import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.approval_prior import fit_approval_prior
from lendstream.models.credit.curves import fit_curves, teaching_rows
from lendstream.models.credit.description import APPROVAL, DEFAULT, Curves, Stages, has_longer
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.linear import Linear, fit_linear
from lendstream.models.credit.logistic import FREE_VARIANCE, fit_logistic
from lendstream.models.credit.msis import Msis
from lendstream.models.credit.sample import FOLDS, Correction, Sample, Task
from lendstream.models.credit.shapes import TURNS, choose_shapes
from lendstream.models.credit.stacking import fit_stack
from lendstream.models.credit.train_loop import Loss, Objective, Schedule, outputs_of, train_network
from lendstream.models.credit.trees import Trees, fit_trees

_CHUNK_ROWS = 1024
# If default falls at least this fast with the old policy's margin, the inputs that the policy read affect risk.
_WORKING_SLOPE = -0.2
# The networks are the one part that depends on the seed. With more weight on default, its reasons would too.
_NETWORK_WEIGHT = 0.05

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

    def __init__(self, mixes: list[Mix], network: Msis | None) -> None:
        super().__init__()
        self.network = network
        self.direct = _constant(np.column_stack([mix.direct.weights for mix in mixes]))
        self.biases = _constant([mix.direct.bias for mix in mixes])
        # The network may lack the last stage's targets.
        outputs = network.target_count if network else 0
        self.network_weights = _constant(np.diag([mix.network_weight for mix in mixes])[:outputs])
        self.trees_weights = _constant(np.diag([mix.trees_weight for mix in mixes])[[bool(mix.trees) for mix in mixes]])

    def forward(self, design: Tensor, margins: Tensor) -> Tensor:
        log_odds = torch.addmm(self.biases, design, self.direct) + margins @ self.trees_weights
        if self.network is None:
            return log_odds
        outputs: Tensor = self.network(design)
        return log_odds + outputs.mean(dim=0).T @ self.network_weights


@dataclass(frozen=True)
class Model:
    """A fitted credit model, before it is exported."""

    name: str
    encoder: Encoder
    stages: Stages
    blend: Blend | None
    """None for a scorecard, which has only curves."""
    trees: list[Trees]
    held_out: Floats
    """The last stage's log-odds for each row of the sample, from parts that did not see it. NaN where there is none."""
    facts: dict[str, float]
    """The weights that the report shows."""
    curves: Curves | None = None
    correction: Correction | None = None

    def log_odds(self, values: Floats) -> Floats:
        if self.blend is None:
            return self._curves(values)
        count = math.ceil(len(values) / _CHUNK_ROWS)
        chunks = zip(np.array_split(values, count), np.array_split(self._margins(values), count), strict=True)
        with torch.no_grad():
            parts = [self.blend(torch.from_numpy(self.encoder.design(a)), torch.from_numpy(b)) for a, b in chunks]
        log_odds: Floats = torch.cat(parts).numpy() + self._curves(values)
        return log_odds

    @property
    def trees_weight(self) -> float | None:
        """The last trees' weight in the last target."""
        return None if self.blend is None else float(self.blend.trees_weights[-1, -1])

    def risk(self, values: Floats) -> Floats:
        """The log-odds of default. They take no network, so this is quicker than `log_odds`."""
        risk: Floats = self._curves(values)[:, -1]
        if self.blend is not None:
            risk += self.blend.biases.numpy()[-1] + self._margins(values) @ self.blend.trees_weights.numpy()[:, -1]
        return risk

    def _margins(self, values: Floats) -> Floats:
        return np.column_stack([trees.margins(self.encoder.for_trees(values)) for trees in self.trees])

    def _curves(self, values: Floats) -> Floats:
        if self.curves is None:
            return np.zeros((len(values), 1), np.float32)
        return self.curves.log_odds(values, self.encoder.is_category)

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
    parts: tuple[str, ...] = ("network", "linear", "trees")


@dataclass(frozen=True)
class Baseline:
    """The linear fits that every recipe starts from, and the sample with the shapes that they suggest."""

    sample: Sample
    tasks: dict[str, Task]
    starts: dict[str, Linear]
    """Each stage's starting log-odds: its base rate or, for default, the approval prior."""
    linears: dict[str, Linear]
    """What the inputs add to those."""
    facts: dict[str, float]


def fit_baseline(sample: Sample, *, approval_path: bool = True) -> Baseline:
    cells = dict.fromkeys(sample.stages, _EARLIER_STAGE_CELLS) | {sample.last_stage: _LAST_STAGE_CELLS}
    tasks = {stage: sample.task(stage, most // max(len(sample.encoder.sources), 100)) for stage, most in cells.items()}
    starts = {stage: Linear.constant(sample, task.base) for stage, task in tasks.items()}
    linears: dict[str, Linear] = {}
    facts = {}
    for stage, task in tasks.items():
        if stage == DEFAULT and APPROVAL in tasks and approval_path:
            prior = fit_approval_prior(starts[APPROVAL] + linears[APPROVAL], task)
            starts[stage], facts["approval_slope"] = prior
        linears[stage] = fit_linear(sample, task, starts[stage])
    if DEFAULT in tasks:
        trusted = sample.policy_inputs if facts.get("approval_slope", 0) <= _WORKING_SLOPE else frozenset()
        trusted = trusted or sample.guessed_inputs
        inputs = [
            item.model_copy(update={"affects_risk": item.affects_risk or item.column in trusted})
            for item in sample.encoder.inputs
        ]
        sample = replace(sample, encoder=Encoder(inputs))
        shaped = choose_shapes(sample, tasks[DEFAULT], starts[DEFAULT] + linears[DEFAULT])
        sample = replace(sample, encoder=Encoder(shaped))
    return Baseline(sample, tasks, starts, linears, facts)


def fit_msis(baseline: Baseline, seed: int, recipe: Recipe | None = None) -> Model:
    """Fits the networks and the trees, and stacks them with the linear fit. Each adds to a stage's start."""
    recipe = recipe or Recipe()
    sample, tasks, starts, last = baseline.sample, baseline.tasks, baseline.starts, baseline.sample.last_stage
    margins = starts[last].held_out[tasks[last].rows] + tasks[last].offsets
    trees = fit_trees(sample, tasks[last], margins, shaped=last == DEFAULT)
    generator = torch.Generator().manual_seed(seed)
    network = Msis(len(sample.encoder.sources), sample.stages, FOLDS, generator)
    train_network(network, sample, Loss(sample, starts[last].held_out, recipe.objective), Schedule(), seed)

    mixes = [Mix(Linear.constant(sample, float(base)), network_weight=1.0) for base in sample.base_log_odds()]
    for stage, task in tasks.items():
        index = sample.targets.index(sample.stages[stage][-1])
        outputs = outputs_of(network, sample.encoder, sample.values[task.rows]).numpy()
        parts = {
            "network": outputs[sample.folds[task.rows], index, np.arange(len(task.rows))],
            "linear": baseline.linears[stage].held_out[task.rows],
            **({"trees": trees.held_out} if stage == last else {}),
        }
        parts = {name: part for name, part in parts.items() if name in recipe.parts}
        fixed = {"network": _NETWORK_WEIGHT} if stage == DEFAULT else {}
        stack = fit_stack(task, starts[stage].held_out[task.rows], parts, follows_latest=stage == APPROVAL, fixed=fixed)
        weights = dict.fromkeys(Recipe.parts, 0.0) | stack.weights
        direct = starts[stage] + baseline.linears[stage].scaled(weights["linear"], stack.bias)
        mixes[index] = Mix(direct, weights["network"], trees if stage == last else None, weights["trees"])

    held_out = _spread(sample, tasks[last], stack.log_odds)
    name = "msis+xgboost" if weights["trees"] else "msis"
    facts = weights | baseline.facts
    model = Model(name, sample.encoder, sample.stages, Blend(mixes, network), [trees], held_out, facts)
    return _with_curves(model, mixes, network, baseline) if last == DEFAULT else model


def _with_curves(model: Model, mixes: list[Mix], network: Msis, baseline: Baseline) -> Model:
    """The model with curves in place of the network's and the linear part's share of each default target."""
    sample, task = baseline.sample, baseline.tasks[DEFAULT]
    earlier = len(mixes) - len(sample.stages[DEFAULT])
    values = sample.values[teaching_rows(len(sample.values), len(sample.encoder.sources))]
    without_trees = Blend([replace(mix, trees_weight=0.0) for mix in mixes], network)
    teacher = replace(model, blend=without_trees).log_odds(values)[:, earlier:]
    taught = fit_curves(sample.encoder.inputs, values, teacher, [-kernels.LARGEST_SCORE, *TURNS, kernels.LARGEST_SCORE])
    tables = np.pad(taught.tables, ((0, 0), (0, 0), (earlier, 0)))
    curves = Curves(bases=[0.0] * earlier + taught.bases, tables=tables.tolist())
    # The curves stand in for the last stage, so it need not be run.
    served = copy.deepcopy(network)
    del served.stages[-1]

    def with_level(level: float) -> Model:
        emptied = [replace(mix, direct=Linear.constant(sample, 0.0), network_weight=0.0) for mix in mixes[earlier:]]
        emptied[-1] = replace(emptied[-1], direct=Linear.constant(sample, level))
        return replace(model, blend=Blend([*mixes[:earlier], *emptied], served if earlier else None), curves=curves)

    # The curves match the teacher on all applicants, which may leave them too high or too low on the loans.
    risks = with_level(0.0).risk(sample.values[task.rows]) + task.offsets
    level = fit_logistic(np.ones_like(risks)[:, None], task.labels, risks, [(0.0, FREE_VARIANCE)]).weights[0]
    return with_level(float(level))


def fit_xgboost(baseline: Baseline) -> Model:
    """Fits trees for each stage's longest target. A shorter target is a fixed share of that."""
    sample = baseline.sample
    mixes = [Mix(Linear.constant(sample, float(base))) for base in sample.base_log_odds()]
    for stage, task in baseline.tasks.items():
        start = np.full(len(task.rows), task.base, np.float32)
        trees = fit_trees(sample, task, start + task.offsets, shaped=stage == DEFAULT)
        stack = fit_stack(task, start, {"trees": trees.held_out}, follows_latest=stage == APPROVAL)
        index = sample.targets.index(sample.stages[stage][-1])
        direct = Linear.constant(sample, task.base + stack.bias)
        mixes[index] = Mix(direct, trees=trees, trees_weight=stack.weights.get("trees", 0.0))
    held_out = _spread(sample, task, stack.log_odds)
    boosted = [mix.trees for mix in mixes if mix.trees]
    return Model("xgboost", sample.encoder, sample.stages, Blend(mixes, None), boosted, held_out, stack.weights)


def _spread(sample: Sample, task: Task, log_odds: Floats) -> Floats:
    spread = np.full(len(sample.values), np.nan, np.float32)
    spread[task.rows] = log_odds
    return spread
