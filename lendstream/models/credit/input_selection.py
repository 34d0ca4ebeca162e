"""Chooses the targets and the inputs that a training set is good for, and encodes it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from lendstream.config.credit import CreditSettings
from lendstream.errors import UserError
from lendstream.models.credit.description import APPROVAL, DEFAULT, Stages, stages_of
from lendstream.models.credit.encoder_fitting import ID_LIKE, fit_encoder
from lendstream.models.credit.encoding_kernels import Floats, to_bins
from lendstream.models.credit.input_encoder import Encoder, Input, split_column
from lendstream.models.credit.leaks import held_out_auc, joint_leak_evidence, leak_evidence, presence_evidence
from lendstream.models.credit.sample import Sample, assign_folds
from lendstream.models.credit.screening import best_guesses, telling_inputs
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.input_checks import InputProfile
from lendstream.models.profiling import learn_profile

LEAST_OF_EACH = 3
ADDS_NOTHING = "adds nothing out of time"
_MOST_SCREENED_ROWS = 30_000
# Training time grows with the cube of this. A number takes up to five columns, and a category one for each value.
_MOST_DESIGN_COLUMNS = 1200
_OUTCOME_WORDS = {"credit": ("approved", "rejected"), "draw": ("drawn", "undrawn"), "mob": ("overdue", "good")}


@dataclass(frozen=True)
class Selection:
    """What the model will be trained on, and what was left out."""

    sample: Sample | None
    """None if there is nothing to learn, or nothing to learn it from."""
    unused: dict[str, str]
    """Why each column that is of no use was left out."""
    leaks: dict[str, str]
    """The evidence against each suspected leak, allowed or not."""
    notes: list[str]

    def unfit_to_monitor(self, settings: CreditSettings) -> set[str]:
        """The columns that get no drift check: ids, whose values name people, and leaks, which live events lack."""
        ids = {column for column, cause in self.unused.items() if cause == ID_LIKE}
        return ids | {column for column in self.leaks if not settings.allows_leak(split_column(column)[1])}


def profile_of(dataset: TrainingSet, selection: Selection, inputs: Sequence[Input] = ()) -> InputProfile:
    """What a sound application looks like. Live ones may lack the leaks, and the fields that the settings withhold.

    `inputs` are the model's, if they are not the selection's.
    """

    def fields_among(columns: Iterable[str]) -> set[str]:
        return {name for source, name in map(split_column, columns) if source == "field"}

    read = fields_among(item.column for item in inputs or (selection.sample.encoder.inputs if selection.sample else ()))
    withheld = fields_among(dataset.withheld)
    return learn_profile(
        dataset.fields, read, optional=(withheld | fields_among(selection.leaks)) - read, private=withheld
    )


def select_inputs(dataset: TrainingSet, settings: CreditSettings) -> Selection:
    """The usable inputs that add something out of time, with their declared directions."""
    selection = usable_inputs(dataset, settings)
    if (sample := selection.sample) is None:
        return selection
    telling = {stage: telling_inputs(sample, stage) for stage in sample.stages}
    declared = np.array([settings.direction(item.name) != 0 for item in sample.encoder.inputs])
    for_risk = telling.get(DEFAULT, declared) | declared
    guesses = best_guesses(sample) if DEFAULT in sample.stages else declared
    kept = np.any([for_risk, guesses, *telling.values()], axis=0)
    # A model needs an input, even if it is to give everyone the same score.
    kept[0] |= not kept.any()
    inputs = [
        item.model_copy(update={"affects_risk": bool(affects), "direction": _direction(item, dataset, settings)})
        for item, affects in zip(sample.encoder.inputs, for_risk, strict=True)
    ]
    columns = np.array([item.column for item in inputs])
    sample = replace(
        sample,
        encoder=Encoder(list(compress(inputs, kept))),
        values=np.ascontiguousarray(sample.values[:, kept]),
        policy_inputs=frozenset(columns[telling.get(APPROVAL, for_risk) & ~for_risk].tolist()),
        guessed_inputs=frozenset(columns[guesses].tolist()),
    )
    idle = dict.fromkeys(sorted({*columns[~kept].tolist()} - {*columns[kept].tolist()}), ADDS_NOTHING)
    return replace(selection, sample=sample, unused=selection.unused | idle)


def _direction(item: Input, dataset: TrainingSet, settings: CreditSettings) -> int:
    if item.special and item.kind == "text":
        return 0
    direction = settings.direction(item.name) or dataset.implied.get(item.column, 0)
    if (older := dataset.ages.get(item.column)) is not None:
        if direction == older:
            raise UserError(
                f"{item.name} is an age, and risk may not rise with age: those of 62 and over would lose by it. "
                "Take it out of `credit.risk_rises_with` and `credit.risk_falls_with`."
            )
        return -older
    if direction and item.kind == "text":
        raise UserError(
            f"`credit.risk_{'rises' if direction > 0 else 'falls'}_with` names {item.name}, which is read as text and "
            f'so has no order. If it holds numbers, set kind = "number" under [fields.{item.name}].'
        )
    return direction if item.kind == "number" or len(item.categories) == 2 else 0


def usable_inputs(dataset: TrainingSet, settings: CreditSettings) -> Selection:
    """All inputs but the useless ones and the leaks."""
    trainable, notes = trainable_targets(dataset)
    encoder, unused = fit_encoder(dataset.inputs, dataset.special)
    if not trainable:
        cause = "no target has mature labels of both kinds" if len(dataset) else "the history has no applications"
        return Selection(None, unused, {}, [*notes, f"No credit model was trained: {cause}."])

    stages = stages_of(trainable)
    leaks = _find_leaks(dataset, encoder, stages) if encoder.inputs else {}
    inputs = [item for item in encoder.inputs if item.column not in leaks or settings.allows_leak(item.name)]
    if not inputs:
        cause = "no field or feature is left to learn from; each is constant, missing, id-like, excluded or a leak"
        return Selection(None, unused, leaks, [*notes, f"No credit model was trained: {cause}."])
    weakest = _weakest(dataset, Encoder(inputs), stages)
    unused |= dict.fromkeys(weakest, "the weakest alone, of more inputs than the model has room for")
    encoder = Encoder([item for item in inputs if item.column not in weakest])
    folds = assign_folds(dataset.applicants, dataset.labels)
    labels = {name: np.where(dataset.is_explored, np.float32("nan"), dataset.target(name)) for name in trainable}
    sample = Sample(encoder, dataset.inputs, encoder.values_of_table(dataset.inputs), labels, folds, stages)
    sample = replace(sample, explored=dataset.explored(trainable[-1]))
    return Selection(sample, unused, leaks, notes)


def trainable_targets(dataset: TrainingSet) -> tuple[list[str], list[str]]:
    """The targets with enough of each outcome, and a note on each other target that has labels."""
    trainable, notes = [], []
    for name, column in zip(dataset.targets, dataset.labels[~dataset.is_explored].T, strict=True):
        yes, no = int((column == 1).sum()), int((column == 0).sum())
        if min(yes, no) >= LEAST_OF_EACH:
            trainable.append(name)
        elif yes or no:
            words = _OUTCOME_WORDS[name.rstrip("_0123456789")]
            notes.append(
                f"{name} is left out: it takes at least {LEAST_OF_EACH} of each outcome, "
                f"but the history has {yes:,} {words[0]} and {no:,} {words[1]}."
            )
    return trainable, notes


def _labelled(dataset: TrainingSet, encoder: Encoder, target: str) -> tuple[Floats, Floats]:
    labels = dataset.target(target)
    rows = np.flatnonzero(~np.isnan(labels))
    rows = rows[:: 1 + len(rows) // _MOST_SCREENED_ROWS]
    return encoder.values_of_table(dataset.inputs[rows]), labels[rows]


def _find_leaks(dataset: TrainingSet, encoder: Encoder, stages: Stages) -> dict[str, str]:
    evidence: dict[int, str] = {}
    for stage, targets in stages.items():
        values, labels = _labelled(dataset, encoder, targets[-1])
        if stage == DEFAULT:
            evidence |= leak_evidence(values, encoder.is_category, labels)
            evidence |= joint_leak_evidence(values, encoder, labels, known=set(evidence))
        else:
            evidence = presence_evidence(values, labels, targets[-1]) | evidence
    return {encoder.inputs[index].column: text for index, text in evidence.items()}


def _weakest(dataset: TrainingSet, encoder: Encoder, stages: Stages) -> list[str]:
    """The inputs that the design matrix has no room for, once all are ranked by their best AUC on any stage."""
    if len(encoder.sources) <= _MOST_DESIGN_COLUMNS:
        return []
    strengths = []
    for targets in stages.values():
        values, labels = _labelled(dataset, encoder, targets[-1])
        strengths.append([held_out_auc(bins, labels) for bins in to_bins(values, encoder.is_category).T])
    order = np.argsort(-np.max(strengths, axis=0), kind="stable")
    widths = np.bincount(encoder.sources)[order].cumsum()
    return [encoder.inputs[index].column for index in sorted(order[widths > _MOST_DESIGN_COLUMNS])]
