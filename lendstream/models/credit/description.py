"""What a bundle stores about the credit model beside its two graphs: its targets, inputs and reasons' wording."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from lendstream.events.values import Value
from lendstream.models.credit.input_encoder import Input

APPROVAL, DRAW, DEFAULT = "approval", "draw", "default"
# Within a stage, each target implies the next.
STAGES = {APPROVAL: ("credit",), DRAW: ("draw_30", "draw_90"), DEFAULT: ("mob1", "mob3", "mob6")}
SCORE_NAMES = {APPROVAL: "p_approve", DRAW: "p_draw", DEFAULT: "p_default"}

Stages = dict[str, list[str]]
"""The targets of each stage that has any, shortest first."""

REFERENCE_GROUP = "borrowers who did not default"
_LONGEST_TEXT = 60
_UNIT_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}

DESCRIPTION, TREES, BLEND = "model.json", "trees.onnx", "blend.onnx"


def stages_of(targets: Iterable[str]) -> Stages:
    wanted = set(targets)
    stages = {stage: [name for name in names if name in wanted] for stage, names in STAGES.items()}
    return {stage: names for stage, names in stages.items() if names}


def has_longer(stages: Stages) -> NDArray[np.bool_]:
    """For each target, whether the next one is of the same stage."""
    return np.array([name != targets[-1] for targets in stages.values() for name in targets])


class Wording(BaseModel, frozen=True):
    """How a reason words one input."""

    label: str
    typical: Value
    """The reference group's median or commonest value, or None if most of the group lack one."""
    in_seconds: bool = False
    text: str | None = None
    """The lender's own words for the whole reason."""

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
        """The text of a reason, such as "Income is 900, against a typical 2,100 for borrowers who did not default"."""
        return self.write(value).join(self._around_value) if self.text is None else self.text

    @cached_property
    def _around_value(self) -> tuple[str, str]:
        usual = (
            "while it is usually missing" if self.typical is None else f"against a typical {self.write(self.typical)}"
        )
        return f"{self.label[:1].upper()}{self.label[1:]} is ", f", {usual} for {REFERENCE_GROUP}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"


class Description(BaseModel):
    """The layout of `credit/model.json`."""

    name: str
    stages: Stages
    inputs: list[Input]
    wordings: list[Wording]
    """One for each input; none if default was not trained."""
    usual_effects: list[list[float]]
    """What each input usually adds to the log-odds of default, by its bin. It only picks which reasons to try."""
