"""The simulator's events, in the orders that the runs need. None of them was used to train the bundle."""

from pathlib import Path

import numpy as np
import polars as pl

from lendstream.events.topics import ACTIVITY, INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.simulator.lender import simulate
from lendstream.times import now_ms

EVENTS_PER_APPLICANT = 100


def simulated(work: Path, applicants: int) -> pl.DataFrame:
    path = work / f"traffic-{applicants}.parquet"
    if not path.exists():
        simulate(applicants, 101, work / "traffic", overwrite=True)
        of_history(work / "traffic").write_parquet(path)
    return pl.read_parquet(path)


def of_history(folder: Path) -> pl.DataFrame:
    """Columns topic, applicant_id and message, in the history's own order and with its own times."""
    pieces = (
        piece.messages[topic].select("applicant_id", "time", pl.col("message").cast(pl.String), topic=pl.lit(topic))
        for piece in slices(History.open(folder), rows=500_000)
        for topic in INPUT_TOPICS
    )
    return pl.concat(pieces).sort("time", maintain_order=True).drop("time")


def crowded(events: pl.DataFrame, at_once: int) -> pl.DataFrame:
    """Each applicant's events keep their order, but about `at_once` applicants take turns, as at a large lender.

    The messages' times are cut out, to be stamped when they are sent: `head` + time + `tail`.
    """
    dice = np.random.default_rng(0)
    start = pl.col("applicant_id").hash(0) % len(events)
    share = (pl.int_range(pl.len()).over("applicant_id") + 0.5) / pl.len().over("applicant_id")
    halves = pl.col("message").str.extract_groups(r'^(.*?"time":)(?:"[^"]*"|-?\d+)(.*)$')
    return (
        events.with_columns(turn=start + share * at_once * EVENTS_PER_APPLICANT, tie=dice.random(len(events)))
        .sort("turn", "tie")
        .select("topic", "applicant_id", head=halves.struct[0], tail=halves.struct[1])
    )


def stamped(events: pl.DataFrame, per_second: int = 50_000, ago_ms: int = 600_000) -> pl.DataFrame:
    """Crowded events as a backlog that began `ago_ms` ago."""
    time = (now_ms() - ago_ms + pl.int_range(pl.len(), dtype=pl.Int64) * 1000 // per_second).cast(pl.Datetime("ms"))
    return events.select(
        "topic", "applicant_id", message=pl.concat_str("head", time.dt.strftime('"%FT%T%.3fZ"'), "tail")
    )


def among(events: pl.DataFrame, population: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One event for each of `population` applicants, and the events with all account activity moved onto them."""
    is_account = (pl.col("topic") == ACTIVITY) & ~pl.concat_str("head", "tail").str.contains('"application_id":"')
    member = pl.format("member-{}", pl.col("member"))

    def renamed(table: pl.DataFrame, chosen: pl.Expr) -> pl.DataFrame:
        return table.with_columns(
            pl.when(chosen)
            .then(pl.col(half).str.replace(r'"applicant_id":"[^"]*"', pl.format('"applicant_id":"{}"', member)))
            .otherwise(half)
            .alias(half)
            for half in ("head", "tail")
        ).with_columns(applicant_id=pl.when(chosen).then(member).otherwise("applicant_id"))

    first = pl.DataFrame({"member": range(population)}).select(
        topic=pl.lit(ACTIVITY),
        applicant_id=member,
        head=pl.format('{{"event_id":"first","applicant_id":"{}","action":"login","time":', member),
        tail=pl.lit("}"),
    )
    members = np.random.default_rng(0).integers(population, size=len(events))
    return first, renamed(events.with_columns(member=members), is_account).drop("member")
