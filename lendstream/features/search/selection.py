"""Chooses the final set by what each candidate adds to a model, on loans that the search did not see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lendstream.config.features import APPLICANT
from lendstream.features.offline import in_threads
from lendstream.features.search.cross_validation import CrossValidator
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import Split
from lendstream.features.search.search_run import NEAR_COPY, SearchRun, unit_ranks
from lendstream.features.search.space import Candidate, Source

# At most this often, labels that are unrelated to every candidate still give a result.
FALSE_ALARM = 0.02
_MAX_P_VALUE = 0.1
# A ratio that is little better than one of its parts would only take that part's credit, and two more places.
_RATIO_MARGIN = 1.5
_SPARE_PLACES = 6
_DUPLICATE, _COMPARED_LOANS = 0.97, 20_000
# No two features of the set have ranks that correlate this much.
_MOST_ALIKE = 0.95


@dataclass(frozen=True)
class Confirmed:
    """A candidate whose pattern showed again on the loans that the search did not see."""

    candidate: Candidate
    # Bins made on the searched loans, with their counts there and on the unseen ones.
    searched: Binning
    unseen: Binning


@dataclass(frozen=True)
class Choice:
    confirmed: Confirmed
    # How much the model's log loss on unseen loans rises without it.
    gain: float

    @property
    def gain_per_feature(self) -> float:
        """The gain for each feature that it adds to the set. One that needs activity forwarded counts as two."""
        candidate = self.confirmed.candidate
        return self.gain / len(members(candidate)) / (1 + candidate.forwards_activity)


def finalists(runs: Sequence[SearchRun], searched: Evaluator) -> list[Candidate]:
    """The leaders, best first, and the best plain use of each filter and field, which may be weak but different."""
    values = {candidate: value for run in runs for candidate, value in run.worths.items()}
    wanted = {leader.candidate for run in runs for leader in run.leaders}
    ranked, families = sorted(values, key=lambda candidate: -values[candidate]), set()
    for candidate in ranked:
        family = candidate.part.source, candidate.part.where, candidate.part.field
        if candidate.versus is None and values[candidate] > 0 and family not in families:
            families.add(family)
            wanted.add(candidate)
    return list(dict.fromkeys(_plainest(candidate, searched) for candidate in ranked if candidate in wanted))


def _plainest(candidate: Candidate, searched: Evaluator) -> Candidate:
    """The same feature by applicant if that is a near-copy, as it often is, since most devices are one person's."""
    own = Source(candidate.part.source.on, APPLICANT)
    known = [None, *(profile.name for profile in searched.fields.get(own, ()))]
    if candidate.part.source == own or len(known) == 1 or any(part.field not in known for part in candidate.parts):
        return candidate
    by_applicant = candidate._replace(part=candidate.part._replace(source=own))
    alike = unit_ranks(searched.values(by_applicant)) @ unit_ranks(searched.values(candidate)) >= NEAR_COPY
    return by_applicant if alike and len(set(by_applicant.parts)) == len(by_applicant.parts) else candidate


def confirm(candidates: Sequence[Candidate], evaluator: Evaluator, split: Split) -> list[Confirmed]:
    """The candidates whose pattern shows again on the unseen loans; none, unless one does so beyond doubt."""

    def examine(candidate: Candidate) -> Confirmed:
        values, bad = evaluator.values(candidate), split.loans.bad
        searched = Binning.fit(values[split.searched], bad[split.searched])
        return Confirmed(candidate, searched, searched.recount(values[split.unseen], bad[split.unseen]))

    evaluator.load([part.source for candidate in candidates for part in candidate.parts])
    examined = in_threads(examine, candidates)
    p_values = np.array([each.searched.p_value(each.unseen) for each in examined])
    # The allowance is shared out among the candidates, and most of it goes to the search's favourites.
    shares = 1 / np.arange(1, len(examined) + 1)
    if not (p_values * shares.sum() <= FALSE_ALARM * shares).any():
        return []
    passed = [examined[at] for at in np.argsort(p_values, kind="stable") if p_values[at] <= _MAX_P_VALUE]

    def beats_its_parts(each: Confirmed) -> bool:
        parts = [examine(part).unseen.information_value() for part in members(each.candidate)[:-1]]
        return not parts or each.unseen.information_value() > _RATIO_MARGIN * max(parts)

    passed = list(filter(beats_its_parts, passed))
    return _without_duplicates(sorted(passed, key=lambda each: each.candidate.versus is not None), evaluator)


def _without_duplicates(pool: Sequence[Confirmed], evaluator: Evaluator) -> list[Confirmed]:
    """Keeps the first of candidates that are all but equal, which would otherwise split their credit."""
    kept: list[tuple[Confirmed, NDArray[np.float32]]] = []
    for each in pool:
        ranks = unit_ranks(evaluator.values(each.candidate)[:: len(evaluator.loans) // _COMPARED_LOANS + 1])
        if all(abs(ranks @ other) < _DUPLICATE for _, other in kept):
            kept.append((each, ranks))
    return [each for each, _ in kept]


def choose(
    pool: Sequence[Confirmed], evaluator: Evaluator, validator: CrossValidator, top: int, is_late: Callable[[], bool]
) -> list[Choice]:
    """The candidates that gain most for the number of features that they add, best first.

    A second round among the best shows what each adds once its many relatives no longer share the credit.
    """

    def ranked(candidates: Sequence[Confirmed]) -> list[Choice]:
        if not candidates:
            return []
        columns = np.column_stack([evaluator.values(each.candidate) for each in candidates])
        choices = map(Choice, candidates, validator.gains(columns, quick=is_late()))
        return sorted((choice for choice in choices if choice.gain > 0), key=lambda choice: -choice.gain_per_feature)

    shortlist = _fill(ranked(pool), evaluator, 2 * top + _SPARE_PLACES)
    return _fill(ranked([each.confirmed for each in shortlist]), evaluator, top)


def members(candidate: Candidate) -> list[Candidate]:
    """The features that it puts in the set: a ratio brings its parts."""
    return list(dict.fromkeys([*map(Candidate, candidate.parts), candidate]))


def _fill(ranked: Sequence[Choice], evaluator: Evaluator, places: int) -> list[Choice]:
    """Takes choices in order, passing over those that would put a near-copy in the set."""
    held: dict[Candidate, NDArray[np.float32]] = {}
    chosen = []
    for choice in ranked:
        new = [member for member in members(choice.confirmed.candidate) if member not in held]
        if len(held) + len(new) > places:
            continue
        widened = dict(held)
        for member in new:
            ranks = unit_ranks(evaluator.values(member))
            if any(abs(ranks @ other) >= _MOST_ALIKE for other in widened.values()):
                break
            widened[member] = ranks
        else:
            held = widened
            chosen.append(choice)
    return chosen
