"""The two recipes: MSIS with its direct path and its blend, and XGBoost alone."""

from dataclasses import dataclass, field

import numpy as np
import torch

from lendstream.models.credit.descent import Schedule, descend, outputs_of
from lendstream.models.credit.kernels import Floats
from lendstream.models.credit.logistic import FREE_VARIANCE, fit_logistic
from lendstream.models.credit.losses import Loss, Objective
from lendstream.models.credit.model import Blend, Mix, Model
from lendstream.models.credit.msis import EMBEDDING_SIZE, Msis
from lendstream.models.credit.sample import FOLDS, Sample, Task
from lendstream.models.credit.scorecard import Linear, fit_scorecard
from lendstream.models.credit.targets import APPROVAL, DEFAULT
from lendstream.models.credit.trees import fit_trees

# Past these many rows times columns a learner takes a random sample, which bounds its time and memory.
_LAST_STAGE_CELLS, _EARLIER_STAGE_CELLS = 30_000_000, 12_000_000
# The parts of a blend start with equal weights, and move about this far unless the evidence is strong.
_BLEND_VARIANCE = 0.15**2


@dataclass(frozen=True)
class Recipe:
    """What the benchmark varies."""

    embedding_size: int = EMBEDDING_SIZE
    objective: Objective = field(default_factory=Objective)
    schedule: Schedule = field(default_factory=Schedule)
    approval_path: bool = True


def fit_msis(sample: Sample, seed: int, recipe: Recipe | None = None) -> Model:
    recipe = recipe or Recipe()
    tasks = _tasks(sample, seed)
    approval = nothing = Linear.constant(sample, 0.0)
    scorecards, slope = {}, 0.0
    for stage, task in tasks.items():
        if stage == DEFAULT and APPROVAL in tasks and recipe.approval_path:
            approval = _standardised(scorecards[APPROVAL])
        scorecards[stage], slope = fit_scorecard(sample, task, approval)

    # Trees and networks cannot see past the approved, so both start from what the old policy's margin says.
    last = tasks[sample.last_stage]
    path = approval.scaled(slope)
    anchor = path.scaled(1.0, _weigh(last, path.held_out[last.rows], {})[0])
    trees = fit_trees(sample, last, anchor.held_out[last.rows] + last.offsets, seed)
    generator = torch.Generator().manual_seed(seed)
    network = Msis(len(sample.encoder.sources), sample.stages, FOLDS, generator, recipe.embedding_size)
    descend(network, sample, Loss(sample, anchor.held_out, recipe.objective), recipe.schedule, seed)

    mixes = [Mix(nothing.scaled(1.0, float(base)), network_weight=1.0) for base in sample.base_log_odds()]
    for stage, task in tasks.items():
        index = sample.targets.index(sample.stages[stage][-1])
        start = anchor if task is last else Linear.constant(sample, task.base)
        scorecard = scorecards[stage] + start.scaled(-1.0)
        outputs = outputs_of(network, sample.encoder, sample.values[task.rows]).numpy()
        parts = {
            "scorecard": scorecard.held_out[task.rows],
            "network": outputs[sample.folds[task.rows], index, np.arange(len(task.rows))],
            **({"trees": trees.held_out} if task is last else {}),
        }
        bias, weights = _weigh(task, start.held_out[task.rows], parts)
        direct = start + scorecard.scaled(weights["scorecard"], bias)
        mixes[index] = Mix(direct, weights["network"], trees if task is last else None, weights.get("trees", 0.0))

    held_out = _spread(sample, last, anchor.held_out[last.rows] + bias + sum(weights[n] * parts[n] for n in parts))
    facts = weights | ({} if approval is nothing else {"approval_slope": slope})
    name = "msis+xgboost" if weights["trees"] else "msis"
    return Model(name, sample.encoder, sample.stages, Blend(mixes, network), [trees], held_out, facts)


def fit_xgboost(sample: Sample, seed: int) -> Model:
    """Trees for each stage's longest target. A shorter target is a fixed share of it."""
    mixes = [Mix(Linear.constant(sample, float(base))) for base in sample.base_log_odds()]
    for stage, task in _tasks(sample, seed).items():
        start = np.full(len(task.rows), task.base, np.float32)
        trees = fit_trees(sample, task, start + task.offsets, seed)
        bias, weights = _weigh(task, start, {"trees": trees.held_out})
        index = sample.targets.index(sample.stages[stage][-1])
        mixes[index] = Mix(Linear.constant(sample, task.base + bias), trees=trees, trees_weight=weights["trees"])
    held_out = _spread(sample, task, start + bias + weights["trees"] * trees.held_out)
    boosted = [mix.trees for mix in mixes if mix.trees]
    return Model("xgboost", sample.encoder, sample.stages, Blend(mixes, None), boosted, held_out, weights)


def _tasks(sample: Sample, seed: int) -> dict[str, Task]:
    cells = dict.fromkeys(sample.stages, _EARLIER_STAGE_CELLS) | {sample.last_stage: _LAST_STAGE_CELLS}
    width = max(len(sample.encoder.sources), 100)
    return {stage: sample.task(stage, most // width, seed) for stage, most in cells.items()}


def _standardised(approval: Linear) -> Linear:
    """A policy that could hardly be predicted has a margin that hardly varies, and it stays that small."""
    deviation = max(float(approval.held_out.std()), 1.0)
    return approval.scaled(1 / deviation, -float(approval.held_out.mean()) / deviation)


def _weigh(task: Task, start: Floats, parts: dict[str, Floats]) -> tuple[float, dict[str, float]]:
    """Blends and calibrates in one regression on held-out log-odds. A part that does harm gets no weight."""
    columns = np.column_stack([np.ones_like(start), *parts.values()])
    judged = ~np.isnan(columns).any(axis=1)
    priors = [(0.0 if parts else task.base, FREE_VARIANCE), *((1 / len(parts), _BLEND_VARIANCE) for _ in parts)]
    bias, *found = fit_logistic(columns[judged], task.labels[judged], (start + task.offsets)[judged], priors).tolist()
    weights = dict(zip(parts, found, strict=True))
    if min(found, default=0) < 0:
        worst = min(weights, key=weights.__getitem__)
        bias, others = _weigh(task, start, {name: part for name, part in parts.items() if name != worst})
        weights = {worst: 0.0, **others}
    return bias, weights


def _spread(sample: Sample, task: Task, log_odds: Floats) -> Floats:
    spread = np.full(len(sample.values), np.nan, np.float32)
    spread[task.rows] = log_odds
    return spread
