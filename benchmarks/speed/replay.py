"""In-process replay: events a second, and peak memory. `--applicants 200000` gives 20 million events."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts

from benchmarks.stream.bundles import default_bundle
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from lendstream.simulator.lender import simulate


def main(
    *,
    applicants: int = 20_000,
    history: Path | None = None,
    bundle: Path | None = None,
    work: Path | None = None,
) -> None:
    """Times the whole command, start-up included, on a simulated history or on the one named."""
    with tempfile.TemporaryDirectory() as scratch:
        (work := work or Path(scratch)).mkdir(exist_ok=True)
        if history is None and not (history := work / f"history-{applicants}").exists():
            simulate(applicants, 102, history)
        bundle, out = bundle or default_bundle(work), Path(scratch, "outputs")
        began = time.monotonic()
        command = [sys.executable, "-m", "lendstream", "replay", history, "--bundle", bundle, "--out", out]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        seconds, opened = time.monotonic() - began, History.open(history)
        with (out / "credit-scores.jsonl").open("rb") as scores:
            assert status == 0 and sum(1 for _ in scores) == len(opened.scan("applications").collect())
    events = count_rows(opened)
    print(
        f"{events:,} events in {seconds:.1f} s: {events / seconds:,.0f} a second, peak {usage.ru_maxrss / 1024:,.0f} MB"
    )


if __name__ == "__main__":
    cyclopts.run(main)
