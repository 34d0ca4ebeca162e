"""The lift report, for people to read."""

from collections.abc import Iterator

from lendstream._util.terminal import text_table
from lendstream.analysis.lift import GoalLift, LiftReport
from lendstream.analysis.lift.estimate import Comparison
from lendstream.reports.tables import MISSING, percent

_TITLES = {"completion": "Completion of applications", "draw": "Drawing of approved loans"}
_EARLY = "\nThe interval excludes 0, but so early a verdict takes p < 0.001: repeated looks find chance effects."
_HEADERS = "people", "contact arm", "rate", "holdout", "rate", "lift, points", "95% interval"


def describe_lift(report: LiftReport) -> str:
    parts = [part for goal, lift in report.goals.items() for part in _describe_goal(goal, lift, report.smallest_lift)]
    return "\n\n".join([*parts, *report.notes])


def _describe_goal(goal: str, lift: GoalLift, smallest_lift: float) -> Iterator[str]:
    groups = {"all assigned": lift.assigned}
    if lift.past_gate:
        groups["past the gate"] = lift.past_gate
    if len(lift.by_first_rule) > 1:
        groups |= {f"first rule {rule}": comparison for rule, comparison in lift.by_first_rule.items()}
    yield text_table(_TITLES[goal], _HEADERS, [_row(name, comparison) for name, comparison in groups.items()])
    sentences = [_verdict(goal, lift.assigned, smallest_lift)]
    if lift.too_recent:
        sentences.append(f"{lift.too_recent:,} people are left out, as it is too early to tell how they fare.")
    if lift.unmatched:
        sentences.append(f"{lift.unmatched:,} people are left out, as their policy has nobody in the other arm.")
    yield "\n".join(sentences)


def _row(name: str, row: Comparison) -> list[str]:
    return [
        name,
        f"{row.contact_people:,}",
        percent(row.contact_rate, 2),
        f"{row.holdout_people:,}",
        percent(row.holdout_rate, 2),
        _points(row.lift),
        MISSING if row.lift is None else f"{_points(row.low)} to {_points(row.high)}",
    ]


def _verdict(goal: str, result: Comparison, smallest_lift: float) -> str:
    people, wanted = result.contact_people + result.holdout_people, f"{100 * smallest_lift:g} points"
    if result.verdict == "not enough data":
        hinted = result.low is not None and result.high is not None and not result.low <= 0 <= result.high
        return (
            f"Verdict: not enough data. About {result.people_needed:,} people are needed "
            f"to see a lift of {wanted}; there are {people:,}."
        ) + (_EARLY if hinted else "")
    if result.verdict == "no clear effect":
        return f"Verdict: no clear effect, although {people:,} people would usually show a lift of {wanted}."
    return f"Verdict: contact {result.verdict} the {goal} rate, by {_points(result.lift).lstrip('+-')} points."


def _points(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:+.2f}"
