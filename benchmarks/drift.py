"""Does the monitor notice a policy change and a broken field, how soon, and is it quiet otherwise?

python -m benchmarks.drift [--seeds 3] [--applicants 4000] [--work DIR]
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import cyclopts
import msgspec

from lendstream._util.terminal import text_table
from lendstream.config import Config
from lendstream.events import topics
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.figures import Figures, Monitor
from lendstream.services.monitor.row_batch import INPUTS, OUTPUTS, Arrival
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth
from lendstream.simulator.local_replay import replay_in_process
from lendstream.times import now_ms

TRAINING_APPLICANTS = 5000

Breakage = Callable[[float], object]
BREAKAGES: dict[str, Breakage] = {
    "income goes missing": lambda _: None,
    "income comes as unreadable text": "{:,.2f} EUR".format,
    "income comes in cents": lambda income: income * 100,
    "income rises by 30%": lambda income: income * 1.3,
}


def trained_bundle(work: Path) -> Bundle:
    if not (work / "bundle").exists():
        from lendstream.models.training import train_bundle

        simulate(TRAINING_APPLICANTS, 900, work / "training", steady=True, overwrite=True)
        train_bundle(History.open(work / "training"), Config(), work / "bundle")
    return Bundle.load(work / "bundle")


def scored_stream(work: Path, bundle: Bundle, applicants: int, seed: int) -> tuple[Path, list[Arrival]]:
    """A steady history of other people than the bundle's, and all that the monitor reads of its replay."""
    path = work / f"steady-{applicants}-{seed}"
    if not (outputs := path.with_name(f"{path.name}-{bundle.version}")).exists():
        simulate(applicants, seed, path, steady=True, overwrite=True)
        replay_in_process(History.open(path), bundle, Config(), outputs)
    return path, in_time_order(History.open(path), outputs)


def in_time_order(history: History, outputs: Path | None = None) -> list[Arrival]:
    timed = [
        (time_ms, topic, message)
        for piece in slices(history)
        for topic in INPUTS
        for time_ms, message in piece.messages[topic].select("time", "message").iter_rows()
    ]
    for topic in OUTPUTS if outputs else ():
        times_ms = history.outputs(topic, file := outputs / f"{topic}.jsonl").collect()["time"]
        timed += [(time_ms, topic, line) for time_ms, line in zip(times_ms, file.open("rb"), strict=True)]
    arrived_ms = now_ms()
    return [Arrival(topic, message, arrived_ms) for _, topic, message in sorted(timed, key=lambda row: row[0])]


def assessments(bundle: Bundle, stream: list[Arrival], after: int, every: int) -> Iterator[tuple[int, Figures]]:
    """Every so many applications beyond `after`, each with that count."""
    with tempfile.TemporaryDirectory() as folder, Monitor(bundle, Path(folder)) as monitor:
        batch, count = [], -after
        for arrival in stream:
            batch.append(arrival)
            if arrival.topic == topics.APPLICATIONS and (count := count + 1) > 0 and not count % every:
                monitor.add(batch)
                batch = []
                yield count, monitor.assess()


def alarms(assessment: Figures) -> set[str]:
    drifted = {one.name for one in assessment.drift if one.status == "drifted"}
    return drifted | ({"approval_rate"} if assessment.approvals.drifted else set())


def delay(bundle: Bundle, stream: list[Arrival], after: int, name: str) -> int | None:
    return next((count for count, found in assessments(bundle, stream, after, 25) if name in alarms(found)), None)


def applications_of(stream: list[Arrival]) -> list[tuple[int, dict]]:
    return [(at, msgspec.json.decode(one.message)) for at, one in enumerate(stream) if one.topic == topics.APPLICATIONS]


def broken(stream: list[Arrival], after: int, breakage: Breakage) -> list[Arrival]:
    changed = list(stream)
    for at, event in applications_of(stream)[after:]:
        if (income := event["attributes"].get("income")) is not None:
            event["attributes"]["income"] = breakage(income)
        changed[at] = msgspec.structs.replace(stream[at], message=msgspec.json.encode(event))
    return changed


def main(*, seeds: int = 3, applicants: int = 4000, work: Path | None = None) -> None:
    delays: dict[str, list[int | None]] = {name: [] for name in ("the approval policy tightens", *BREAKAGES)}
    false_alarms: list[set[str]] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / "monitor"
        bundle = trained_bundle(folder)
        for seed in range(901, 901 + seeds):
            _, steady = scored_stream(folder, bundle, applicants, seed)
            false_alarms += [alarms(found) for _, found in assessments(bundle, steady, 0, 100)]
            inputs = [arrival for arrival in steady if arrival.topic in INPUTS]
            for name, breakage in BREAKAGES.items():
                delays[name].append(delay(bundle, broken(inputs, applicants // 2, breakage), applicants // 2, "income"))
            simulate(applicants, seed, path := Path(scratch, f"changing-{seed}"))
            changing, truth = in_time_order(History.open(path)), read_truth(path)
            before = int((truth.applications["time"] < truth.policy_change_ms).sum())
            delays["the approval policy tightens"].append(delay(bundle, changing, before, "approval_rate"))
    rows = [[name, *(str(count or "missed") for count in counts)] for name, counts in delays.items()]
    print(text_table("Applications from a change to its alarm", ["change", *map(str, range(1, seeds + 1))], rows))
    raised = sorted(set().union(*false_alarms))
    print(f"\nSteady streams: {sum(map(bool, false_alarms))} of {len(false_alarms)} assessments had an alarm", *raised)


if __name__ == "__main__":
    cyclopts.run(main)
