"""How the report writes estimates and dates."""

from lendstream.reports import tables
from lendstream.stats import Estimate
from lendstream.times import format_time


def ranged(estimate: Estimate) -> str:
    return tables.with_interval(*map(tables.number, estimate))


def ranged_percent(estimate: Estimate) -> str:
    return tables.with_interval(*map(tables.percent, estimate))


def day(time_ms: int) -> str:
    return format_time(time_ms)[:10]
