"""Scores applications, with reasons, through the credit model's exported graphs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lendstream.events.values import MissingCodes, Value, fold
from lendstream.models.credit import encoding_kernels as kernels
from lendstream.models.credit.description import BLEND, DEFAULT, DESCRIPTION, STAGES, TREES, Description, has_longer
from lendstream.models.credit.encoding_kernels import Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.graphs import Graph

MOST_REASONS = 4
# An application goes through the graphs once as it is, and once more for each input that may be a reason.
_TRIED_REASONS = 7
_LEAST_EFFECT = 0.005
_BLOCK_APPLICATIONS = 32


@dataclass(frozen=True, slots=True)
class CreditResult:
    """One application's scores. A probability is None if its stage was not trained."""

    p_approve: float | None
    p_draw: float | None
    p_default: float | None
    targets: dict[str, float]
    reasons: list[dict[str, Any]]


class CreditScorer:
    def __init__(self, description: Description, trees: Graph, blend: Graph, missing: MissingCodes) -> None:
        self.name = description.name
        self.inputs = description.inputs
        self.wordings = description.wordings
        self._trees, self._blend = trees, blend
        self._encoder, self._missing = Encoder(description.inputs), missing or None
        self._places: dict[str, list[int]] = {}
        for index, item in enumerate(description.inputs):
            self._places.setdefault(fold(item.name), []).append(index)
        self._targets = [name for targets in description.stages.values() for name in targets]
        self._longest = [description.stages[stage][-1] if stage in description.stages else "" for stage in STAGES]
        self.default_target = description.stages[DEFAULT][-1] if DEFAULT in description.stages else None
        self._has_longer = has_longer(description.stages)
        if self.default_target:
            self._usual_effects = np.array(description.usual_effects, np.float32)
            self._reference = self._encoder.values_of_rows([[wording.typical for wording in self.wordings]])[0]

    @classmethod
    def load(cls, folder: Path, missing: MissingCodes) -> Self:
        description = Description.model_validate_json((folder / DESCRIPTION).read_bytes())
        rows = _TRIED_REASONS + 1
        scorer = cls(description, Graph(folder / TREES, rows), Graph(folder / BLEND, rows), missing)
        # Loads the compiled loops now, so that the first application does not wait for them.
        scorer.score([{}], [{}])
        return scorer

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
        if self._missing is not None:
            attributes = list(map(self._missing.drop, attributes))
        rows = [self._encoder.pick(*pair) for pair in zip(attributes, features, strict=True)]
        barred = np.zeros((len(rows), len(self.inputs)), np.bool_)
        for row, names in enumerate(untrusted):
            if names:
                barred[row, [index for name in names for index in self._places.get(fold(name), ())]] = True
        blocks = (slice(start, start + _BLOCK_APPLICATIONS) for start in range(0, len(rows), _BLOCK_APPLICATIONS))
        return [result for block in blocks for result in self._score_block(rows[block], barred[block])]

    def _score_block(self, rows: list[list[Value]], barred: NDArray[np.bool_]) -> list[CreditResult]:
        values = self._encoder.values_of_rows(rows)
        if not self.default_target:
            return self._results(self._log_odds(values), [[] for _ in rows])
        variants, changed = kernels.with_variants(
            values, self._encoder.is_category, self._usual_effects, self._reference, barred, _TRIED_REASONS
        )
        log_odds = self._log_odds(variants).reshape(len(rows), _TRIED_REASONS + 1, -1)
        reasons = list(map(self._reasons, rows, changed.tolist(), log_odds[:, :, -1].tolist()))
        return self._results(log_odds[:, 0].copy(), reasons)

    def _log_odds(self, values: Floats) -> Floats:
        (margins,) = self._trees.run(values=values)
        return self._blend.run(design=self._encoder.design(values), margins=margins)[0]

    def _reasons(self, row: list[Value], changed: list[int], risks: list[float]) -> list[dict[str, Any]]:
        return [
            {
                "feature": self.inputs[index].name,
                "text": self.wordings[index].explain(row[index]),
                "value": row[index],
                "effect": risks[0] - risk,
            }
            for risk, index in sorted(zip(risks[1:], changed, strict=True))[:MOST_REASONS]
            if index >= 0 and risks[0] - risk >= _LEAST_EFFECT
        ]

    def _results(self, log_odds: Floats, reasons: list[list[dict[str, Any]]]) -> list[CreditResult]:
        approve, draw, default = self._longest
        results = []
        for row, its_reasons in zip(
            kernels.to_probabilities(log_odds, self._has_longer).tolist(), reasons, strict=True
        ):
            targets = dict(zip(self._targets, row, strict=True))
            results.append(
                CreditResult(targets.get(approve), targets.get(draw), targets.get(default), targets, its_reasons)
            )
        return results
