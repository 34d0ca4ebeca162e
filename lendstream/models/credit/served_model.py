"""Loads a bundle's credit model as a function from encoded values to log-odds."""

from collections.abc import Callable
from pathlib import Path

from lendstream.models.credit.description import BLEND, TREES, Description
from lendstream.models.credit.encoding_kernels import COPIES, Floats
from lendstream.models.credit.input_encoder import Encoder
from lendstream.models.graphs import Graph
from lendstream.models.imported.serving import WIRING, ImportedModel

LogOdds = Callable[[Floats], Floats]
"""From rows of encoded values to a column of log-odds for each target."""


class ServedModel:
    """A model of unknown structure, such as an imported one."""

    def __init__(self, log_odds: LogOdds) -> None:
        self.log_odds = log_odds

    def with_risks(self, variants: Floats) -> tuple[Floats, Floats]:
        """Takes `COPIES` rows for each application, the first of them unchanged.

        Gives the unchanged rows' log-odds, and every row's log-odds of default up to a constant.
        """
        log_odds = self.log_odds(variants)
        return log_odds[::COPIES].copy(), log_odds[:, -1].copy()


class TrainedModel(ServedModel):
    """The sum of the graphs and the curves."""

    def __init__(self, folder: Path, description: Description) -> None:
        super().__init__(lambda values: self._sum(values, self._margins(values)))
        self._encoder, self._curves = Encoder(description.inputs), description.curves
        self._trees, self._blend = Graph(folder / TREES, COPIES), Graph(folder / BLEND, COPIES)
        self._trees_weight = description.trees_weight

    def with_risks(self, variants: Floats) -> tuple[Floats, Floats]:
        """Only the unchanged rows go through the network, unless default depends on it, as in format 1."""
        if self._trees_weight is None:
            return super().with_risks(variants)
        margins = self._margins(variants)
        risks = margins[:, -1] * self._trees_weight
        if self._curves:
            risks += self._curves.risk(variants, self._encoder.is_category)
        return self._sum(variants[::COPIES].copy(), margins[::COPIES].copy()), risks

    def _margins(self, values: Floats) -> Floats:
        return self._trees.run(values=self._encoder.for_trees(values))[0]

    def _sum(self, values: Floats, margins: Floats) -> Floats:
        blended: Floats = self._blend.run(design=self._encoder.design(values), margins=margins)[0]
        return blended + self._curves.log_odds(values, self._encoder.is_category) if self._curves else blended


def load_model(folder: Path, description: Description) -> ServedModel:
    if (folder / WIRING).exists():
        return ServedModel(ImportedModel.load(folder, description.inputs))
    if (curves := description.curves) and description.is_scorecard:
        is_category = Encoder(description.inputs).is_category
        return ServedModel(lambda values: curves.log_odds(values, is_category))
    return TrainedModel(folder, description)
