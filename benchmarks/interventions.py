"""Whom the default nudges reach, and what they win, against the rules that are named with no settings.

Both are replayed through the engine on simulated applicants that the models did not see. The simulator's truth says
how each journey ends with a nudge and without: it wins back a quarter of leavers, and puts off 1% of the others,
whatever its channel or its time. A journey that is contacted twice is won once.
"""

import argparse
import tempfile
from pathlib import Path

import polars as pl

from lendstream._util.terminal import text_table
from lendstream.config import Config
from lendstream.events.topics import INTERVENTIONS
from lendstream.history.outputs import decode_outputs
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.dropoff_training import train_dropoff
from lendstream.models.dropoff.return_model import ReturnModel
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth
from lendstream.simulator.local_replay import replay_outputs
from lendstream.times import DAY_MS

POLICIES = {
    "no settings": {"rules": {trigger: {"trigger": trigger} for trigger in ("dropoff_risk", "stalled")}},
    "defaults": {},
}


def trained_bundle(history: History, folder: Path) -> Bundle:
    train_dropoff(history, Config(), folder)
    return Bundle("benchmark", {}, dropoff=DropoffScorer.load(folder), returns=ReturnModel.load(folder))


def replayed(history: History, bundle: Bundle, policy: dict) -> pl.DataFrame:
    messages = [
        message
        for result in replay_outputs(history, bundle, Config.model_validate({"policy": policy}))
        for (topic, _), records in result.outputs.items()
        if topic == INTERVENTIONS
        for _, message in records
    ]
    return decode_outputs(INTERVENTIONS, messages, ["application_id", "rule", "status"])


def judged(interventions: pl.DataFrame, journeys: pl.DataFrame) -> list[str]:
    fired = journeys.join(interventions, on="application_id", how="semi")
    sent = interventions.filter(status="send").join(journeys, on="application_id")
    reached = sent.unique("application_id")
    won = reached["completes_if_nudged"].sum() - reached["completes"].sum()
    leavers = (~fired["completes"]).sum()
    shares = leavers / len(fired), leavers / (~journeys["completes"]).sum()
    return [
        f"{len(fired):,}",
        *(f"{share:.0%}" for share in shares),
        f"{len(sent):,}",
        str(won),
        f"{100 * won / len(sent):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applicants", type=int, default=8000, help="to train on, and as many to replay")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        past, later = Path(scratch, "past"), Path(scratch, "later")
        simulate(options.applicants, 0, past)
        simulate(options.applicants, 1, later)
        bundle, history = trained_bundle(History.open(past), Path(scratch, "model")), History.open(later)
        journeys = read_truth(later).journeys.filter(pl.col("end_ms") < history.complete_until_ms - DAY_MS)
        rows = []
        for name, policy in POLICIES.items():
            found = replayed(history, bundle, policy)
            groups = {rule: found.filter(rule=rule) for rule in ("dropoff_risk", "stalled")} | {"both": found}
            rows += [[name, rule, *judged(group, journeys)] for rule, group in groups.items()]
    title = f"{len(journeys):,} journeys, of which {(~journeys['completes']).mean():.0%} are left"
    headers = "rules", "rule", "fired for", "precision", "leavers reached", "sent", "won", "won per 100 sent"
    print(text_table(title, headers, rows, text_columns=2))


if __name__ == "__main__":
    main()
