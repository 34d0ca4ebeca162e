"""Scores applications, with points and reasons."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lendstream.config.credit import ReasonSettings
from lendstream.errors import UserError
from lendstream.events.values import MissingCodes, Value, fold
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import DEFAULT, DESCRIPTION, SCORE_NAMES, Description, Factor, has_longer
from lendstream.models.credit.encoding_kernels import Doubles, Floats, Indexes
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.credit.reason_writer import ReasonWriter
from lendstream.models.credit.served_model import ServedModel, load_model

# In log-odds. A smaller effect is given only if it is an application's largest, or if the bundle has format 1.
_TRIVIAL_EFFECT = 0.05
_BLOCK_APPLICATIONS = 256


@dataclass(slots=True)
class CreditResult:
    """One application's scores. A probability is None if its stage was not trained, as points are without default."""

    p_approve: float | None
    p_draw: float | None
    p_default: float | None
    targets: dict[str, float]
    reasons: list[dict[str, Any]]
    points: float | None = None


class Explained(NamedTuple):
    """Some applications' log-odds and reasons, with a row for each."""

    log_odds: Floats
    inputs: Indexes
    """The place of each reason's input, or -1 past the last reason."""
    effects: Doubles


class CreditScorer:
    def __init__(self, description: Description, model: ServedModel, missing: MissingCodes) -> None:
        self.description, self._model, self.log_odds = description, model, model.log_odds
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
        self._trivial_effect = kernels.LEAST_EFFECT if factors is None else _TRIVIAL_EFFECT
        if factors is None:
            factors = [Factor(inputs=[index], average=0) for index in range(len(self.inputs))]
        factor_of, self._averages = np.full(len(self.inputs), -1, np.intp), np.zeros(len(self.inputs))
        for number, factor in enumerate(factors):
            factor_of[factor.inputs], self._averages[factor.inputs] = number, factor.average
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
        barred = self.barred(len(rows), enumerate(untrusted))
        results: list[CreditResult] = []
        for start in range(0, len(rows), _BLOCK_APPLICATIONS):
            block = slice(start, start + _BLOCK_APPLICATIONS)
            results += self._score_block(rows[block], barred[block])
        return results

    def barred(self, count: int, untrusted: Iterable[tuple[int, Collection[str]]]) -> NDArray[np.bool_]:
        """For each of `count` rows and each input, whether it is among the names given for that row."""
        barred = np.zeros((count, len(self.inputs)), np.bool_)
        for row, names in untrusted:
            if names:
                barred[row, [index for name in names for index in self._places.get(fold(name), ())]] = True
        return barred

    def explain(self, values: Floats, barred: NDArray[np.bool_]) -> Explained:
        """Scores at least one row, and finds its reasons among the inputs that are not `barred`."""
        if not self.default_target:
            return Explained(self.log_odds(values), np.empty((len(values), 0), np.intp), np.empty((len(values), 0)))
        variants, leads = kernels.with_variants(values, self.encoder.bins(values), barred, *self._reference)
        log_odds, risks = self._model.with_risks(variants)
        return Explained(log_odds, *kernels.rank_reasons(risks, leads, self._averages, self._trivial_effect))

    def _check_names(self, rows: Sequence[Mapping[str, Value]]) -> None:
        """Refuses the rows of a scanned history, which would otherwise silently all get one score."""
        for kind, name in attributes_among({name for row in rows for name in row if fold(name) not in self._places}):
            if fold(name) in self._places:
                raise UserError(
                    f"found a field named {attribute_column(kind, name)!r}, where the model reads {name!r}. To score "
                    "a history, pass its `training_table` to `Bundle.score`."
                )

    def _score_block(self, rows: list[list[Value]], barred: NDArray[np.bool_]) -> list[CreditResult]:
        log_odds, inputs, effects = self.explain(self.encoder.values_of_rows(rows), barred)
        reasons = map(self._reasons, rows, inputs.tolist(), effects.tolist())
        points = self.points(log_odds).tolist() if self.default_target else [None] * len(rows)
        return list(map(self._result, self.probabilities(log_odds).tolist(), reasons, points))

    def _reasons(self, row: list[Value], inputs: list[int], effects: list[float]) -> list[dict[str, Any]]:
        reasons = []
        for place, index in enumerate(inputs):
            if index < 0:
                break
            writer = self.writers[index]
            code, text = writer.write(value := row[index])
            reasons.append(
                {"feature": writer.name, "text": text, "value": value, "effect": effects[place], "code": code}
            )
        return reasons

    def _result(self, probabilities: list[float], reasons: list[dict[str, Any]], points: float | None) -> CreditResult:
        approve, draw, default = self._longest
        targets = dict(zip(self.targets, probabilities, strict=True))
        return CreditResult(targets.get(approve), targets.get(draw), targets.get(default), targets, reasons, points)
