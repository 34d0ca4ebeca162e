"""The three stages of a loan and their targets."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

APPROVAL, DRAW, DEFAULT = "approval", "draw", "default"
# Within a stage, each target implies the next.
STAGES = {APPROVAL: ("credit",), DRAW: ("draw_30", "draw_90"), DEFAULT: ("mob1", "mob3", "mob6")}
SCORE_NAMES = {APPROVAL: "p_approve", DRAW: "p_draw", DEFAULT: "p_default"}

Stages = dict[str, list[str]]
"""The targets of each stage that has any, shortest first."""


def stages_of(targets: Iterable[str]) -> Stages:
    wanted = set(targets)
    stages = {stage: [name for name in names if name in wanted] for stage, names in STAGES.items()}
    return {stage: names for stage, names in stages.items() if names}


def has_longer(stages: Stages) -> NDArray[np.bool_]:
    """For each target, whether the next one is of the same stage."""
    return np.array([name != targets[-1] for targets in stages.values() for name in targets])
