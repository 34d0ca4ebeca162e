"""The simulator's events, in the orders that the runs need. None of them was used to train the bundle."""

from pathlib import Path

import numpy as np
import polars as pl

from lendstream.events.topics import ACTIVITY, APPLICATIONS, INPUT_TOPICS
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.simulator.lender import simulate
from lendstream.times import now_ms

EVENTS_PER_APPLICANT = 100
MEMBER = "member-%07d"


def simulated(work: Path, applicants: int, seed: int = 101) -> pl.DataFrame:
    path = work / f"traffic-{applicants}.parquet"
    if not path.exists():
        simulate(applicants, seed, work / "traffic", overwrite=True)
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


def among(events: pl.DataFrame, population: int) -> pl.DataFrame:
    """Moves crowded events onto a population: each applicant onto a member, but each account action onto any."""
    is_account = (pl.col("topic") == ACTIVITY) & ~pl.concat_str("head", "tail").str.contains('"application_id":"')
    anyone = pl.Series(np.random.default_rng(0).integers(population, size=len(events)))
    own = (pl.col("applicant_id").rank("dense") - 1) * (population // events["applicant_id"].n_unique())
    return renamed(events, pl.when(is_account).then(anyone).otherwise(own))


def renamed(events: pl.DataFrame, number: pl.Expr) -> pl.DataFrame:
    """Gives each crowded event to the member of that number."""
    members = events.select(number).to_series()
    field = pl.format('"applicant_id":"{}"', pl.col("applicant_id"))
    return events.with_columns(applicant_id=pl.Series([MEMBER % member for member in members])).with_columns(
        pl.col(half).str.replace(r'"applicant_id":"[^"]*"', field) for half in ("head", "tail")
    )


def applications_alone(events: pl.DataFrame, count: int) -> pl.DataFrame:
    """That many crowded applications, each from a new applicant. Their fields, and so their devices, recur."""
    drawn = events.filter(topic=APPLICATIONS).sample(count, with_replacement=True, seed=0)
    return renamed(drawn, pl.int_range(pl.len()))


def flood(count: int) -> pl.DataFrame:
    """A bot's clicks, as crowded events."""
    head = pl.format('{{"event_id":"click-{}","applicant_id":"bot","action":"login","time":', pl.int_range(count))
    return pl.select(topic=pl.lit(ACTIVITY), applicant_id=pl.lit("bot"), head=head, tail=pl.lit("}"))
