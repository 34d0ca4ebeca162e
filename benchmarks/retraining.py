"""What retraining does to accuracy on all applicants, once Lendstream's own cut-offs decide who gets a loan.

The approval stage then learns the previous model's score, which holds nothing that the inputs lack. A simulated
lender trains after two years under its legacy policy, and retrains twice, 18 months apart. In between, either the
latest model decides or, as the control, the legacy policy goes on. Every model is judged on the applicants of a
last year, rejects included. Form journeys are left out, as only the credit model is in question.

The second table adds a random cell to the same cut-offs. Its loans only rescale the model, so many draws of the cell,
and of how its loans end, can be tried without training again.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from lendstream._util.terminal import text_table
from lendstream.config import Config
from lendstream.config.features import Velocity
from lendstream.events import topics
from lendstream.features.defaults import default_features
from lendstream.features.offline.feature_table import feature_table
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.models.credit.explored import fit_correction
from lendstream.models.training import train_bundle
from lendstream.simulator.lender import DEFAULT_END_MS, simulate
from lendstream.simulator.lender.events import loan_events, logged
from lendstream.simulator.lender.truth import read_truth
from lendstream.times import DAY_MS, NEVER

DAYS = 6 * 365
TRAININGS_MS = [DEFAULT_END_MS - days * DAY_MS for days in (4 * 365, 913, 365)]
APPROVED_SHARE = 0.6
SHARES, LIMITS, DRAWS = (0.02, 0.05), (0.5, 1.0), 300
# What a loan earns, and what a default loses, as shares of the amount.
MARGIN, LOSS_RATE = 0.15, 0.7


class Lender:
    def __init__(self, applicants: int, seed: int, work: Path) -> None:
        self._work = work
        simulate(applicants, seed, work / "simulated", days=DAYS, steady=True)
        self.truth = read_truth(work / "simulated").applications
        self._events = {
            topic: pl.read_parquet(work / "simulated" / f"{topic}.parquet").with_columns(pl.col("time").dt.epoch("ms"))
            for topic in (topics.ACTIVITY, topics.APPLICATIONS)
        }
        self._events[topics.ACTIVITY] = self._events[topics.ACTIVITY].filter(pl.col("application_id").is_null())
        history = self._history(self.truth, -NEVER, DEFAULT_END_MS)
        # With no feature over outcomes, an application's inputs are the same whoever decided the earlier ones.
        features = {
            name: feature
            for name, feature in default_features(history).items()
            if not (isinstance(feature, Velocity) and feature.on == topics.OUTCOMES)
        }
        self._config = Config(features=features)
        inputs = self.truth.select("application_id").join(
            self._events[topics.APPLICATIONS], on="application_id", maintain_order="left"
        )
        table = inputs.select("application_id").join(
            feature_table(history, features), on="application_id", maintain_order="left"
        )
        self._attributes, self._features = inputs["attributes"].to_list(), table.drop("application_id").to_dicts()

    def _history(self, decided: pl.DataFrame, from_ms: int, until_ms: int) -> History:
        applications = self._events[topics.APPLICATIONS].filter(pl.col("time").is_between(from_ms, until_ms, "left"))
        tables = {
            topics.ACTIVITY: self._events[topics.ACTIVITY].filter(pl.col("time") < until_ms),
            topics.APPLICATIONS: applications,
            topics.OUTCOMES: logged(loan_events(decided.filter(pl.col("time") >= from_ms)), "outcome-", until_ms),
        }
        folder = Path(tempfile.mkdtemp(dir=self._work))
        write_history(folder, tables, until_ms)
        return History.open(folder)

    def train(self, decided: pl.DataFrame, until_ms: int, from_ms: int = -NEVER) -> pl.DataFrame:
        """Trains on what was known by then, and returns the truth with the new model's scores."""
        bundle = train_bundle(self._history(decided, from_ms, until_ms), self._config, self._work / "bundle", 0, True)
        assert bundle.credit
        assert bundle.credit.default_target == "mob6"
        scores = bundle.credit.score(self._attributes, self._features)
        return self.truth.with_columns(
            p_default=np.array([score.p_default for score in scores]),
            p_approve=np.array([score.p_approve for score in scores]),
        )


def decided_by(scored: pl.DataFrame, decided: pl.DataFrame, from_ms: int) -> pl.DataFrame:
    """From that time on, a cut-off decides. It is set on the year before, to approve as many as the legacy policy."""
    last_year = scored.filter(pl.col("time").is_between(from_ms - 365 * DAY_MS, from_ms))
    approves = scored["p_default"] < last_year["p_default"].quantile(APPROVED_SHARE)
    is_later = pl.col("time") >= from_ms
    return decided.with_columns(
        credit=pl.when(is_later).then(approves).otherwise("credit"),
        decided_on=pl.when(is_later)
        .then(scored["p_default"])
        .otherwise(decided.get_column("decided_on", default=None)),
    )


