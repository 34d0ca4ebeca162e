"""Imports a large synthetic CSV log, then reads the history back. Run: python -m benchmarks.speed.importing"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import cyclopts
import polars as pl

from lendstream.cli.commands import import_
from lendstream.history.reader import History
from lendstream.history.slices import slices

ROWS_PER_APPLICANT = 100
MAPPING = """
time_zone = "UTC"
tables.log.file = "log.csv"

[[activity]]
table = "log"
applicant_id = "customer"
time = "time"
action = "action"
attributes = { amount = "number", device_id = "text" }
"""


def write_log(path: Path, rows: int) -> None:
    """Rows in no order, over a year, with no event ids."""

    def draw(seed: int, count: int) -> pl.Expr:
        return (pl.col("row").hash(seed) % count).cast(pl.Int64)

    customer = draw(1, rows // ROWS_PER_APPLICANT).cast(pl.String)
    with path.open("wb") as log:
        for start in range(0, rows, 500_000):
            pl.select(row=pl.int_range(start, min(rows, start + 500_000))).select(
                customer="c" + customer,
                time=pl.from_epoch(1_700_000_000 + draw(2, 365 * 86_400)).dt.strftime("%Y-%m-%d %H:%M:%S"),
                action="action_" + draw(3, 200).cast(pl.String),
                amount=draw(4, 100_000) / 100,
                device_id="d" + customer,
            ).write_csv(log, include_header=start == 0)


def convert_only(work: Path) -> int:
    """The least that any import must do: no checks, no ids, no report."""
    pl.scan_csv(work / "log.csv", try_parse_dates=True).sink_parquet(work / "plain.parquet")
    return pl.scan_parquet(work / "plain.parquet").select(pl.len()).collect().item()


def import_log(work: Path) -> int:
    with (work / "report.txt").open("w") as report, redirect_stdout(report):
        import_.run(work / "mapping.toml", out=work / "history", overwrite=True)
    return pl.scan_parquet(work / "history" / "activity.parquet").select(pl.len()).collect().item()


def scan_history(work: Path) -> int:
    return History.open(work / "history").scan("activity").select(pl.col("number:amount").count()).collect().item()


def slice_history(work: Path) -> int:
    return sum(len(piece.messages["activity"]) for piece in slices(History.open(work / "history")))


def measure(step: Callable[[Path], int], work: Path) -> tuple[int, float, float]:
    started = time.perf_counter()
    rows = step(work)
    return rows, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(*, rows: int = 10_000_000, work: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (work or Path(scratch)) / f"importing-{rows}"
        if not (folder / "mapping.toml").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_log(folder / "log.csv", rows)
            (folder / "mapping.toml").write_text(MAPPING)
        print(f"{rows:,} rows\n{'step':<36}{'seconds':>9}{'rows/s':>12}{'peak MB':>9}")
        steps = {
            "Polars, CSV to Parquet only": convert_only,
            "lendstream import, with its report": import_log,
            "open and scan the history": scan_history,
            "open and slice it for a replay": slice_history,
        }
        for name, step in steps.items():
            # A process each, so that the peak is the step's own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found, seconds, peak_mb = pool.submit(measure, step, folder).result()
            assert found == rows, f"{name}: expected {rows:,} rows, found {found:,}"
            print(f"{name:<36}{seconds:>9.1f}{rows / seconds:>12,.0f}{peak_mb:>9,.0f}", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
