"""Computes candidates' values for some loans, through the kernels that will serve them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from lendstream.events.values import comparable
from lendstream.features.derived import divide_columns
from lendstream.features.kernels import Floats, Ints
from lendstream.features.kernels.cells import FALSE, MISSING, TRUE
from lendstream.features.offline.entity_events import EntityEvents, load_events
from lendstream.features.program import PICKING_AGGREGATES, Column, aggregated_column, cell_of, compared_column
from lendstream.features.search.loan_split import Loans
from lendstream.features.search.space import Candidate, Filter, Part, Source
from lendstream.features.survey import FieldProfile
from lendstream.history.reader import History

FieldsBySource = Mapping[Source, Sequence[FieldProfile]]
_CACHED_VALUES = 20_000_000


def value_column(profile: FieldProfile) -> Column:
    """The column that holds a field as a model would read it: as numbers, or as categories in any spelling."""
    return aggregated_column(profile.name, "sum" if profile.numeric else "distinct")


class Evaluator:
    def __init__(self, history: History, loans: Loans, fields: FieldsBySource) -> None:
        self.loans, self.fields, self._history = loans, fields, history
        # Most filters keep a small share of the events, so each is applied once.
        self.events = cache(self._events)
        self._part = lru_cache(_CACHED_VALUES // len(loans) + 2)(self._compute)

    def values(self, candidate: Candidate) -> Floats:
        """A number for each loan, or NaN. A category is numbered by how common it is."""
        columns = [self._part(part) for part in candidate.parts]
        return columns[0] if len(columns) == 1 else divide_columns(*columns)

    def load(self, sources: Sequence[Source]) -> None:
        """Loads these sources. Call it before using `values` from several threads, which would each load them."""
        for source in dict.fromkeys(sources):
            self.events(source, ())

    def _events(self, source: Source, where: Filter) -> EntityEvents:
        if where:
            field, choices = where[-1]
            return self.events(source, where[:-1]).matching(field, choices)
        profiles = self.fields[source]
        picked = [value_column(profile) for profile in profiles if profile.numeric or profile.categories]
        columns = [column for profile in profiles for column in (compared_column(profile.name), value_column(profile))]
        events = load_events(self._history, self.loans.applications, *source, columns, picked)
        # The search has no use for the spelling that a `first` or a `last` was sent in.
        as_read = {aggregated_column(each.name, "last"): events.rows[value_column(each)] for each in profiles}
        return replace(events, rows={**events.rows, **as_read})

    def _compute(self, part: Part) -> Floats:
        events = self.events(part.source, part.where)
        [cells] = events.evaluate([part._replace(where=()).definition()])
        return self._number_categories(part, cells) if part.aggregate in PICKING_AGGREGATES else cells.view(np.float64)

    def _number_categories(self, part: Part, cells: Ints) -> Floats:
        profile = next(profile for profile in self.fields[part.source] if profile.name == part.field)
        if profile.numeric:
            return np.where((cells == FALSE) | (cells == TRUE), cells == TRUE, cells.view(np.float64))
        numbers = np.where(cells == MISSING, np.nan, len(profile.categories))
        for number, (category, _) in enumerate(profile.categories):
            numbers[cells == cell_of(comparable(category), self.events(part.source, ()).dictionary.code)] = number
        return numbers
