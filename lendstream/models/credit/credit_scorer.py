"""Scores applications, with points and reasons."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lendstream.config.credit import ReasonSettings
from lendstream.errors import UserError
from lendstream.events.values import MissingCodes, Value, fold
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import (
    BLEND,
    DEFAULT,
    DESCRIPTION,
    SCORE_NAMES,
    TREES,
    Description,
    Factor,
    has_longer,
)
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.reason_writer import ReasonWriter
from lendstream.models.graphs import Graph
from lendstream.models.imported.serving import WIRING, ImportedModel

LogOdds = Callable[[Floats], Floats]
"""A model: from rows of encoded values to a column of log-odds for each target."""

MOST_REASONS = 4
# An application goes through the model once as it is, and once more for each factor that may be a reason.
_TRIED_REASONS = 7
# In log-odds. A smaller effect is given only if it is an application's largest, or if the bundle has format 1.
_TRIVIAL_EFFECT, _LEAST_EFFECT = 0.05, 0.005
_BLOCK_APPLICATIONS = 32


@dataclass(frozen=True, slots=True)
class CreditResult:
    """One application's scores. A probability is None if its stage was not trained, as points are without default."""

    p_approve: float | None
    p_draw: float | None
    p_default: float | None
    targets: dict[str, float]
    reasons: list[dict[str, Any]]
    points: float | None = None


def load_model(folder: Path, description: Description) -> LogOdds:
    """A trained model is the sum of its graphs and its curves. A scorecard has only curves."""
    if (folder / WIRING).exists():
        return ImportedModel.load(folder, description.inputs)
    encoder, curves = Encoder(description.inputs), description.curves
    if curves and description.is_scorecard:
        return lambda values: curves.log_odds(values, encoder.is_category)
    trees, blend = (Graph(folder / name, _TRIED_REASONS + 1) for name in (TREES, BLEND))

    def log_odds(values: Floats) -> Floats:
        (margins,) = trees.run(values=encoder.for_trees(values))
        blended: Floats = blend.run(design=encoder.design(values), margins=margins)[0]
        return blended + curves.log_odds(values, encoder.is_category) if curves else blended

    return log_odds


