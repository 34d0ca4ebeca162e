"""What a bundle stores about the credit model beside its graphs: its targets, inputs, curves and reasons."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from lendstream.config.credit import PointsScale, ReasonSettings
from lendstream.events.values import Value
from lendstream.models.credit.encoding_kernels import Doubles, Floats, sum_curves
from lendstream.models.credit.input_encoder import Input

APPROVAL, DRAW, DEFAULT = "approval", "draw", "default"
_TARGET_PREFIXES = {APPROVAL: "credit", DRAW: "draw", DEFAULT: "mob"}
SCORE_NAMES = {APPROVAL: "p_approve", DRAW: "p_draw", DEFAULT: "p_default"}

Stages = dict[str, list[str]]
"""The targets of each stage that has any, shortest first. Within a stage, each target implies the next."""

_FORMAT_1_REFERENCE_GROUP = "borrowers who did not default"
_LONGEST_TEXT = 60
_UNIT_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}

DESCRIPTION, TREES, BLEND, SCORECARD = "model.json", "trees.onnx", "blend.onnx", "scorecard.csv"


def stages_of(targets: Sequence[str]) -> Stages:
    stages = {stage: [name for name in targets if name.startswith(start)] for stage, start in _TARGET_PREFIXES.items()}
    return {stage: names for stage, names in stages.items() if names}


def has_longer(stages: Stages) -> NDArray[np.bool_]:
    """For each target, whether the next one is of the same stage."""
    return np.array([name != targets[-1] for targets in stages.values() for name in targets])


class Wording(BaseModel, frozen=True):
    """How a reason words one input."""

    label: str
    stem: str | None = None
    """The start of its reasons' codes. By default, the input's name."""
    typical: Value
    """The reference group's median or commonest value, or None if most of the group lack one."""
    middle: float | None = None
    """If most lack a value: those beyond this one score worse than the median of those who have one."""
    in_seconds: bool = False
    text: str | None = None
    """The lender's own words for the whole reason, where format 1 stored them."""

    def write(self, value: Value) -> str:
        if value is None:
            return "missing"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, str):
            return f'"{value}"' if len(value) <= _LONGEST_TEXT else f'"{value[:_LONGEST_TEXT]}\N{HORIZONTAL ELLIPSIS}"'
        if self.in_seconds:
            unit = next((unit for unit, seconds in _UNIT_SECONDS.items() if value >= 2 * seconds), "seconds")
            return f"{_number(value / _UNIT_SECONDS[unit])} {unit}"
        return _number(value)

    def explain(self, value: Value) -> str:
        """A reason as format 1 words it, such as "Income is 900, against a typical 2,100 for borrowers who..."."""
        return self.write(value).join(self._around_value)

    @cached_property
    def _around_value(self) -> tuple[str, str]:
        usual = (
            "while it is usually missing" if self.typical is None else f"against a typical {self.write(self.typical)}"
        )
        return f"{self.label[:1].upper()}{self.label[1:]} is ", f", {usual} for {_FORMAT_1_REFERENCE_GROUP}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


class Factor(BaseModel, frozen=True):
    """Related inputs, which count as one reason."""

    inputs: list[int]
    average: float
    """What they add to the log-odds of default over their typical values, on average over all applicants."""


class Curves(BaseModel, frozen=True):
    """The additive part of a model: a base for each target, and a curve for each input and target."""

    bases: list[float]
    tables: list[list[list[float]]]
    """Log-odds as `[input, position, target]`. `sum_curves` says what a position is."""

    @cached_property
    def _arrays(self) -> tuple[Doubles, Doubles]:
        return np.array(self.tables), np.array(self.bases)

    def log_odds(self, values: Floats, is_category: NDArray[np.bool_]) -> Floats:
        return sum_curves(values, is_category, *self._arrays)

    @cached_property
    def _last_arrays(self) -> tuple[Doubles, Doubles]:
        tables, bases = self._arrays
        return tables[:, :, -1:].copy(), bases[-1:]

    def risk(self, values: Floats, is_category: NDArray[np.bool_]) -> Floats:
        """The last target's log-odds alone."""
        return sum_curves(values, is_category, *self._last_arrays)[:, 0]


class Description(BaseModel):
    """The layout of `credit/model.json`."""

    name: str
    stages: Stages
    inputs: list[Input]
    wordings: list[Wording] = []
    """One for each input; none if default was not trained."""
    usual_effects: list[list[float]] = []
    """What each input usually adds to the log-odds of default, by its bin. It only picks which reasons to try."""
    # Format 1 has none of the rest.
    factors: list[Factor] | None = None
    words: ReasonSettings = ReasonSettings()
    curves: Curves | None = None
    trees_weight: float | None = None
    """The log-odds of default are a constant, the curves, and the last trees' margin times this."""
    scale: PointsScale = PointsScale()

    @property
    def is_scorecard(self) -> bool:
        return self.name == "scorecard"
