"""Trains the credit model, writes it, and describes the result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lendstream._util.progress import progress
from lendstream._util.threads import one_thread
from lendstream.config import Config
from lendstream.config.credit import CreditSettings
from lendstream.config.features import FeatureSet
from lendstream.events.values import MissingCodes, fold
from lendstream.models.bundle import Bundle
from lendstream.models.credit.benchmark import Benchmark, read_benchmark
from lendstream.models.credit.credit_scorer import CreditScorer
from lendstream.models.credit.description import BLEND, DEFAULT, DESCRIPTION, SCORE_NAMES, SCORECARD, TREES, Description
from lendstream.models.credit.encoding_kernels import Doubles
from lendstream.models.credit.evaluation import Evaluation, fit_models
from lendstream.models.credit.input_selection import profile_of, select_inputs
from lendstream.models.credit.reasons import describe
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.report import overview
from lendstream.models.credit.report.cutoffs import Shipped, cutoff_section, rejects_section
from lendstream.models.credit.report.economics import explored_sections, profit_sections
from lendstream.models.credit.report.fairness import compare_groups
from lendstream.models.credit.report.groups import segments_section
from lendstream.models.credit.report.input_effects import card_rows, card_section, inputs_section, write_card
from lendstream.models.credit.report.input_tables import omissions_section
from lendstream.models.credit.report.labels import labels_section
from lendstream.models.credit.report.performance import (
    benchmark_section,
    calibration_section,
    ranking_section,
    stability_section,
)
from lendstream.models.credit.report.policy_in_force import decide_history, policy_section, reasons_section
from lendstream.models.credit.searched_features import evaluate_unsearched
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.input_checks import InputProfile
from lendstream.models.onnx_export import export_graph, export_trees
from lendstream.models.reference import Distribution, Reference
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
            [verdict, labels_section(dataset, [], label_notes[:-1]), omissions],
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

    target, risks = evaluation.target, probabilities[evaluation.target]
    summary, warnings = overview.summarise(model.name, sample, evaluation), overview.model_warnings(sample, evaluation)
    warnings += search_warnings
    scores = {SCORE_NAMES[stage]: probabilities[targets[-1]] for stage, targets in model.stages.items()}
    benchmark = _benchmark(evaluation, settings) if DEFAULT in model.stages else None
    sections = [
        labels_section(dataset, sample.targets, label_notes),
        ranking_section(evaluation),
        *([benchmark_section(evaluation, benchmark)] if benchmark else []),
        calibration_section(evaluation),
        stability_section(dataset.part(rows), risks, evaluation),
    ]
    if DEFAULT in model.stages:
        scorer = CreditScorer.load(folder, MissingCodes({}))
        warnings += _wording_warnings(scorer, config)
        reference = Reference(features={name: Distribution.of(each[rows]) for name, each in dataset.features.items()})
        bundle = Bundle("", features, scorer, profile=profile, reference=reference, reason_words=description.words)
        decided = decide_history(bundle, dataset, risks, config)
        fairness = compare_groups(decided.dataset, decided.given("approve"), target, decided.policy_in_words)
        warnings += fairness.warnings
        tested = risks[dataset.outcomes["time"][rows].to_numpy() >= evaluation.tested.outcomes["time"][0]]
        sections += [
            segments_section(evaluation, settings),
            cutoff_section(evaluation, Shipped(risks, tested, settings.points), config.policy.cutoffs),
            *([rejects_section(evaluation)] if (evaluation.labels("credit") == 0).any() else []),
            *explored_sections(sample, model.correction),
            *profit_sections(dataset.part(rows), scores, config.profit),
            policy_section(decided, target),
            reasons_section(decided),
            fairness.section,
        ]
        if description.is_scorecard:
            write_card(card := card_rows(model, description), folder / SCORECARD)
            sections.append(card_section(card, description))
        sections.append(inputs_section(model, description, dataset.part(rows), target, settings))
    top = overview.overview_section(summary, evaluation, [*leaks, *warnings], benchmark)
    return CreditOutcome(True, [*notes, *warnings], unmonitored, profile, [top, *sections, omissions], summary, scores)


def _benchmark(evaluation: Evaluation, settings: CreditSettings) -> Benchmark | None:
    parts = [column for name, column in evaluation.tested.fields.items() if settings.is_benchmark(name)]
    return read_benchmark(settings.benchmark, parts, evaluation.risk) if settings.benchmark else None


def _wording_warnings(scorer: CreditScorer, config: Config) -> list[str]:
    """Names the lender's words that no reason will have."""
    settings, rules = config.credit, config.policy.knockouts
    phrases = [phrase for writer in scorer.writers for phrase in writer.possible_phrases]
    used = {phrase.text for phrase in phrases} | {settings.reason_text(name) for name in rules}
    labelled = [item.name for item in scorer.inputs] + [wording.stem for wording in scorer.wordings]
    labelled += [rule.attribute or rule.feature for rule in rules.values()]
    return [
        *(
            f"`credit.reason_texts` has {key!r}, which no reason will use: it is no code or input of the model, or it "
            "says the opposite of what the model does. The report shows the codes and the directions."
            for key, text in settings.reason_texts.items()
            if text not in used
        ),
        *(
            f"`credit.reason_labels` names {key!r}, which is no input of the model. Check its spelling."
            for key in settings.reason_labels
            if fold(key) not in {fold(name) for name in labelled if name}
        ),
    ]


def _save(model: Model, description: Description, folder: Path) -> None:
    folder.mkdir()
    description = description.model_copy(update={"curves": model.curves, "trees_weight": model.trees_weight})
    (folder / DESCRIPTION).write_text(description.model_dump_json(), encoding="utf-8")
    if model.blend is not None:
        export_trees([trees.booster for trees in model.trees], folder / TREES)
        examples = {"design": torch.zeros(8, len(model.encoder.sources)), "margins": torch.zeros(8, len(model.trees))}
        export_graph(model.blend, folder / BLEND, examples, ["log_odds"])
