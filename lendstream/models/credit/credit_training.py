"""Trains the credit model, writes it, and describes the result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lendstream._util.progress import progress
from lendstream._util.threads import one_thread
from lendstream.config import Config
from lendstream.config.features import FeatureSet
from lendstream.models.credit.description import BLEND, DEFAULT, DESCRIPTION, SCORE_NAMES, TREES, Description
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.evaluation import fit_models
from lendstream.models.credit.input_selection import profile_of, select_inputs
from lendstream.models.credit.reasons import describe
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.report import overview
from lendstream.models.credit.report.cutoffs import cutoff_section, rejects_section
from lendstream.models.credit.report.economics import explored_sections, profit_sections
from lendstream.models.credit.report.fairness import fairness_section
from lendstream.models.credit.report.input_tables import importance_section, omissions_section
from lendstream.models.credit.report.performance import calibration_section, ranking_section, stability_section
from lendstream.models.credit.searched_features import evaluate_unsearched
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.input_checks import InputProfile
from lendstream.models.onnx_export import export_graph, export_trees
from lendstream.reports import Section, warning

_MOST_DESCRIBED_ROWS = 50_000


@dataclass(frozen=True)
class CreditOutcome:
    trained: bool
    notes: list[str]
    unmonitored: set[str]
    """The columns that get no reference distribution."""
    profile: InputProfile
    sections: list[Section] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Doubles] = field(default_factory=dict)
    """A sample of each trained score, by its name in the output."""


def train_credit(dataset: TrainingSet, features: FeatureSet, config: Config, folder: Path, seed: int) -> CreditOutcome:
    """Trains the model and writes it into `folder`, unless there is too little to learn from."""
    settings = config.credit
    selection = select_inputs(dataset, settings)
    leaks, label_notes = overview.leak_warnings(selection, settings), [*dataset.notes, *selection.notes]
    notes = [*label_notes, *overview.omissions(dataset, selection), *leaks]
    omissions = omissions_section(dataset, selection, leaks)
    unmonitored, profile = selection.unfit_to_monitor(settings), profile_of(dataset, selection)
    if (sample := selection.sample) is None:
        verdict = Section("Credit model", [warning(selection.notes[-1])])
        return CreditOutcome(
            False,
            notes,
            unmonitored,
            profile,
            [verdict, overview.labels_section(dataset, [], label_notes[:-1]), omissions],
        )

    with one_thread(), progress("Training the credit model", total=4) as advance:
        evaluation, search_warnings = evaluate_unsearched(dataset, selection, features, settings, seed)
        advance(2)
        model = fit_models(sample, settings, seed)[settings.model]
        advance(1)
        description = describe(model.name, model.stages, model.encoder, model.risk, dataset.inputs, features, settings)
        _save(model, description, folder)
        rows = slice(None, None, 1 + len(dataset) // _MOST_DESCRIBED_ROWS)
        values = model.encoder.values_of_table(dataset.inputs[rows])
        probabilities = model.predict(values)

    summary, warnings = overview.summarise(model.name, sample, evaluation), overview.model_warnings(sample, evaluation)
    warnings += search_warnings
    scores = {SCORE_NAMES[stage]: probabilities[targets[-1]] for stage, targets in model.stages.items()}
    sections = [
        overview.overview_section(summary, evaluation, [*leaks, *warnings]),
        overview.labels_section(dataset, sample.targets, label_notes),
        ranking_section(evaluation),
        calibration_section(evaluation),
        stability_section(dataset.part(rows), probabilities[evaluation.target], evaluation),
    ]
    if DEFAULT in model.stages:
        cutoffs = config.policy.cutoffs
        sections += [
            cutoff_section(evaluation),
            *([rejects_section(evaluation)] if (evaluation.labels("credit") == 0).any() else []),
            *explored_sections(sample, model.correction),
            *profit_sections(dataset.part(rows), scores, config.profit),
            fairness_section(evaluation, cutoffs.approve_below if cutoffs else None),
            importance_section(model, description, values),
        ]
    return CreditOutcome(True, [*notes, *warnings], unmonitored, profile, [*sections, omissions], summary, scores)


def _save(model: Model, description: Description, folder: Path) -> None:
    folder.mkdir()
    description = description.model_copy(update={"curves": model.curves})
    (folder / DESCRIPTION).write_text(description.model_dump_json(), encoding="utf-8")
    if model.blend is not None:
        export_trees([trees.booster for trees in model.trees], folder / TREES)
        examples = {"design": torch.zeros(8, len(model.encoder.sources)), "margins": torch.zeros(8, len(model.trees))}
        export_graph(model.blend, folder / BLEND, examples, ["log_odds"])
