"""Whether the search finds what drives default in a simulated history, and finds nothing once labels are shuffled."""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

from lendstream.config import Config
from lendstream.features.search import search_features
from lendstream.features.search.agent import Agent
from lendstream.features.search.cross_validation import feature_matrix
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.loan_split import Loans, split_loans, thinned
from lendstream.features.search.rewards import information_reward
from lendstream.features.search.screening import screen, survey_sources
from lendstream.features.search.search_run import RandomSearch, SearchRun, advance, unit_ranks
from lendstream.features.search.selection import confirm, finalists
from lendstream.history.reader import History
from lendstream.simulator.lender.accounts import DRIVERS


def show_recovery(history, config):
    found, loans = search_features(history, config), split_loans(history, config.labels, 0).loans
    print(*found.notes, sep="\n")
    drivers, own = (
        np.array([unit_ranks(column) for column in feature_matrix(history, features, loans).T])
        for features in (DRIVERS, found.config.features)
    )
    print(f"{'driver':<22}{'closest found feature':<56}rank correlation")
    for driver, likeness in zip(DRIVERS, np.abs(drivers @ own.T), strict=True):
        print(f"{driver:<22}{list(found.config.features)[likeness.argmax()]:<56}{likeness.max():.2f}", flush=True)


def is_false_alarm(history, config, survey, seed):
    """The search up to its confirmation, which alone decides whether anything is reported."""
    split = split_loans(history, config.labels, seed)
    loans = Loans(split.loans.applications, np.random.default_rng(seed).permutation(split.loans.bad))
    split = dataclasses.replace(split, loans=loans)
    searched = Evaluator(history, thinned(loans.only(split.searched), seed), survey.fields)
    reward = information_reward(searched.loans.bad)
    space, trials = screen(searched, survey, seed), [SearchRun(searched, reward, 20) for _ in range(2)]
    for kind, trial in zip([Agent, RandomSearch], trials, strict=True):
        advance(kind(space, trial, seed), trial, 1000)
    return bool(confirm(finalists(trials, searched), Evaluator(history, loans, survey.fields), split))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulated", type=Path, help="a history from `lendstream simulate`")
    parser.add_argument("--shuffled", type=Path, nargs="*", default=[], help="histories whose labels to shuffle")
    parser.add_argument("--shuffles", type=int, default=10)
    options, config = parser.parse_args(), Config()
    show_recovery(History.open(options.simulated), config)
    for folder in options.shuffled:
        history = History.open(folder)
        survey = survey_sources(history, config)
        alarms = sum(is_false_alarm(history, config, survey, seed) for seed in range(options.shuffles))
        print(f"{folder.name}: found something in {alarms} of {options.shuffles} shuffles", flush=True)


if __name__ == "__main__":
    main()
