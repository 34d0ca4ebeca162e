"""Finds velocity features that add to the present ones, ready for `train` and the worker."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import numpy as np

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import progress
from lendstream._util.threads import one_thread
from lendstream.config import Config
from lendstream.config.features import FeatureSet
from lendstream.display import Report
from lendstream.features.defaults import prepare_features
from lendstream.features.kernels import Floats
from lendstream.features.search import findings
from lendstream.features.search.agent import Agent
from lendstream.features.search.config_file import config_text, named_features
from lendstream.features.search.cross_validation import CrossValidator, feature_matrix, held_out_risks, tested_risks
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.loan_split import Loans, split_loans, thinned
from lendstream.features.search.rewards import RewardName, gain_reward, information_reward
from lendstream.features.search.screening import screen, survey_sources, without_placeholders
from lendstream.features.search.search_run import BATCH, RandomSearch, SearchRun, Strategy, advance
from lendstream.features.search.selection import choose, confirm, finalists
from lendstream.features.search.space import Space
from lendstream.features.withholding import cause_for_feature
from lendstream.history.reader import History
from lendstream.reports import Section, render_report
from lendstream.stats import UNKNOWN, Estimate
from lendstream.times import NEVER, to_datetime

EVALUATIONS = 2000
# The rest of a time budget is for choosing and measuring the final set.
_EXPLORING_SHARE = 0.6


@dataclass(frozen=True)
class SearchResult:
    """What a feature search found."""

    features: FeatureSet
    """Just the new features: best first, and each ratio after its parts. Empty if nothing was found."""
    config: Config
    """The config to train with. Its features are the present ones, followed by the new ones."""
    notes: list[str]
    """What was found and how well it does, in sentences."""
    sections: list[Section] = field(repr=False)
    gain: Estimate = UNKNOWN
    """The AUC that the new features add on the test applications, with its 95% interval."""

    @property
    def report(self) -> Report:
        return Report(render_report("Feature search", self.sections))

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def save(self, path: Path | str, *, overwrite: bool = False) -> None:
        """Writes `config` as a config file."""
        with atomic_write(Path(path), overwrite=overwrite) as draft:
            draft.write_text(config_text(self.config, self.notes), encoding="utf-8")


def search_features(
    history: History,
    config: Config,
    top: int = 20,
    seed: int = 0,
    budget: float | None = None,
    *,
    evaluations: int = EVALUATIONS,
    target: str | None = None,
    reward: RewardName = "iv",
    tested_from_ms: int = NEVER,
    stop: Event | None = None,
) -> SearchResult:
    """At most `top` features to add to the present ones, which are the config's or else the default set.

    The same seed gives the same result, unless the search is cut short: when `budget` seconds run out or `stop` is
    set, the best of what has been evaluated is chosen. See `split_loans` for `tested_from_ms`.
    """
    started = time.monotonic()

    def is_late(share: float = 1) -> bool:
        return bool(stop and stop.is_set()) or (budget is not None and time.monotonic() - started > budget * share)

    with progress("Screening columns"):
        history, present = prepare_features(history, config)
        survey = survey_sources(history, config)
        history = without_placeholders(history, survey)
        split = split_loans(history, config.labels, seed, target, tested_from_ms)
        searched = Evaluator(history, thinned(split.loans.only(split.searched), seed), survey.fields)
        space = screen(searched, survey, seed)
        inputs, bad = _present_inputs(history, config, present, split.loans), searched.loans.bad
        if reward == "gain":
            worth = gain_reward(bad, held_out_risks(inputs[split.loans.rows_of(searched.loans)], bad, seed))
        else:
            worth = information_reward(bad)
    # The baseline's finds are as good as any, so they join the pool.
    runs = {name: SearchRun(searched, worth, top) for name in ("agent", "random search")}
    cut_short = bool(space.sources) and _explore(space, runs, seed, evaluations, lambda: is_late(_EXPLORING_SHARE))

    with progress("Choosing the final set"):
        evaluator = Evaluator(history, split.loans, survey.fields)
        pool = confirm(finalists(list(runs.values()), searched), evaluator, split)
        choices = choose(pool, evaluator, CrossValidator(split, inputs, seed), top, is_late)
        candidates = [choice.confirmed.candidate for choice in choices]
        features, names = named_features(candidates, present, to_datetime(split.seen_until_ms))
        choices = [choice for choice in choices if names[choice.confirmed.candidate] not in present]
        new = {name: feature for name, feature in features.items() if name not in present}
        models = {findings.FIELDS: split.loans.fields(config.credit.excludes), findings.PRESENT: inputs}
        if new:
            models[findings.FOUND] = np.hstack([inputs, feature_matrix(history, features, split.loans, new)])
        risks = {name: tested_risks(each, split, seed) for name, each in models.items() if split.tested.any()}
    found = findings.Findings(split, survey, space, reward, runs, cut_short, choices, features, len(new), names, risks)
    extended = config.model_copy(update={"features": features}) if new else config
    return SearchResult(new, extended, findings.notes(found), findings.sections(found), found.gain)


def _present_inputs(history: History, config: Config, features: FeatureSet, loans: Loans) -> Floats:
    """The fields and features that a model may already read."""
    allowed = [name for name in features if cause_for_feature(name, features, config.credit) is None]
    return np.hstack([loans.fields(config.credit.excludes), feature_matrix(history, features, loans, allowed)])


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
