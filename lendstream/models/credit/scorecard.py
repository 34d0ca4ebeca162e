"""The scorecard: whole points for each bin of each input, taught by another model on all applicants."""

import math
from dataclasses import replace

import numpy as np
from scipy.special import expit, ndtri

from lendstream.config.credit import PointsScale
from lendstream.models.credit.curves import fit_curves, teaching_rows
from lendstream.models.credit.description import DEFAULT, Curves
from lendstream.models.credit.encoding_kernels import CURVE_SCORES, Floats
from lendstream.models.credit.input_encoder import Encoder, Input
from lendstream.models.credit.recipes import Model
from lendstream.models.credit.sample import Sample

# The normal scores at which bins end. Bins are narrower in the tails, where risk usually changes most.
_EDGE_SCORES = ndtri([0.02, 0.07, 0.15, 0.25, 0.37, 0.5, 0.63, 0.75, 0.85, 0.92, 0.965, 0.99])
_EDGE_DIGITS = 3


def teach_scorecard(teacher: Model, sample: Sample, scale: PointsScale) -> Model:
    """Every target becomes a sum over the same bins. The last one's is in whole points, if it is default."""
    rows = teaching_rows(len(sample.values), len(CURVE_SCORES) * len(teacher.encoder.inputs))
    encoder = Encoder([_binned(item) for item in teacher.encoder.inputs])
    values, log_odds = encoder.values_of_table(sample.table[rows]), teacher.log_odds(sample.values[rows])
    free = [item.model_copy(update={"direction": 0, "turn": None, "affects_risk": True}) for item in encoder.inputs]
    parts, first = [], 0
    for stage, targets in teacher.stages.items():
        taught, first = log_odds[:, first : first + len(targets)], first + len(targets)
        parts.append(_taught(encoder.inputs if stage == DEFAULT else free, values, taught))
    bases, tables = np.concatenate([part.bases for part in parts]), np.dstack([part.tables for part in parts])
    if DEFAULT in teacher.stages:
        tables[:, :, -1] = np.round(tables[:, :, -1] * scale.per_log_odds) / scale.per_log_odds
        bases[-1] = (scale.at_even_odds - round(scale.points(bases[-1]))) / scale.per_log_odds
    curves = Curves(bases=bases.tolist(), tables=tables.tolist())
    return replace(teacher, name="scorecard", encoder=encoder, blend=None, trees=[], curves=curves)


def _taught(inputs: list[Input], values: Floats, log_odds: Floats) -> Curves:
    """A row counts by how much an error in its log-odds changes its likelihood, so the probabilities match."""
    p = expit(log_odds[:, -1].astype(np.float64))
    return fit_curves(inputs, values, log_odds, CURVE_SCORES.tolist(), np.sqrt(p * (1 - p)) + 1e-6)


def _binned(item: Input) -> Input:
    """The input with a step in its encoding after each edge, so that its k-th bin lies on a curve's k-th point."""
    if item.kind != "number":
        return item
    knots = np.array(item.knots)
    nearest = knots[np.abs(np.subtract.outer(_EDGE_SCORES, item.scores)).argmin(axis=1)]
    edges = sorted({_rounded(edge) for edge in [*nearest, *knots[:1].repeat(len(knots) <= 3)]} - {_rounded(knots[-1])})
    edges = edges[: len(CURVE_SCORES) - 1] or [float(knots[0])]
    turn = None
    if item.turn is not None:
        turn = float(CURVE_SCORES[np.searchsorted(edges, np.interp(item.turn, item.scores, knots))])
    return item.model_copy(
        update={
            "knots": [knot for edge in edges for knot in (edge, math.nextafter(edge, math.inf))],
            "scores": CURVE_SCORES[: len(edges) + 1].repeat(2)[1:-1].tolist(),
            "turn": turn,
        }
    )


def _rounded(edge: float) -> float:
    return float(f"{edge:.{_EDGE_DIGITS}g}")
