"""The long form of the fault suite. It fails unless every run gives exactly the in-process replay's outputs."""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import cyclopts

from lendstream.config import Config
from lendstream.features.defaults import default_features
from lendstream.history.reader import History
from lendstream.simulator.lender import simulate
from tests.faults.audit import expected_outputs
from tests.faults.fleet import FAULTS
from tests.faults.trial import new_broker, run_trial

# (partitions, standbys), taken in turn.
SHAPES = (6, 1), (3, 0), (6, 0), (4, 2)
# Sends activity, not only applications, between the workers.
DEVICE_ACTIONS = {"aggregate": "count", "window": "1d", "by": "device_id"}


def trained_bundle(path: Path) -> Path:
    if not path.exists():
        from lendstream.models.training import train_bundle

        simulate(2000, 100, folder := path.with_name("training-history"), overwrite=True)
        history = History.open(folder)
        features = default_features(history) | {"device_actions_1d": DEVICE_ACTIONS}
        train_bundle(history, Config.model_validate({"features": features}), path)
    return path


def main(*, runs: int = 12, first_seed: int = 0, applicants: int = 1700, work: Path | None = None) -> None:
    """Replay simulated lenders through workers that are killed, frozen and wiped.

    Parameters
    ----------
    runs
        Each has its own history, partition count and standbys, and suffers every kind of fault in its own order.
    first_seed
        The runs' seeds count up from this one.
    applicants
        In each run's history. Each has about 100 events.
    work
        Keep the bundle, the state folders and the workers' logs in this folder.
    """
    for library in "kafka", "aiokafka":
        logging.getLogger(library).setLevel(logging.CRITICAL)
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch, new_broker(Path(scratch, "kafka")) as broker:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        bundle = trained_bundle(work / "bundle")
        for seed in range(first_seed, first_seed + runs):
            folder = Path(tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=work))
            simulate(applicants, seed, folder / "history")
            history, faults = History.open(folder / "history"), list(FAULTS)
            Random(seed).shuffle(faults)
            partitions, standbys = SHAPES[seed % len(SHAPES)]
            expected = expected_outputs(history, bundle)
            verdict = run_trial(
                broker, folder, history, bundle, expected, faults, seed=seed, partitions=partitions, standbys=standbys
            )
            figures = {"faults": len(faults), **verdict.sent, "outputs": verdict.outputs, "stores": verdict.stores}
            print(f"seed {seed}, {partitions} partitions, {standbys} standbys: {figures}", flush=True)
            if verdict.wrong_counts:
                sys.exit(f"wrong: {verdict.wrong_counts}\n{[found[:3] for found in verdict.wrong.values()]}")
            totals.update(figures)
    print(f"all exact: {dict(totals)}")


if __name__ == "__main__":
    cyclopts.run(main)
