"""What staff work from: referrals, journeys at risk, and the search. Each is read from the store on request."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lendstream.config.policy import DropoffRiskRule, Policy, StalledRule
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.services.monitor.database import EVENT_TABLES, LAST_STEP, reading

PAGE_ROWS = 100
_MATCHES_SHOWN = 50


def _exists(table: str, condition: str = "true") -> str:
    """The SQL condition that the table has a row, `other`, on the application of the row `own`."""
    same = "other.person = own.person AND other.application_id = own.application_id"
    return f"EXISTS (SELECT 1 FROM {table} AS other WHERE {same} AND {condition})"


_REFERRALS = f"""
    SELECT applicant_id, application_id, rule, p_default, revision,
        (SELECT min(time) FROM credit_scores WHERE person = own.person AND application_id = own.application_id)
            AS since_ms
    FROM credit_scores AS own JOIN people USING (person)
    WHERE decision = 'refer' AND NOT {_exists("outcomes")}
        AND NOT {_exists("credit_scores", "(other.revision, other.time) > (own.revision, own.time)")}
"""
# `step` is that of the last score. `is_last` is false if there may be later actions that the monitor has not read.
_JOURNEYS_AT_RISK = f"""
    SELECT applicant_id, own.application_id, own.time AS last_ms, step, action, is_scored, is_last, p_dropoff,
        status, channel, delivery, delivery_reason
    FROM (
        SELECT scored.person, applicant_id, scored.application_id, step, p_dropoff,
            coalesce(seen.time, scored.time) AS time, coalesce(seen.action, scored.action) AS action,
            seen.time IS NULL OR (seen.time, seen.action) = (scored.time, scored.action) AS is_scored,
            seen.time IS NOT NULL OR step < {MAX_JOURNEY_STEPS} AS is_last
        FROM (
            SELECT person, applicant_id, application_id, time, step, action, p_dropoff, {LAST_STEP}
            FROM people CROSS JOIN dropoff_scores USING (person) WHERE last_ms >= :from_ms
            GROUP BY person, application_id
        ) AS scored
        LEFT JOIN journeys AS seen
            ON seen.person = scored.person AND seen.application_id = scored.application_id AND seen.time >= scored.time
    ) AS own
    LEFT JOIN interventions AS latest ON latest.person = own.person AND id = (
        SELECT id FROM interventions WHERE person = own.person AND application_id = own.application_id
        ORDER BY time DESC
    )
    WHERE own.time >= :from_ms AND (p_dropoff >= :risk OR own.time <= :stalled_ms)
        AND NOT {_exists("applications")} AND NOT {_exists("credit_scores")} AND NOT {_exists("outcomes")}
"""
_IS_WANTED = "trim({}) = :wanted COLLATE NOCASE".format
_SEARCH = f"""
    SELECT applicant_id, NULL AS application_id FROM people WHERE {_IS_WANTED("applicant_id")}
    UNION SELECT applicant_id, application_id FROM people JOIN (
        {" UNION ALL ".join(f"SELECT person, application_id FROM {table}" for table in EVENT_TABLES)}
    ) USING (person) WHERE {_IS_WANTED("application_id")}
    LIMIT {_MATCHES_SHOWN}
"""


@dataclass(frozen=True)
class Worklist:
    """One page of a list."""

    rows: list[dict[str, Any]]
    total: int
    page_rows: int = PAGE_ROWS


@dataclass(frozen=True)
class AtRisk:
    """A journey is at risk from this `p_dropoff`, or after this silence: where the policy's first rule would fire."""

    risk: float
    silence_ms: int

    @classmethod
    def under(cls, policy: Policy) -> "AtRisk":
        rules = policy.rules.values()
        risks = [rule.fires_from for rule in rules if isinstance(rule, DropoffRiskRule)]
        silences = [rule.silence_ms for rule in rules if isinstance(rule, StalledRule)]
        return cls(min(risks, default=DropoffRiskRule().fires_from), min(silences, default=StalledRule().silence_ms))


def referrals(folder: Path, page: int) -> Worklist:
    """The applications whose standing revision is referred and that have no outcome, oldest first."""
    return _page(folder, _REFERRALS, "since_ms", {}, page)


def journeys_at_risk(folder: Path, at_risk: AtRisk, now_ms: int, within_ms: int, page: int) -> Worklist:
    """Of the journeys that were last active `within_ms` and have not ended, those at risk, riskiest first."""
    limits = {"from_ms": now_ms - within_ms, "risk": at_risk.risk, "stalled_ms": now_ms - at_risk.silence_ms}
    return _page(folder, _JOURNEYS_AT_RISK, "p_dropoff DESC", limits, page)


def search(folder: Path, text: str) -> list[dict[str, Any]]:
    """The applicants and the applications with that id, in any letter case and with any spaces around it."""
    with reading(folder) as database:
        return list(map(dict, database.execute(_SEARCH, {"wanted": text.strip()})))


def _page(folder: Path, query: str, order: str, parameters: Mapping[str, object], page: int) -> Worklist:
    with reading(folder) as database:
        (total,) = database.execute(f"SELECT count(*) FROM ({query})", parameters).fetchone()
        paged = f"SELECT * FROM ({query}) ORDER BY {order}, applicant_id, application_id LIMIT :rows OFFSET :skipped"
        rows = database.execute(paged, {**parameters, "rows": PAGE_ROWS, "skipped": (page - 1) * PAGE_ROWS})
        return Worklist(list(map(dict, rows)), total)
