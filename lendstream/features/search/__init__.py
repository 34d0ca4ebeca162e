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
from lendstream.features.search import findings
from lendstream.features.search.agent import Agent
from lendstream.features.search.config_file import named_features
from lendstream.features.search.cross_validation import CrossValidator, feature_matrix, measure
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.loan_split import split_loans, thinned
from lendstream.features.search.screening import screen, survey_sources, without_placeholders
from lendstream.features.search.search_run import BATCH, RandomSearch, SearchRun, Strategy, advance
from lendstream.features.search.selection import choose, confirm, finalists
from lendstream.features.search.space import Space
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
        searched = Evaluator(history, thinned(split.loans.only(split.searched), seed), survey.fields)
        space = screen(searched, survey, seed)
    # The baseline's finds are as good as any, so they join the pool.
    runs = {"agent": SearchRun(searched, top), "random search": SearchRun(searched, top)}
    cut_short = bool(space.sources) and _explore(space, runs, seed, evaluations, lambda: is_late(_EXPLORING_SHARE))

    with progress("Choosing the final set"):
        evaluator = Evaluator(history, split.loans, survey.fields)
        validator = CrossValidator(split, split.loans.fields(config.credit.excludes), seed)
        pool = confirm(finalists(list(runs.values()), searched), evaluator, split)
        choices = choose(pool, evaluator, validator, top, is_late)
        features, names = named_features([choice.confirmed.candidate for choice in choices])
        defaults = default_features(history, config.credit.excludes)
        sets = {findings.FIELDS: {}, findings.DEFAULTS: defaults, findings.FOUND: features}
        measured = {
            name: measure(feature_matrix(history, each, split.loans), split, validator) for name, each in sets.items()
        }
    found = findings.Findings(split, survey, space, runs, cut_short, choices, features, names, measured)
    return SearchResult(features, findings.notes(found), findings.sections(found))


def _explore(
    space: Space, runs: Mapping[str, SearchRun], seed: int, evaluations: int, is_late: Callable[[], bool]
) -> bool:
    """Keeps the searches level, so that they can be compared wherever they stop. True if they were cut short."""
    kinds: list[Callable[[Space, SearchRun, int], Strategy]] = [Agent, RandomSearch]
    running = [(kind(space, run, seed), run) for kind, run in zip(kinds, runs.values(), strict=True)]
    # The policy is tiny, and torch's idle threads would spin on the cores that evaluate candidates.
    with one_thread(), progress("Searching", evaluations) as advanced:
        for done in range(0, evaluations, BATCH):
            if done and is_late():
                return True
            running = [search for search in running if advance(*search, min(done + BATCH, evaluations))]
            advanced(BATCH)
    return False