def in_cell(decided: pl.DataFrame, share: float, below: float, random: np.random.Generator) -> pl.Series:
    is_eligible = ~decided["credit"] & (decided["decided_on"] < below) & (decided["time"] < TRAININGS_MS[-1])
    return is_eligible.fill_null(False) & pl.Series(random.random(len(decided)) < share)


def errors_on_declined(scored: pl.DataFrame) -> list[float]:
    """In points: over all of them, and weighted by their true chance of drawing, as `p_default` assumes a draw."""
    test = scored.filter(pl.col("time") >= TRAININGS_MS[-1])
    declined = test.filter(pl.col("p_default") >= pl.col("p_default").quantile(APPROVED_SHARE))
    errors = 100 * (declined["p_default"] - declined["p_mob6"]).to_numpy()
    return [errors.mean(), np.average(errors, weights=declined["p_draw_90"])]


def explore(decided: pl.DataFrame, scored: pl.DataFrame, share: float, below: float) -> list[str]:
    """`scored` is by the model that was trained with no random cell."""
    random, log_odds = np.random.default_rng(0), logit(scored["p_default"].to_numpy())
    is_known = (decided["draw_90"] & (decided["drawn_ms"] + 211 * DAY_MS < TRAININGS_MS[-1])).fill_null(False)
    of_loans, true_risk = log_odds[decided["credit"] & is_known], decided["p_mob6"].to_numpy()
    profit = (decided["p_draw_90"] * (MARGIN - (MARGIN + LOSS_RATE) * decided["p_mob6"])).to_numpy()
    in_force = decided["decided_on"].is_not_null() & (decided["time"] < TRAININGS_MS[-1])
    errors, loans, costs = [], [], []
    for _ in range(DRAWS):
        drawn = in_cell(decided, share, below, random)
        known = (drawn & is_known).to_numpy()
        defaults = (random.random(known.sum()) < true_risk[known]).astype(float)
        line = fit_correction(of_loans, log_odds[known], defaults, np.full(known.sum(), 1 / share))
        errors.append(errors_on_declined(scored.with_columns(p_default=expit(line.level + line.slope * log_odds))))
        loans.append(known.sum())
        costs.append(-profit[drawn].sum() / profit[decided["credit"] & in_force].sum())
    points = *(f"{error:+.1f}" for error in np.mean(errors, axis=0)), f"{np.std(errors, axis=0)[0]:.1f}"
    return [f"{share:.0%}", f"{below:g}", f"{np.mean(loans):.0f}", f"{np.mean(costs):.1%}", *points]


def judge(name: str, scored: pl.DataFrame, previous: pl.DataFrame | None = None) -> list[str]:
    unseen = (scored["time"] >= TRAININGS_MS[-1]).to_numpy()
    test = scored.filter(unseen)
    approves = test["p_default"] < test["p_default"].quantile(APPROVED_SHARE)
    approved, declined = test.filter(approves), test.filter(~approves)
    echo = ""
    if previous is not None:
        echo = f"{np.corrcoef(test['p_approve'].rank(), previous['p_default'].filter(unseen).rank())[0, 1]:+.2f}"
    rates = approved["p_default"], approved["p_mob6"], declined["p_default"], declined["p_mob6"]
    return [name, f"{roc_auc_score(test['mob6'], test['p_default']):.3f}", *(f"{r.mean():.1%}" for r in rates), echo]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applicants", type=int, default=24_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cell-only", action="store_true", help="leave out the first table's last rows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        lender = Lender(options.applicants, options.seed, Path(work))
        decided = lender.truth
        scored = first = lender.train(decided, TRAININGS_MS[0])
        rows = [judge("first model", scored)]
        for number, (from_ms, until_ms) in enumerate(pairwise(TRAININGS_MS), 1):
            previous, decided = scored, decided_by(scored, decided, from_ms)
            scored = lender.train(decided, until_ms)
            rows.append(judge(f"round {number}, own cut-offs", scored, previous))
        cells = [["none", "", "0", "", *(f"{error:+.1f}" for error in errors_on_declined(scored)), ""]]
        cells += [explore(decided, scored, share, below) for below in LIMITS for share in SHARES]
        if not options.cell_only:
            recent = lender.train(decided, TRAININGS_MS[-1], from_ms=TRAININGS_MS[0])
            rows.append(judge("round 2, own cut-offs, legacy years dropped", recent, previous))
            rows.append(judge("round 2, legacy policy throughout", lender.train(lender.truth, TRAININGS_MS[-1]), first))
        rows.append(judge("true probabilities", lender.truth.with_columns(p_default="p_mob6")))
    judged = (lender.truth["time"] >= TRAININGS_MS[-1]).sum()
    title = f"{judged:,} applications of the last year; default is mob6"
    headers = "model", "AUC", "approved: predicted", "true", "declined: predicted", "true", "p_approve vs old p_default"
    print(text_table(title, headers, rows))
    headers = (
        "cell",
        "below",
        "mature loans",
        "profit given up",
        "mean error",
        "of those who would draw",
        "deviation of a draw",
    )
    print(text_table("\nRound 2's error in the risk of the declined, in points", headers, cells))


if __name__ == "__main__":
    main()
