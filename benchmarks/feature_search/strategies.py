"""The agent against random and genetic search, at equal numbers of distinct evaluations.

The score is the mean IV of the best 20 candidates that are not near-copies: on the searched loans as the searches
go, and at the end on loans that they did not see. The agent with learning switched off shows what learning adds.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.feature_search.genetic import GeneticSearch
from benchmarks.feature_search.slot_agents import SlotAgents
from lendstream.config import Config
from lendstream.features.search.agent import Agent
from lendstream.features.search.evaluator import Evaluator
from lendstream.features.search.information import Binning
from lendstream.features.search.loan_split import split_loans, thinned
from lendstream.features.search.rewards import information_reward
from lendstream.features.search.screening import screen, survey_sources
from lendstream.features.search.search_run import RandomSearch, SearchRun, advance
from lendstream.history.reader import History

TOP = 20


class UntrainedAgent(Agent):
    def _learn(self):
        pass


STRATEGIES = {
    "random": RandomSearch,
    "genetic": GeneticSearch,
    "agent, untrained": UntrainedAgent,
    "agent": Agent,
    "agent per slot": SlotAgents,
}


def unseen_iv(trial, evaluator, split):
    def one(candidate):
        values, bad, unseen = evaluator.values(candidate), split.loans.bad, ~split.searched
        return Binning.fit(values[~unseen], bad[~unseen]).recount(values[unseen], bad[unseen]).information_value()

    return np.mean([one(leader.candidate) for leader in trial.leaders[:TOP]])


def compare(folder, seeds, evaluations):
    history, config = History.open(folder), Config()
    survey, marks = survey_sources(history, config), [evaluations // 4, evaluations // 2, evaluations]
    rows = {name: [] for name in STRATEGIES}
    for seed in range(1, seeds + 1):
        split = split_loans(history, config.labels, seed)
        searched = Evaluator(history, thinned(split.loans.only(split.searched), seed), survey.fields)
        space, everyone = screen(searched, survey, seed), Evaluator(history, split.loans, survey.fields)
        trials = {name: SearchRun(searched, information_reward(searched.loans.bad), TOP) for name in STRATEGIES}
        for name, trial in trials.items():
            advance(STRATEGIES[name](space, trial, seed), trial, evaluations)
            needed = trial.evaluations_to_reach(trials["random"].curve[-1][1]) or np.inf
            curve = np.interp(marks, *zip(*trial.curve, strict=True))
            rows[name].append([*curve, unseen_iv(trial, everyone, split), needed])
    print(f"{folder.name}, {seeds} seeds")
    print(f"{'mean IV after':<18}{''.join(f'{mark:>8,}' for mark in marks)}{'unseen':>8}  evaluations to match random")
    for name, row in rows.items():
        means, needed = np.mean(row, axis=0)[:-1], ", ".join(f"{each[-1]:.0f}" for each in row)
        print(f"{name:<18}{''.join(f'{mean:8.3f}' for mean in means)}  {needed}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--evaluations", type=int, default=2000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for folder in options.histories:
        compare(folder, options.seeds, options.evaluations)


if __name__ == "__main__":
    main()
