"""The labelled applications, and which of them each stage of the search may see."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS
from lendstream.features.kernels import Floats
from lendstream.history.columns import attributes_among
from lendstream.history.labels import credit_labels, standing_applications, targets_in
from lendstream.history.reader import History
from lendstream.history.typed_columns import columns_of, read_column
from lendstream.times import NEVER

Flags = NDArray[np.bool_]

_FEWEST_OF_A_CLASS = 20
# The test share is that of the model report, so that a model can be tested on loans that the search never saw.
_TEST_SHARE, _SEARCH_SHARE = 0.25, 0.55
# More rows of one class would slow each evaluation and hardly sharpen it.
_MOST_OF_A_CLASS = 20_000
_MOST_CATEGORIES = 50
# Of a larger book, the latest loans are used.
_MOST_LOANS = 200_000


@dataclass(frozen=True)
class Loans:
    # Standing applications, in time order.
    applications: pl.DataFrame
    # The target: for the default targets, whether the loan went overdue.
    bad: Flags

    def __len__(self) -> int:
        return len(self.bad)

    def only(self, wanted: Flags) -> Self:
        return type(self)(self.applications.filter(wanted), self.bad[wanted])

    def rows_of(self, some: "Loans") -> Flags:
        """Which of these loans are among `some`."""
        key = pl.struct("applicant_id", "application_id")
        wanted = some.applications.select(key).to_series().implode()
        return self.applications.select(key.is_in(wanted)).to_series().to_numpy()

    def fields(self, exclude: Callable[[str], bool]) -> Floats:
        """The applications' own attributes, as a tree model's inputs. The first column is a constant."""
        columns = [np.zeros(len(self))]
        for name in dict.fromkeys(name for _, name in attributes_among(self.applications.columns)):
            column = read_column(columns_of(self.applications, name)).values
            if not exclude(name) and (column.dtype != pl.String or column.n_unique() <= _MOST_CATEGORIES):
                columns.append(as_model_input(column))
        return np.column_stack(columns)


@dataclass(frozen=True)
class Split:
    """The loans, divided among the stages of the search. Each is in exactly one part."""

    target: str
    loans: Loans
    # The search looks at these,
    searched: Flags
    # the final set is chosen on these,
    unseen: Flags
    # and these, the latest, only measure the result. There are none if the rest would be too few to search.
    tested: Flags

    @property
    def seen_until_ms(self) -> int:
        """The outcomes of applications from this time on have no effect on what is found."""
        return int(self.loans.applications["time"].filter(~self.tested)[-1]) + 1


def split_loans(
    history: History, settings: LabelSettings, seed: int, target: str | None = None, tested_from_ms: int = NEVER
) -> Split:
    """The latest quarter of the loans is kept for the test, and so is every loan from `tested_from_ms` on."""
    labels = credit_labels(history, settings).table
    # Default comes first, at its longest horizon. The other stages serve a history that has no defaults.
    targets = targets_in(labels)[::-1]
    counts = {name: (int((labels[name] == 1).sum()), int((labels[name] == 0).sum())) for name in targets}
    wanted = targets if target is None else (target,)
    usable = [name for name in wanted if min(counts[name]) >= _FEWEST_OF_A_CLASS]
    if not usable:
        found = ", ".join(f"{name} {counts[name][0]:,} and {counts[name][1]:,}" for name in wanted)
        raise UserError(
            f"{history.path}: the search needs at least {_FEWEST_OF_A_CLASS} mature labels of each class for a target; "
            f"found {found}. Give it a longer history, with outcomes."
        )
    label = labels[usable[0]]
    standing = standing_applications(history, list(history.common_attributes(APPLICATIONS)))
    applications = standing.collect().filter(label.is_not_null())
    loans = Loans(applications.tail(_MOST_LOANS), label.drop_nulls().tail(_MOST_LOANS).to_numpy() == 1)

    times_ms = loans.applications["time"].to_numpy()
    tested = times_ms >= min(tested_from_ms, times_ms[int(len(loans) * (1 - _TEST_SHARE))])
    if rarer_class(loans.bad[~tested]) < _FEWEST_OF_A_CLASS:
        tested[:] = False
    searched = _draw_applicants(loans, ~tested, np.random.default_rng(seed))
    return Split(usable[0], loans, searched, ~searched & ~tested, tested)


def thinned(loans: Loans, seed: int) -> Loans:
    """The loans with each large class sampled down. That changes no candidate's rank, other than by chance."""
    lots, wanted = np.random.default_rng(seed).random(len(loans)), np.zeros(len(loans), np.bool_)
    for rows in (loans.bad, ~loans.bad):
        wanted |= rows & (lots * rows.sum() < _MOST_OF_A_CLASS)
    return loans.only(wanted)


def as_model_input(column: pl.Series) -> Floats:
    """Numbers for a tree model, with NaN for null. Categories are numbered."""
    return (column.rank("dense") if column.dtype == pl.String else column).cast(pl.Float64).to_numpy()


def rarer_class(bad: Flags) -> int:
    return int(min(bad.sum(), (~bad).sum()))


def _draw_applicants(loans: Loans, eligible: Flags, chance: np.random.Generator) -> Flags:
    """Draws the loans to search: the same share of each class, by whole applicants, whose loans share events."""
    person = loans.applications["applicant_id"].rank("dense").to_numpy().astype(np.int64)
    has_loan, has_bad = (np.bincount(person, rows) > 0 for rows in (eligible, eligible & loans.bad))
    drawn = np.zeros(len(has_loan), np.bool_)
    for people in (np.flatnonzero(has_bad), np.flatnonzero(has_loan & ~has_bad)):
        drawn[chance.permutation(people)[: round(len(people) * _SEARCH_SHARE)]] = True
    searched: Flags = drawn[person] & eligible
    return searched