class CreditScorer:
    def __init__(self, description: Description, log_odds: LogOdds, missing: MissingCodes) -> None:
        self.description, self.log_odds = description, log_odds
        self.name, self.inputs, self.wordings = description.name, description.inputs, description.wordings
        self.encoder, self._missing = Encoder(description.inputs), missing or None
        self._places: dict[str, list[int]] = {}
        for index, item in enumerate(description.inputs):
            self._places.setdefault(fold(item.name), []).append(index)
        stages = description.stages
        self.targets = [name for targets in stages.values() for name in targets]
        self._longest = [stages[stage][-1] if stage in stages else "" for stage in SCORE_NAMES]
        self.default_target = stages[DEFAULT][-1] if DEFAULT in stages else None
        self._has_longer = has_longer(stages)
        if self.default_target:
            self._prepare_reasons(description)

    def _prepare_reasons(self, description: Description) -> None:
        factors = description.factors
        self._trivial_effect = _LEAST_EFFECT if factors is None else _TRIVIAL_EFFECT
        if factors is None:
            factors = [Factor(inputs=[index], average=0) for index in range(len(self.inputs))]
        factor_of = np.full(len(self.inputs), -1, np.intp)
        for number, factor in enumerate(factors):
            factor_of[factor.inputs] = number
        self._averages = {index: factor.average for factor in factors for index in factor.inputs}
        self._reference = (
            self.encoder.values_of_rows([[wording.typical for wording in self.wordings]])[0],
            np.array([item.direction * (item.turn is None and item.kind == "number") for item in self.inputs], np.intp),
            np.array(description.usual_effects, np.float32),
            factor_of,
            np.array([max(factor.average, 0) for factor in factors], np.float32),
        )
        self.writers = self._writers([description.words])

    def _writers(self, settings: list[ReasonSettings]) -> list[ReasonWriter]:
        quotes = self.description.factors is None
        return [ReasonWriter(*pair, settings, quotes=quotes) for pair in zip(self.inputs, self.wordings, strict=False)]

    @classmethod
    def load(cls, folder: Path, missing: MissingCodes) -> Self:
        description = Description.model_validate_json((folder / DESCRIPTION).read_bytes())
        scorer = cls(description, load_model(folder, description), missing)
        # Loads the compiled loops now, so that the first application does not wait for them.
        scorer.score([{}], [{}])
        return scorer

    def reworded(self, settings: ReasonSettings) -> Self:
        """The same scorer, with these words in place of those that it was trained with."""
        scorer = copy.copy(self)
        scorer.writers = self._writers([self.description.words, settings])
        return scorer

    def probabilities(self, log_odds: Floats) -> Doubles:
        """A column for each of `targets`."""
        return kernels.to_probabilities(log_odds, self._has_longer)

    def points(self, log_odds: Floats) -> Doubles:
        """Each row's points: whole ones for a scorecard, and else to two decimals. It takes a default target."""
        points: Doubles = self.description.scale.points(log_odds[:, -1].astype(np.float64))
        return points.round(0 if self.description.is_scorecard else 2)

    def score(
        self,
        attributes: Sequence[Mapping[str, Value]],
        features: Sequence[Mapping[str, Value]],
        untrusted: Sequence[Collection[str]] = (),
    ) -> list[CreditResult]:
        """Scores applications, given each one's fields as they were sent and its features.

        An unreadable value counts as missing: the input checks are the `Assessor`'s. `untrusted` names, for each
        application, the fields and features that may not be given as reasons.
        """
        if not untrusted:
            self._check_names(attributes)
        if self._missing is not None:
            attributes = list(map(self._missing.drop, attributes))
        rows = [self.encoder.pick(*pair) for pair in zip(attributes, features, strict=True)]
        barred = np.zeros((len(rows), len(self.inputs)), np.bool_)
        for row, names in enumerate(untrusted):
            if names:
                barred[row, [index for name in names for index in self._places.get(fold(name), ())]] = True
        blocks = (slice(start, start + _BLOCK_APPLICATIONS) for start in range(0, len(rows), _BLOCK_APPLICATIONS))
        return [result for block in blocks for result in self._score_block(rows[block], barred[block])]

    def _check_names(self, rows: Sequence[Mapping[str, Value]]) -> None:
        """Refuses the rows of a scanned history, which would otherwise silently all get one score."""
        for kind, name in attributes_among({name for row in rows for name in row if fold(name) not in self._places}):
            if fold(name) in self._places:
                raise UserError(
                    f"found a field named {attribute_column(kind, name)!r}, where the model reads {name!r}. To score "
                    "a history, pass its `training_table` to `Bundle.score`."
                )

    def _score_block(self, rows: list[list[Value]], barred: NDArray[np.bool_]) -> list[CreditResult]:
        values = self.encoder.values_of_rows(rows)
        if not self.default_target:
            return [self._result(row, [], None) for row in self.probabilities(self.log_odds(values)).tolist()]
        variants, leads = kernels.with_variants(
            values, self.encoder.bins(values), barred, _TRIED_REASONS, *self._reference
        )
        log_odds = self.log_odds(variants).reshape(len(rows), _TRIED_REASONS + 1, -1)
        reasons = map(self._reasons, rows, leads.tolist(), log_odds[:, :, -1].tolist())
        own = log_odds[:, 0].copy()
        return list(map(self._result, self.probabilities(own).tolist(), reasons, self.points(own).tolist()))

    def _reasons(self, row: list[Value], leads: list[int], risks: list[float]) -> list[dict[str, Any]]:
        """A factor is a reason if it scores worse than it does both for the average applicant and at typical values."""
        own, averages = risks[0], self._averages
        ranked = sorted(
            (risk + averages[index] - own, index)
            for risk, index in zip(risks[1:], leads, strict=True)
            if index >= 0 and own - risk >= _LEAST_EFFECT
        )
        reasons: list[dict[str, Any]] = []
        for relief, index in ranked[:MOST_REASONS]:
            if -relief >= (self._trivial_effect if reasons else _LEAST_EFFECT):
                code, text = self.writers[index].write(value := row[index])
                name = self.inputs[index].name
                reasons.append({"feature": name, "text": text, "value": value, "effect": -relief, "code": code})
        return reasons

    def _result(self, probabilities: list[float], reasons: list[dict[str, Any]], points: float | None) -> CreditResult:
        approve, draw, default = self._longest
        targets = dict(zip(self.targets, probabilities, strict=True))
        return CreditResult(targets.get(approve), targets.get(draw), targets.get(default), targets, reasons, points)
