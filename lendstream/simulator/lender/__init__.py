"""A seeded, synthetic lender. benchmarks/README.md describes its world."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import progress
from lendstream.errors import UserError
from lendstream.events import topics
from lendstream.history.writer import write_history
from lendstream.simulator.lender import events
from lendstream.simulator.lender.accounts import draw_account_activity, recent_behaviour
from lendstream.simulator.lender.attempts import Period, draw_attempts
from lendstream.simulator.lender.form import walk_form
from lendstream.simulator.lender.loans import draw_fates
from lendstream.simulator.lender.people import draw_people
from lendstream.simulator.lender.sorted_tables import SortedTables
from lendstream.simulator.lender.truth import truth_folder, truth_tables, write_facts
from lendstream.times import format_time, now_ms

DEFAULT_DAYS = 730
# 2025-12-31T00:00:00Z. Fixed, so that a seed gives the same history on any day.
DEFAULT_END_MS = 1_767_139_200_000
MAX_APPLICANTS = 10_000_000
MAX_DAYS = 7300
# People are made and written this many at a time, which bounds memory. Changing it changes every seed's history.
_CHUNK = 5000

Tables = dict[str, pl.DataFrame]


def simulate(
    applicants: int,
    seed: int,
    out: Path,
    *,
    days: int = DEFAULT_DAYS,
    end_ms: int = DEFAULT_END_MS,
    steady: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes a history to `out`, and its truth to `<out>.truth`. With `steady`, the approval policy never changes."""
    _check(applicants, seed, days, end_ms)
    period = Period(days, end_ms, steady)
    with (
        atomic_write(out, overwrite=overwrite) as history_draft,
        atomic_write(truth_folder(out), overwrite=overwrite) as truth_draft,
        tempfile.TemporaryDirectory(dir=history_draft.parent) as scratch,
        progress("Simulating", 2 * applicants) as advance,  # The second half is sorting and writing.
    ):
        history_parts, truth_parts = SortedTables(Path(scratch, "history")), SortedTables(Path(scratch, "truth"))
        for first in range(0, applicants, _CHUNK):
            count = min(_CHUNK, applicants - first)
            history, truth = _simulate_chunk(seed, first, count, period)
            history_parts.add(history)
            truth_parts.add(truth)
            advance(count)
        write_history(history_draft, history_parts.in_time_order(), end_ms, whole_from_start=True)
        truth_draft.mkdir()
        for name, table in truth_parts.in_time_order().items():
            table.sink_parquet(truth_draft / f"{name}.parquet")
        write_facts(truth_draft, period)


def _check(applicants: int, seed: int, days: int, end_ms: int) -> None:
    limits = ("applicants", applicants, 1, MAX_APPLICANTS), ("seed", seed, 0, 2**64 - 1), ("days", days, 1, MAX_DAYS)
    for name, value, least, most in limits:
        if not least <= value <= most:
            raise UserError(f"--{name}: expected a number from {least} to {most:,}, found {value}.")
    if not 0 <= end_ms <= now_ms():
        raise UserError(f"--end: expected a time from 1970 until now, found {format_time(end_ms)}.")


def _simulate_chunk(seed: int, first: int, count: int, period: Period) -> tuple[Tables, Tables]:
    rng = np.random.default_rng([first, seed])
    attempts = draw_attempts(rng, draw_people(rng, first, count), period)
    steps, endings = walk_form(rng, attempts)
    attempts |= endings
    account = draw_account_activity(rng, attempts)
    attempts |= recent_behaviour(attempts, account)
    attempts |= draw_fates(rng, attempts, period)
    table = events.attempt_table(attempts, seed)
    history = {
        topics.ACTIVITY: events.activity_events(table, steps, account),
        topics.APPLICATIONS: events.application_events(rng, table.filter("completes")),
        topics.OUTCOMES: events.outcome_events(table),
        topics.APPLICANTS: events.applicant_events(rng, table),
    }
    logged = {
        topic: events.logged(rows, f"e{seed}-{first // _CHUNK}-{number}-", period.end_ms)
        for number, (topic, rows) in enumerate(history.items())
    }
    return logged, truth_tables(table, period.end_ms)
