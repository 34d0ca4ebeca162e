"""Chooses which way each number may move the risk of default: one direction, or one bend on strong evidence."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from lendstream.models.credit.curves import teaching_rows
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.field_names import usual_direction
from lendstream.models.credit.input_encoder import Input
from lendstream.models.credit.linear import Linear
from lendstream.models.credit.sample import Sample, Task

# Normal scores: the 16th, 50th and 84th percentiles.
TURNS = (-1.0, 0.0, 1.0)
# In standard errors, on each side of a bend.
_BEND_EVIDENCE = 3.0
# In standard errors, for an input to go one way in the model although risk goes the other way with it alone.
_REVERSAL_EVIDENCE = 2.0
# In standard errors, for an input to go against its name, as when more arrears are safer.
_SURPRISE_EVIDENCE = 4.0


class _Effects(NamedTuple):
    """One input's values, against log-odds that have each been multiplied by their weight."""

    values: Floats
    weighted: Doubles | Floats
    weights: Doubles

    def slopes(self, turn: float | None = None) -> Doubles:
        """In standard errors: the slope, or those below and above a turn, on the rows that have a value."""
        present = ~np.isnan(self.values)
        values = self.values[present]
        sides = [values] if turn is None else [np.minimum(values, turn), np.maximum(values, turn)]
        design = np.column_stack([np.ones(len(values)), *sides])
        covariance = np.linalg.inv((design.T * self.weights[present]) @ design + 1e-3 * np.eye(design.shape[1]))
        slopes: Doubles = (covariance @ (self.weighted[present] @ design) / np.sqrt(covariance.diagonal()))[1:]
        return slopes


def choose_shapes(sample: Sample, task: Task, risk: Linear) -> list[Input]:
    """The sample's inputs, with a shape for each number that has no declared one. `risk` is a fit with no shapes."""
    encoder = sample.encoder
    rows = teaching_rows(len(sample.values), len(encoder.sources))
    everyone, loans = sample.values[rows], sample.values[task.rows]
    design, loan_design = encoder.design(everyone), encoder.design(loans)
    p = expit((loan_design @ risk.weights + risk.bias + task.offsets).astype(np.float64))
    shaped = []
    for index, item in enumerate(encoder.inputs):
        if item.kind == "number" and item.affects_risk and not item.direction:
            columns = encoder.sources == index
            weights = risk.weights[columns]
            # What the loans say of this input, with the others held at their fitted effects.
            residuals = p * (1 - p) * (loan_design[:, columns] @ weights) + task.labels - p
            shape = _shape(
                _Effects(loans[:, index], residuals, p * (1 - p)),
                _Effects(everyone[:, index], design[:, columns] @ weights, np.ones(len(everyone))),
                _Effects(everyone[:, index], risk.held_out[rows], np.ones(len(everyone))),
                usual_direction(item.name),
            )
            item = item.model_copy(update=shape)
        shaped.append(item)
    return shaped


def _shape(loans: _Effects, in_model: _Effects, alone: _Effects, usual: int) -> dict[str, float]:
    """The loans must show a bend, and the fit on all applicants must agree, since the loans may lack a whole tail."""
    best, bend = _SURPRISE_EVIDENCE if usual else _BEND_EVIDENCE, None
    for turn in TURNS:
        below, above = shown = loans.slopes(turn)
        agreed = below * above < 0 and (shown * in_model.slopes(turn) > 0).all()
        if agreed and (evidence := float(np.abs(shown).min())) >= best:
            best, bend = evidence, {"direction": int(np.sign(above)), "turn": turn}
    if usual:
        return bend or {"direction": -usual if loans.slopes()[0] * usual <= -_SURPRISE_EVIDENCE else usual}
    direction, direction_alone = (1 if each.slopes()[0] >= 0 else -1 for each in (in_model, alone))
    return bend or {"direction": direction if loans.slopes()[0] * direction >= _REVERSAL_EVIDENCE else direction_alone}
