"""Decides which targets and inputs a book can teach, and encodes it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lendstream.config.credit import CreditSettings
from lendstream.history.labels import TARGETS
from lendstream.models.credit.book import Book
from lendstream.models.credit.encoder import Encoder, split_column
from lendstream.models.credit.inputs import ID_LIKE, fit_encoder
from lendstream.models.credit.kernels import Floats, to_bins
from lendstream.models.credit.leaks import held_out_auc, leak_evidence, presence_evidence
from lendstream.models.credit.sample import Sample, deal_folds
from lendstream.models.credit.targets import DEFAULT, Stages, stages_of
from lendstream.models.input_checks import InputProfile
from lendstream.models.profiling import learn_profile

LEAST_OF_EACH = 3
_MOST_SCREENED_ROWS = 30_000
# Training time grows with the cube of this. A number takes up to five columns, and a category one for each value.
_MOST_DESIGN_COLUMNS = 1200
_OUTCOME_WORDS = {"credit": ("approved", "rejected"), "draw": ("drawn", "undrawn"), "mob": ("overdue", "good")}


@dataclass(frozen=True)
class Prepared:
    sample: Sample | None
    """None if there is nothing to learn, or nothing to learn it from."""
    unused: dict[str, str]
    """Why each column that is of no use was left out."""
    leaks: dict[str, str]
    """The evidence against each suspected leak, allowed or not."""
    notes: list[str]

    def unfit_to_monitor(self, settings: CreditSettings) -> set[str]:
        """An id's values name people, and live they never match the past. Nor do a leak's."""
        ids = {column for column, cause in self.unused.items() if cause == ID_LIKE}
        return ids | {column for column in self.leaks if not settings.allows_leak(split_column(column)[1])}


def profile_of(book: Book, prepared: Prepared) -> InputProfile:
    """What a sound application looks like. Live ones may lack the leaks, and the fields that the settings withhold."""

    def fields_among(columns: Iterable[str]) -> set[str]:
        return {name for source, name in map(split_column, columns) if source == "field"}

    read = fields_among(item.column for item in prepared.sample.encoder.inputs) if prepared.sample else set()
    withheld = fields_among(book.withheld)
    return learn_profile(book.fields, read, optional=(withheld | fields_among(prepared.leaks)) - read, private=withheld)


def prepare(book: Book, settings: CreditSettings, seed: int) -> Prepared:
    trainable, notes = trainable_targets(book)
    encoder, unused = fit_encoder(book.inputs)
    if not trainable:
        cause = "no target has mature labels of both kinds" if len(book) else "the history has no applications"
        return Prepared(None, unused, {}, [*notes, f"No credit model was trained: {cause}."])

    stages = stages_of(trainable)
    leaks = _find_leaks(book, encoder, stages) if encoder.inputs else {}
    inputs = [item for item in encoder.inputs if item.column not in leaks or settings.allows_leak(item.name)]
    if not inputs:
        cause = "no field or feature is left to learn from; each is constant, missing, id-like, excluded or a leak"
        return Prepared(None, unused, leaks, [*notes, f"No credit model was trained: {cause}."])
    weakest = _weakest(book, Encoder(inputs), stages)
    unused |= dict.fromkeys(weakest, "the weakest alone, of more inputs than the model has room for")
    encoder = Encoder([item for item in inputs if item.column not in weakest])
    folds = deal_folds(book.applicants, book.labels, seed)
    sample = Sample(encoder, encoder.values_of_table(book.inputs), book.labels, folds, stages)
    return Prepared(sample, unused, leaks, notes)


def trainable_targets(book: Book) -> tuple[list[str], list[str]]:
    """Those with enough of each outcome, and a note on each other one that has labels."""
    trainable, notes = [], []
    for name, column in zip(TARGETS, book.labels.T, strict=True):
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


def _labelled(book: Book, encoder: Encoder, target: str) -> tuple[Floats, Floats]:
    labels = book.target(target)
    rows = np.flatnonzero(~np.isnan(labels))
    rows = rows[:: 1 + len(rows) // _MOST_SCREENED_ROWS]
    return encoder.values_of_table(book.inputs[rows]), labels[rows]


def _find_leaks(book: Book, encoder: Encoder, stages: Stages) -> dict[str, str]:
    evidence: dict[int, str] = {}
    for stage, targets in stages.items():
        values, labels = _labelled(book, encoder, targets[-1])
        if stage == DEFAULT:
            evidence |= leak_evidence(values, encoder.is_category, labels)
        else:
            evidence = presence_evidence(values, labels, targets[-1]) | evidence
    return {encoder.inputs[index].column: text for index, text in evidence.items()}


def _weakest(book: Book, encoder: Encoder, stages: Stages) -> list[str]:
    """The inputs that do not fit, once all are ranked by their best AUC on any stage."""
    if len(encoder.sources) <= _MOST_DESIGN_COLUMNS:
        return []
    strengths = []
    for targets in stages.values():
        values, labels = _labelled(book, encoder, targets[-1])
        strengths.append([held_out_auc(bins, labels) for bins in to_bins(values, encoder.is_category).T])
    order = np.argsort(-np.max(strengths, axis=0), kind="stable")
    widths = np.bincount(encoder.sources)[order].cumsum()
    return [encoder.inputs[index].column for index in sorted(order[widths > _MOST_DESIGN_COLUMNS])]
