"""How fast `lendstream simulate` writes a history, start-up included, and how much memory it takes.

No other tool makes this data, so the yardstick is Polars copying the finished files.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cyclopts
import polars as pl

from lendstream._util.terminal import text_table


def measure(applicants: int, scratch: Path) -> list[str]:
    out = scratch / "history"
    started = time.perf_counter()
    command = [sys.executable, "-m", "lendstream", "simulate", "--applicants", str(applicants), "--out", str(out)]
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    assert status == 0

    files = list(out.glob("*.parquet"))
    events = sum(pl.scan_parquet(file).select(pl.len()).collect().item() for file in files)
    assert 95 < events / applicants < 105

    started = time.perf_counter()
    for file in files:
        pl.scan_parquet(file).sink_parquet(scratch / file.name, compression_level=1)
    copy_seconds = time.perf_counter() - started
    peak_mb = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return [f"{value:,.0f}" for value in (applicants, events, events / seconds, peak_mb, events / copy_seconds)]


def main(*applicants: int) -> None:
    """Times a history of each size: by default, 5,000 and 100,000 applicants."""
    rows = []
    for size in applicants or (5000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(size, Path(scratch)))
    print(text_table("simulate", ["applicants", "events", "events/s", "peak MB", "Polars copy, events/s"], rows, 0))


if __name__ == "__main__":
    cyclopts.run(main)
