"""`lendstream features` beside range joins in Polars and DuckDB that must write the same table.

Each is timed as a whole process, from start to exit, in turn. All are given the history's default features in a
config file. Only Lendstream validates every event and looks for repeats. It is also timed with no config, when it has
to derive those features first.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import polars as pl
from polars.testing import assert_frame_equal

from benchmarks.speed import range_joins
from lendstream.config import Config
from lendstream.features.defaults import default_features
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.search.config_file import config_text
from lendstream.history.reader import History
from lendstream.history.slices import count_rows
from lendstream.simulator.lender import simulate


def simulated_history(work, applicants):
    folder = work / f"history-{applicants}"
    if not folder.exists():
        simulate(applicants, 11, folder)
    return folder


def seconds_of(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True)
    return time.perf_counter() - began


def compare(folder, scratch, rounds):
    history, config, out = History.open(folder), scratch / "features.toml", scratch / "table.parquet"
    features = default_features(history)
    config.write_text(config_text(Config(features=features), []), encoding="utf-8")
    # This also leaves the kernels compiled and the files in the page cache.
    expected = feature_table(history, features).select("application_id", *features).sort("application_id")
    print(f"{folder.name}: {count_rows(history):,} events, {len(expected):,} applications, {len(features)} features")
    ours = ["lendstream", "features", folder, "--out", out]
    commands = {
        "lendstream": [*ours, "--config", config],
        "lendstream, no config": ours,
        **{peer: [range_joins.__name__, peer, folder, config, out] for peer in range_joins.PEERS},
    }
    times = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            times[name].append(seconds_of(*command))
            assert_frame_equal(pl.read_parquet(out).sort("application_id"), expected, check_dtypes=False)
            out.unlink()
    for name, seconds in times.items():
        median = statistics.median(seconds)
        share = median / statistics.median(times["lendstream"])
        print(f"  {name:<24}{median:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})  {share:.2f}x", flush=True)


def main(*histories: Path, applicants: int = 100_000, rounds: int = 3, work: Path | None = None) -> None:
    """Times the histories named, or else a simulated one, which `work` keeps between runs."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = histories or [simulated_history(work or Path(scratch), applicants)]
        for folder in folders:
            compare(folder, Path(scratch), rounds)


if __name__ == "__main__":
    cyclopts.run(main)
