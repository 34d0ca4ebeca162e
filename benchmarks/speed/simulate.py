"""How fast `lendstream simulate` writes a history, start-up included, and how much memory it takes.

No other tool makes this data, so the yardstick is Polars copying the finished files.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from lendstream.terminal import text_table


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applicants", type=int, nargs="+", default=[5000, 100_000])
    parser.add_argument("--work", type=Path, help="where to write; nothing is kept")
    parser.add_argument("--prepare", action="store_true", help="does nothing, as this benchmark has no inputs")
    options = parser.parse_args()
    if options.prepare:
        return
    if options.work:
        options.work.mkdir(parents=True, exist_ok=True)
    rows = []
    for applicants in options.applicants:
        with tempfile.TemporaryDirectory(dir=options.work) as scratch:
            rows.append(measure(applicants, Path(scratch)))
    print(text_table("simulate", ["applicants", "events", "events/s", "peak MB", "Polars copy, events/s"], rows, 0))


if __name__ == "__main__":
    main()
