"""Information value (IV): how differently good and bad loans spread over a feature's bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lendstream.features.kernels import Floats, Ints
from lendstream.features.search.loan_split import Flags

_BINS = 10
# Added to every count, so that a bin with no bad loan has a finite weight.
_SMOOTHING = 0.5


@dataclass(frozen=True)
class Binning:
    """Counts of bad and good loans by bin. A bin includes its upper edge, and the last is of missing values (NaN)."""

    edges: Floats
    bads: Ints
    goods: Ints

    @classmethod
    def fit(cls, values: Floats, bad: Flags) -> Self:
        """Bins of about equal size. A value that overfills its bin, as zero often does, leaves the others theirs."""
        ordered, bad_values = np.sort(values), np.sort(values[bad])
        present = int(np.searchsorted(ordered, np.nan))
        ends = [0]
        for bins_left in range(_BINS, 1, -1):
            if ends[-1] == present:
                break
            edge = ordered[ends[-1] + (present - ends[-1] - 1) // bins_left]
            end = int(ordered.searchsorted(edge, "right"))
            # A common greatest value would otherwise swallow the rarer ones below it.
            end = int(ordered.searchsorted(edge, "left")) if end == present else end
            if end == ends[-1]:
                break
            ends.append(end)
        edges = ordered[np.array(ends[1:], np.int64) - 1]
        bad_ends = [0, *bad_values.searchsorted(edges, "right"), bad_values.searchsorted(np.nan), len(bad_values)]
        bads = np.diff(np.array(bad_ends)).astype(np.int64)
        return cls(edges, bads, np.diff([*ends, present, len(values)]) - bads)

    def bins_of(self, values: Floats) -> Ints:
        return np.where(np.isnan(values), len(self.edges) + 1, self.edges.searchsorted(values))

    def recount(self, values: Floats, bad: Flags) -> Self:
        """The same bins, for other loans."""
        bins = self.bins_of(values)
        bads, goods = (np.bincount(bins[rows], minlength=len(self.bads)) for rows in (bad, ~bad))
        return type(self)(self.edges, bads, goods)

    def weights(self) -> Floats:
        """Each bin's weight of evidence. Smoothing keeps the classes' shares, so an empty bin weighs nothing."""
        bads, goods = max(self.bads.sum(), 1), max(self.goods.sum(), 1)
        prior = _SMOOTHING / min(bads, goods)
        return np.log((self.bads / bads + prior) / (self.goods / goods + prior))

    def information_value(self) -> float:
        """The IV, less what noise alone would give. It may therefore be negative."""
        bads, goods = max(self.bads.sum(), 1), max(self.goods.sum(), 1)
        noise = (np.count_nonzero(self.bads + self.goods) - 1) * (1 / bads + 1 / goods)
        return float((self.bads / bads - self.goods / goods) @ self.weights() - noise)

    def p_value(self, unseen: "Binning") -> float:
        """A bound on the chance that unrelated labels would favour these weights as much as the unseen loans' do.

        Chernoff's bound holds for rare bins and few defaults, where the normal approximation does not.
        """
        flip = unseen.bads.sum() > unseen.goods.sum()
        rare, weights = (unseen.goods, -self.weights()) if flip else (unseen.bads, self.weights())
        everyone = unseen.bads + unseen.goods
        tilts = np.linspace(0, 4, 81)
        exponents = rare.sum() * np.log(np.exp(np.outer(tilts, weights)) @ everyone / everyone.sum())
        return float(np.exp((exponents - tilts * (rare @ weights)).min()))
