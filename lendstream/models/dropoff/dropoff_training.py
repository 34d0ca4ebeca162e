"""Trains the drop-off model on a history, and describes the result."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config import Config
from lendstream.history.reader import History
from lendstream.models.dropoff.accuracy_report import accuracy_section, auc, calibration_error
from lendstream.models.dropoff.calibrated_model import fit_model, save_model
from lendstream.models.dropoff.examples import Examples, read_examples
from lendstream.models.dropoff.exploration_report import exploration_section
from lendstream.models.dropoff.return_training import train_returns
from lendstream.models.dropoff.threshold_report import before_closing, closing_actions, threshold_sections
from lendstream.models.dropoff.vocabulary import choose_vocabulary
from lendstream.reports import Section

_FEWEST_APPLICANTS_PER_OUTCOME = 12


@dataclass(frozen=True)
class DropoffOutcome:
    trained: bool
    notes: list[str]
    sections: list[Section] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    scores: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    """`p_dropoff` at every step of the held-back journeys."""


def train_dropoff(history: History, config: Config, folder: Path, seed: int = 0) -> DropoffOutcome:
    """Writes the model into `folder`, unless the history has too little to learn from."""
    return train_on(read_examples(history, config.labels, config.dropoff.attributes or ()), config, folder, seed)


def train_on(examples: Examples, config: Config, folder: Path, seed: int) -> DropoffOutcome:
    if lack := _lack(examples):
        return DropoffOutcome(False, [*examples.notes, f"No drop-off model was trained: {lack}."])
    vocabulary, notes = choose_vocabulary(examples.steps, config.dropoff.attributes, config.credit.excludes)
    model = fit_model(examples, vocabulary, config.dropoff, seed)
    save_model(folder, model.network, model.calibration, vocabulary)

    validation, closing = model.validation, closing_actions(examples)
    returns = train_returns(examples.actions, validation, config.policy, folder, seed)
    figures = {
        "journeys": len(examples.journeys),
        "dropoff_rate": float(examples.journeys["label"].to_numpy().mean()),
        "auc": auc(validation),
        "auc_before_closing": auc(before_closing(validation, closing)),
        "calibration_error": calibration_error(validation),
    }
    sections = [
        accuracy_section(validation, vocabulary, figures),
        *threshold_sections(validation, closing, config.policy),
        *returns.sections,
        exploration_section(examples),
    ]
    summary = {name: None if math.isnan(value) else round(value, 4) for name, value in figures.items()}
    return DropoffOutcome(
        True, examples.notes + notes + returns.notes, sections, summary, validation["p_dropoff"].to_numpy()
    )


def _lack(examples: Examples) -> str | None:
    if examples.journeys.is_empty():
        return "no journey has a known end. A journey is the activity with an `application_id`, before its submission"
    leavers, finishers = (
        examples.journeys.filter(pl.col("dropped") == dropped)["applicant_id"].n_unique() for dropped in (True, False)
    )
    if min(leavers, finishers) < _FEWEST_APPLICANTS_PER_OUTCOME:
        return (
            f"it takes at least {_FEWEST_APPLICANTS_PER_OUTCOME} applicants who dropped off and as many who submitted, "
            f"but the history has {leavers:,} and {finishers:,}"
        )
    return None
