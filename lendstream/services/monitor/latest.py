"""What has just happened: the latest scores with their latency and input issues, interventions and applicants."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import polars as pl

from lendstream.services.monitor.database import MonitorStore
from lendstream.services.monitor.erased import Erasure, add_totals
from lendstream.services.monitor.windows import SCORES, erased_in_window, latest_rows, latest_scores

_BARS = 25
_FIELDS_SHOWN = 100
_LATENCY_ROWS = 1000
_INTERVENTIONS_SHOWN = 50
_APPLICANTS_SHOWN = 6
_APPLICANTS_LOOKED_AT = 100


@dataclass(frozen=True)
class Histogram:
    name: str
    # The bars divide 0 to `top` evenly. The last one also holds the few scores above.
    top: float
    counts: list[int]
    mean: float


@dataclass(frozen=True)
class Latency:
    """From an application's Kafka timestamp to its score's."""

    median_ms: float
    p99_ms: float
    rows: int


@dataclass(frozen=True)
class FieldIssues:
    """How many of the latest applications have an input issue on one field, in their standing revision."""

    field: str
    applications: int
    share: float
    commonest_problem: str
    # The latest of those people, to look at.
    applicant_id: str


def input_issues(store: MonitorStore) -> list[FieldIssues]:
    """The field with the most comes first."""
    scores = latest_rows(store, "credit_scores", "input_issues", str)
    problems: defaultdict[str, Counter[str]] = defaultdict(Counter)
    latest_person = {}
    for person, issues in scores.select("applicant_id", "input_issues").iter_rows():
        for issue in msgspec.json.decode(issues):
            problems[issue["field"]][issue["problem"]] += 1
            latest_person[issue["field"]] = person
    # The null field stands for an application.
    erased = Counter(erased_in_window(store, "input issues", {"field": str}, "credit_scores", scores["time"])["field"])
    counts = {field: problems[field].total() + erased[field] for field in problems}
    return [
        FieldIssues(
            field,
            applications=counts[field],
            share=counts[field] / (len(scores) + erased[None]),
            commonest_problem=max(problems[field], key=problems[field].__getitem__),
            applicant_id=store.value("SELECT applicant_id FROM people WHERE person = ?", latest_person[field]),
        )
        for field in sorted(problems, key=lambda field: (-counts[field], field))[:_FIELDS_SHOWN]
    ]


def count_erased(store: MonitorStore, erasure: Erasure) -> None:
    """Only the fields' names are kept, since a problem may quote a value."""
    scores = latest_rows(store, "credit_scores", "input_issues", str, rows=erasure.rows)
    fields = [
        (time_ms, field)
        for time_ms, issues in scores.select("time", "input_issues").iter_rows()
        for field in (None, *(issue["field"] for issue in msgspec.json.decode(issues)))
    ]
    add_totals(store, "input issues", pl.DataFrame(fields, {"time": int, "field": str}, orient="row"))


def score_histograms(store: MonitorStore, version: str) -> list[Histogram]:
    found = []
    for name in SCORES:
        _, scores = latest_scores(store, name, version)
        if len(scores):
            top = next(top for top in (0.05, 0.1, 0.25, 0.5, 1.0) if np.quantile(scores, 0.99) <= top)
            counts, _ = np.histogram(np.minimum(scores, top), _BARS, (0, top))
            found.append(Histogram(name, top, counts.tolist(), float(scores.mean())))
    return found


def score_latency(store: MonitorStore) -> Latency | None:
    waits_ms = store.table(
        {"wait_ms": int},
        "(SELECT max(0, score.arrived_ms - applications.arrived_ms) AS wait_ms "
        f"FROM (SELECT * FROM credit_scores ORDER BY time DESC LIMIT {_LATENCY_ROWS}) AS score "
        "JOIN applications USING (person, application_id, time))",
    )["wait_ms"].to_numpy()
    if not len(waits_ms):
        return None
    return Latency(float(np.median(waits_ms)), float(np.quantile(waits_ms, 0.99)), len(waits_ms))


def latest_interventions(store: MonitorStore) -> list[dict[str, Any]]:
    columns = {"time": int} | dict.fromkeys(
        ("id", "applicant_id", "application_id", "rule", "channel", "status", "reason"), str
    )
    columns |= {"delivery": str, "delivery_reason": str}
    source = f"interventions JOIN people USING (person) ORDER BY time DESC, id LIMIT {_INTERVENTIONS_SHOWN}"
    return store.table(columns, source).to_dicts()


def applicants_to_show(store: MonitorStore) -> list[str]:
    """Of those scored last, the ones with the most to see."""
    has = "EXISTS (SELECT 1 FROM {} WHERE person = people.person) DESC".format
    latest = f"ORDER BY time DESC LIMIT {_APPLICANTS_LOOKED_AT}"
    source = (
        f"people WHERE person IN (SELECT * FROM (SELECT person FROM credit_scores {latest}) "
        f"UNION SELECT * FROM (SELECT person FROM dropoff_scores WHERE picked {latest})) "
        f"ORDER BY {has('credit_scores')}, {has('dropoff_scores')}, {has('interventions')}, last_ms DESC "
        f"LIMIT {_APPLICANTS_SHOWN}"
    )
    return store.table({"applicant_id": str}, source)["applicant_id"].to_list()
