"""Shows a few of the demo's outputs as a person would want to read them."""

from collections import Counter
from collections.abc import Iterable, Sequence

from lendstream._util.terminal import text_table
from lendstream.events import CreditScore, DropoffScore, Intervention


def _percent(probability: float | None) -> str:
    return "-" if probability is None else f"{probability:.1%}"


def credit_line(score: CreditScore) -> str:
    return (
        f"{score.application_id}: {score.decision}. Approval {_percent(score.p_approve)}, "
        f"draw {_percent(score.p_draw)}, default {_percent(score.p_default)}."
    )


def credit_examples(scores: Sequence[CreditScore]) -> str:
    decisions = Counter(score.decision for score in scores)
    lines = [f"Credit scores: {len(scores):,} ({', '.join(f'{count:,} {name}' for name, count in decisions.items())})"]
    for score in {score.decision: score for score in scores}.values():
        lines.append(f"  {credit_line(score)}")
        lines += [f"    {rank}. {reason.text}" for rank, reason in enumerate(score.reasons, 1)]
    return "\n".join(lines)


def journey_example(scores: Sequence[DropoffScore]) -> str:
    if not scores:
        return "Drop-off scores: none"
    riskiest = max(scores, key=lambda score: score.p_dropoff * (score.step >= 10)).application_id
    steps = [score for score in scores if score.application_id == riskiest]
    rows = [
        (str(score.step), score.action, "#" * round(score.p_dropoff * 30), _percent(score.p_dropoff))
        for score in steps[:: -(len(steps) // 8 or 1)][::-1]
    ]
    title = f"Drop-off scores: {len(scores):,}. The riskiest journey, {riskiest}:"
    return text_table(title, ("step", "action", "", "risk"), rows, text_columns=3)


def intervention_summary(interventions: Iterable[Intervention]) -> str:
    counts: Counter[tuple[str, str, str]] = Counter()
    examples: dict[tuple[str, str, str], str] = {}
    for each in interventions:
        kind = each.rule, each.status, each.reason if each.status == "suppressed" else ""
        counts[kind] += 1
        examples[kind] = each.reason
    rows = [(*kind[:2], examples[kind], f"{count:,}") for kind, count in sorted(counts.items())]
    title = f"Interventions: {counts.total():,}. All are marked as replayed, so none would be delivered."
    return text_table(title, ("rule", "status", "latest reason", "count"), rows, text_columns=3)
