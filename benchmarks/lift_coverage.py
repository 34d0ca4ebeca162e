"""How often `lendstream lift`'s 95% interval covers the true effect of nudges in the simulator.

The engine replays one large history under a plain `stalled` rule, which says who is due a nudge. Each trial then draws
some of its people and a new holdout salt, gives the nudged their nudged outcome, and measures the lift from a
history of its own.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from lendstream._util.terminal import text_table
from lendstream.analysis.lift import measure_lift
from lendstream.analysis.lift.estimate import Comparison
from lendstream.config import Config
from lendstream.config.policy import Policy
from lendstream.engine.policy.gate import arm_of
from lendstream.events import topics
from lendstream.history.outputs import scan_outputs
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.models.bundle import Bundle
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth
from lendstream.simulator.local_replay import replay_in_process
from lendstream.times import HOUR_MS

# People for whom a rule fires, and the share held out.
TRIALS = (300, 0.1), (2000, 0.1), (2000, 0.5)
RULES = {"stalled": {"trigger": "stalled"}}
_STATUS = pl.col("status")


def replay_interventions(history: History, policy: Policy, out: Path) -> pl.DataFrame:
    replay_in_process(history, Bundle(version="rules-only", features={}), Config(policy=policy), out, overwrite=True)
    return scan_outputs(topics.INTERVENTIONS, [out / "interventions.jsonl"]).collect().sort("time", "id")


def reassigned(interventions: pl.DataFrame, policy: Policy) -> pl.DataFrame:
    """What a replay gives under a policy that differs only in its holdout."""
    arm = pl.Series([arm_of(applicant_id, policy) for applicant_id in interventions["applicant_id"]])
    status = pl.when(_STATUS == "suppressed").then(_STATUS).otherwise(pl.col("arm").replace({"contact": "send"}))
    return interventions.with_columns(arm=arm, policy=pl.lit(policy.version)).with_columns(status=status)


def true_lift(journeys: pl.DataFrame, interventions: pl.DataFrame, mature_until_ms: int) -> float:
    """The mean effect of being in the contact arm, on the journey for which each person's first rule fired."""
    reachable = pl.col("application_id").is_in(
        interventions.filter(_STATUS != "suppressed")["application_id"].implode()
    )
    firsts = interventions.unique("applicant_id", keep="first").filter(pl.col("time") <= mature_until_ms)
    effect = (pl.col("completes_if_nudged").cast(pl.Int8) - pl.col("completes").cast(pl.Int8)) * reachable
    return float(journeys.join(firsts, on="application_id", how="semi").select(effect.mean()).item())


def run_trial(journeys: pl.DataFrame, interventions: pl.DataFrame, end_ms: int, out: Path) -> Comparison:
    nudges = interventions.group_by("application_id").agg(nudged_ms=pl.col("time").filter(_STATUS == "send").min())
    completes = pl.when(pl.col("nudged_ms").is_null()).then("completes").otherwise("completes_if_nudged")
    submitted_ms = pl.when("completes").then("end_ms").otherwise(pl.col("nudged_ms") + 3 * HOUR_MS)
    applications = (
        journeys.join(nudges, on="application_id")
        .filter(completes, submitted_ms < end_ms)
        .select("applicant_id", "application_id", event_id="application_id", time=submitted_ms)
    )
    live = interventions.with_columns(replayed=False)
    write_history(out, {topics.APPLICATIONS: applications, topics.INTERVENTIONS: live}, end_ms)
    return measure_lift(History.open(out), Config()).goals["completion"].assigned


def coverage(applicants: int, repeats: int, work: Path, trials: tuple[tuple[int, float], ...] = TRIALS) -> pl.DataFrame:
    """A row per trial."""
    simulate(applicants, 0, work / "history")
    history, journeys = History.open(work / "history"), read_truth(work / "history").journeys
    interventions = replay_interventions(history, Policy(rules=RULES), work / "replay")
    _check_reassignment(history, interventions, work)
    truth = true_lift(journeys, interventions, history.complete_until_ms - Config().labels.dropoff_horizon_ms)
    everyone, rows = interventions["applicant_id"].unique().sort(), []
    for people, holdout in trials:
        for _ in range(repeats):
            chosen = everyone.gather(np.random.default_rng(len(rows)).choice(len(everyone), people, replace=False))
            theirs = interventions.filter(pl.col("applicant_id").is_in(chosen.implode()))
            assigned = reassigned(theirs, Policy(holdout=holdout, holdout_salt=f"trial {len(rows)}"))
            result = run_trial(journeys, assigned, history.complete_until_ms, work / "trial")
            rows.append({"people": people, "holdout": holdout, "truth": truth, **vars(result)})
    return pl.DataFrame(rows)


def _check_reassignment(history: History, interventions: pl.DataFrame, work: Path) -> None:
    policy, until_ms = (
        Policy(rules=RULES, holdout=0.5, holdout_salt="check"),
        interventions["time"][min(500, len(interventions) - 1)],
    )
    replayed = replay_interventions(history.before(until_ms), policy, work / "replay")
    early = pl.col("time") < until_ms
    assert replayed.filter(early).equals(reassigned(interventions, policy).filter(early))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applicants", type=int, default=30_000)
    parser.add_argument("--repeats", type=int, default=500)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        results = coverage(options.applicants, options.repeats, Path(work))
    covers = pl.col("truth").is_between(pl.col("low"), pl.col("high"))
    summary = results.group_by("people", "holdout", maintain_order=True).agg(
        pl.mean("truth", "lift"), width=(pl.col("high") - pl.col("low")).mean(), covers=covers.mean()
    )
    rows = [
        [f"{people:,}", f"{holdout:.0%}", *(f"{100 * share:.2f}" for share in points), f"{covered:.1%}"]
        for people, holdout, *points, covered in summary.rows()
    ]
    headers = "people", "holdout", "true lift", "mean estimate", "interval's width", "covers the truth"
    print(text_table(f"{options.repeats} trials each; lifts in points", headers, rows, 0))


if __name__ == "__main__":
    main()
