"""The two recipes: MSIS with its direct path and its blend, and XGBoost alone."""

from dataclasses import dataclass, field

import numpy as np
import torch

from lendstream.models.credit.anchor import fit_anchor
from lendstream.models.credit.descent import Schedule, descend, outputs_of
from lendstream.models.credit.kernels import Floats
from lendstream.models.credit.losses import Loss, Objective
from lendstream.models.credit.model import Blend, Mix, Model
from lendstream.models.credit.msis import Msis
from lendstream.models.credit.sample import FOLDS, Sample, Task
from lendstream.models.credit.scorecard import Linear, fit_scorecard
from lendstream.models.credit.targets import APPROVAL, DEFAULT
from lendstream.models.credit.trees import fit_trees
from lendstream.models.credit.weighing import weigh

# Past these many rows times columns a learner takes a random sample, which bounds its time and memory.
_LAST_STAGE_CELLS, _EARLIER_STAGE_CELLS = 30_000_000, 12_000_000


@dataclass(frozen=True)
class Recipe:
    """What the benchmark varies."""

    objective: Objective = field(default_factory=Objective)
    approval_path: bool = True
    parts: tuple[str, ...] = ("network", "scorecard", "trees")


def fit_msis(sample: Sample, seed: int, recipe: Recipe | None = None) -> Model:
    """Each part learns what to add to a stage's start: its base rate or, for default, what approval says of it."""
    recipe = recipe or Recipe()
    tasks, last = _tasks(sample, seed), sample.last_stage
    starts = {stage: Linear.constant(sample, task.base) for stage, task in tasks.items()}
    scorecards: dict[str, Linear] = {}
    facts = {}
    for stage, task in tasks.items():
        if stage == DEFAULT and APPROVAL in tasks and recipe.approval_path:
            starts[stage], facts["approval_slope"] = fit_anchor(starts[APPROVAL] + scorecards[APPROVAL], task)
        scorecards[stage] = fit_scorecard(sample, task, starts[stage])
    trees = fit_trees(sample, tasks[last], starts[last].held_out[tasks[last].rows] + tasks[last].offsets, seed)
    generator = torch.Generator().manual_seed(seed)
    network = Msis(len(sample.encoder.sources), sample.stages, FOLDS, generator)
    descend(network, sample, Loss(sample, starts[last].held_out, recipe.objective), Schedule(), seed)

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
        weighing = weigh(task, starts[stage].held_out[task.rows], parts, follows_latest=stage == APPROVAL)
        weights = dict.fromkeys(Recipe.parts, 0.0) | weighing.weights
        direct = starts[stage] + scorecards[stage].scaled(weights["scorecard"], weighing.bias)
        mixes[index] = Mix(direct, weights["network"], trees if stage == last else None, weights["trees"])

    held_out = _spread(sample, tasks[last], weighing.log_odds)
    name = "msis+xgboost" if weights["trees"] else "msis"
    return Model(name, sample.encoder, sample.stages, Blend(mixes, network), [trees], held_out, weights | facts)


def fit_xgboost(sample: Sample, seed: int) -> Model:
    """Trees for each stage's longest target. A shorter target is a fixed share of it."""
    mixes = [Mix(Linear.constant(sample, float(base))) for base in sample.base_log_odds()]
    for stage, task in _tasks(sample, seed).items():
        start = np.full(len(task.rows), task.base, np.float32)
        trees = fit_trees(sample, task, start + task.offsets, seed)
        weighing = weigh(task, start, {"trees": trees.held_out}, follows_latest=stage == APPROVAL)
        index = sample.targets.index(sample.stages[stage][-1])
        direct = Linear.constant(sample, task.base + weighing.bias)
        mixes[index] = Mix(direct, trees=trees, trees_weight=weighing.weights.get("trees", 0.0))
    held_out = _spread(sample, task, weighing.log_odds)
    boosted = [mix.trees for mix in mixes if mix.trees]
    return Model("xgboost", sample.encoder, sample.stages, Blend(mixes, None), boosted, held_out, weighing.weights)


def _tasks(sample: Sample, seed: int) -> dict[str, Task]:
    cells = dict.fromkeys(sample.stages, _EARLIER_STAGE_CELLS) | {sample.last_stage: _LAST_STAGE_CELLS}
    width = max(len(sample.encoder.sources), 100)
    return {stage: sample.task(stage, most // width, seed) for stage, most in cells.items()}


def _spread(sample: Sample, task: Task, log_odds: Floats) -> Floats:
    spread = np.full(len(sample.values), np.nan, np.float32)
    spread[task.rows] = log_odds
    return spread
