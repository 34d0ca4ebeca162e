"""Finds velocity features that predict default, ready for `train` and the worker."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import Event

from lendstream._util.progress import progress
from lendstream._util.threads import one_thread
from lendstream.config import Config
from lendstream.config.features import FeatureSet
from lendstream.features.defaults import default_features, prepare_features
from lendstream.features.search import report
from lendstream.features.search.agent import Agent
from lendstream.features.search.boosting import Judge
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.loans import split_loans, thinned
from lendstream.features.search.measuring import feature_matrix, measure
from lendstream.features.search.output import named_features
from lendstream.features.search.screening import screen, survey_sources, without_placeholders
from lendstream.features.search.selection import choose, confirm, finalists
from lendstream.features.search.space import Space
from lendstream.features.search.trial import BATCH, RandomSearch, Strategy, Trial, advance
from lendstream.history.reader import History
from lendstream.reports import Section
from lendstream.times import NEVER

EVALUATIONS = 2000
# The rest of a time budget is for choosing and measuring the final set.
_EXPLORING_SHARE = 0.6


@dataclass(frozen=True)
class SearchResult:
    # Best first, each ratio after its parts. Empty if nothing was found.
    features: FeatureSet
    # What was found and how well it does, in sentences.
    notes: list[str]
    sections: list[Section]


def search_features(
    history: History,
    config: Config,
    top: int = 20,
    seed: int = 0,
    budget: float | None = None,
    *,
    evaluations: int = EVALUATIONS,
    target: str | None = None,
    applications_before_ms: int = NEVER,
    stop: Event | None = None,
) -> SearchResult:
    """At most `top` features. The same seed gives the same result, unless the search is cut short.

    When `budget` seconds run out or `stop` is set, the best of what has been evaluated is chosen.
    `applications_before_ms` keeps later loans from the search, so that they can test a model built on its result.
    """
    started = time.monotonic()

    def is_late(share: float = 1) -> bool:
        return bool(stop and stop.is_set()) or (budget is not None and time.monotonic() - started > budget * share)

    with progress("Screening columns"):
        history = prepare_features(history, config, {}).history
        survey = survey_sources(history, config)
        history = without_placeholders(history, survey)
        split = split_loans(history, config.labels, seed, target, applications_before_ms)
        searched = Evaluator(history, thinned(split.loans.only(split.searched), seed), survey.catalogue)
        space = screen(searched, survey, seed)
    # The baseline's finds are as good as any, so they join the pool.
    trials = {"agent": Trial(searched, top), "random search": Trial(searched, top)}
    cut_short = bool(space.offers) and _explore(space, trials, seed, evaluations, lambda: is_late(_EXPLORING_SHARE))

    with progress("Choosing the final set"):
        evaluator = Evaluator(history, split.loans, survey.catalogue)
        judge = Judge(split, split.loans.fields(config.credit.excludes), seed)
        pool = confirm(finalists(list(trials.values()), searched), evaluator, split)
        choices = choose(pool, evaluator, judge, top, is_late)
        features, names = named_features([choice.confirmed.candidate for choice in choices])
        defaults = default_features(history, config.credit.excludes)
        sets = {report.FIELDS: {}, report.DEFAULTS: defaults, report.FOUND: features}
        measured = {
            name: measure(feature_matrix(history, each, split.loans), split, judge) for name, each in sets.items()
        }
    findings = report.Findings(split, survey, space, trials, cut_short, choices, features, names, measured)
    return SearchResult(features, report.notes(findings), report.sections(findings))


def _explore(
    space: Space, trials: Mapping[str, Trial], seed: int, evaluations: int, is_late: Callable[[], bool]
) -> bool:
    """Keeps the searches level, so that they can be compared wherever they stop. True if they were cut short."""
    kinds: list[Callable[[Space, Trial, int], Strategy]] = [Agent, RandomSearch]
    running = [(kind(space, trial, seed), trial) for kind, trial in zip(kinds, trials.values(), strict=True)]
    # The policy is tiny, and torch's idle threads would spin on the cores that evaluate candidates.
    with one_thread(), progress("Searching", evaluations) as advanced:
        for done in range(0, evaluations, BATCH):
            if done and is_late():
                return True
            running = [search for search in running if advance(*search, min(done + BATCH, evaluations))]
            advanced(BATCH)
    return False
