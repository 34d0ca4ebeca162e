"""The true risks and outcomes behind a simulated history. They are kept beside it, where no model reads them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import tomli_w

from lendstream.errors import check_format
from lendstream.history.labels import TARGETS
from lendstream.simulator.lender.accounts import DRIVERS
from lendstream.simulator.lender.attempts import Period
from lendstream.simulator.lender.form import NUDGE_PUTS_OFF, NUDGE_WINS_BACK
from lendstream.times import to_datetime, to_ms

FORMAT = 1


@dataclass(frozen=True)
class Truth:
    applications: pl.DataFrame
    journeys: pl.DataFrame
    policy_change_ms: int | None


def truth_folder(history: Path) -> Path:
    history = history.resolve()
    return history.with_name(f"{history.name}.truth")


def read_truth(history: Path) -> Truth:
    """The truth behind the simulated history at this path."""
    folder = truth_folder(history)
    facts = tomllib.loads((folder / "truth.toml").read_text(encoding="utf-8"))
    check_format(folder, facts["format"], FORMAT)
    return Truth(
        pl.read_parquet(folder / "applications.parquet"),
        pl.read_parquet(folder / "journeys.parquet"),
        to_ms(facts["policy_change"]) if "policy_change" in facts else None,
    )


def truth_tables(attempts: pl.DataFrame, end_ms: int) -> dict[str, pl.DataFrame]:
    known = "application_id", "applicant_id", "ring"
    applications = attempts.filter("completes", pl.col("end_ms") < end_ms).select(
        *known,
        pl.col("end_ms").alias("time"),
        *TARGETS,
        *(f"p_{target}" for target in TARGETS),
        *DRIVERS,
        *("decided_ms", "drawn_ms", "overdue_period", "term_months"),
    )
    journeys = attempts.filter(pl.col("channel") == "direct", pl.col("start_ms") < end_ms)
    return {
        "applications": applications,
        "journeys": journeys.select(
            *known, pl.col("start_ms").alias("time"), "end_ms", "completes", "completes_if_nudged"
        ),
    }


def write_facts(folder: Path, period: Period) -> None:
    facts: dict[str, object] = {"format": FORMAT, "nudge_wins_back": NUDGE_WINS_BACK, "nudge_puts_off": NUDGE_PUTS_OFF}
    if period.policy_change_ms is not None:
        facts["policy_change"] = to_datetime(period.policy_change_ms)
    (folder / "truth.toml").write_text(tomli_w.dumps(facts), encoding="utf-8")
    drivers = {name: driver.model_dump(exclude_defaults=True) for name, driver in DRIVERS.items()}
    (folder / "drivers.toml").write_text(tomli_w.dumps({"features": drivers}), encoding="utf-8")
