"""Compares a challenger's shadow scores with the serving bundle's, application by application."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from lendstream._util.terminal import text_table
from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.events.topics import APPLICATIONS, CREDIT_SCORES, SHADOW_SCORES
from lendstream.events.values import fold
from lendstream.history.labels import credit_labels, standing_applications
from lendstream.history.outputs import standing_scores
from lendstream.history.reader import History
from lendstream.history.typed_columns import columns_of, read_column
from lendstream.models.credit.benchmark import read_benchmark
from lendstream.stats import Estimate, auc, auc_estimate

# With fewer of either outcome, the interval's normal approximation is too rough to act on.
_LEAST_OF_EACH = 10
_APPLICATION = ["applicant_id", "application_id"]
_KEY = [*_APPLICATION, "revision"]


@dataclass(frozen=True)
class TargetComparison:
    """The AUCs are null while too few labels are known."""

    target: str
    labelled: int
    positives: int
    serving_auc: float | None = None
    challenger_auc: float | None = None
    gain: Estimate | None = None


@dataclass(frozen=True)
class Comparison:
    """A challenger against a serving bundle, or a bundle against the benchmark, on applications that both scored."""

    serving: str
    challenger: str
    applications: int
    # Those that the challenger scored on windows that had not yet filled, where the serving bundle's had.
    incomplete: int
    mean_p_default: tuple[float | None, float | None]
    # Each pair of decisions that differ, the serving bundle's first, with its count.
    swaps: list[tuple[str, str, int]]
    targets: list[TargetComparison]


def compare_shadows(history: History, settings: LabelSettings, benchmark: str | None = None) -> Iterator[Comparison]:
    """One for each pair of bundles. An application counts once, by the revision that stood when it was decided.

    `benchmark` is the field that holds the lender's present score. With it, no challenger is needed.
    """
    found = credit_labels(history, settings)
    labels = found.table.lazy()
    if benchmark is not None:
        names = [name for name in history.attributes(APPLICATIONS) if fold(name) == fold(benchmark)]
        if not names:
            raise UserError(
                f"`credit.benchmark` names {benchmark!r}, but no application of the history has that field."
            )
        sent = columns_of(standing_applications(history, names).collect(), names[0])
        labels = labels.with_columns(benchmark=read_column(sent, "number").values)
    served, shadowed = (
        history.outputs(topic).select(
            *_KEY, "time", "bundle", "p_default", "decision", "targets", "incomplete_features"
        )
        for topic in (CREDIT_SCORES, SHADOW_SCORES)
    )
    # An application that the history lacks has no label, but its decisions can still be compared.
    known = pl.concat([labels.select(*_APPLICATION, "time"), served.group_by(_APPLICATION).agg(pl.max("time"))])
    standing = (
        standing_scores(served, known.unique(_APPLICATION, keep="first"))
        .join(labels.drop("time"), on=_APPLICATION, how="left")
        .sort("time", "application_id")
        .collect()
    )
    paired = standing.join(shadowed.unique([*_KEY, "time"]).collect(), on=[*_KEY, "time"], maintain_order="left")
    if paired.is_empty() and (benchmark is None or standing.is_empty()):
        raise UserError("the history has no shadow scores. Start a challenger with `lendstream shadow`, and record.")
    defaults = [target for target in found.meanings if target.startswith("mob")]
    for (serving,), scores in standing.group_by("bundle", maintain_order=True) if benchmark else ():
        yield _against_benchmark(str(serving), str(benchmark), scores, defaults)
    for (serving, challenger), pairs in paired.group_by("bundle", "bundle_right", maintain_order=True):
        swapped = pairs.filter(pl.col("decision") != pl.col("decision_right")).group_by("decision", "decision_right")
        yield Comparison(
            str(serving),
            str(challenger),
            len(pairs),
            len(pairs.filter(pl.col("incomplete_features") == "[]", pl.col("incomplete_features_right") != "[]")),
            pairs.select(pl.mean("p_default", "p_default_right")).row(0),
            sorted(swapped.len().rows()),
            [
                _compare_target(pairs, target, _risk("targets", target), _risk("targets_right", target))
                for target in found.meanings
            ],
        )
        if benchmark is not None:
            shadows = pairs.with_columns(p_default="p_default_right", targets="targets_right")
            yield _against_benchmark(str(challenger), benchmark, shadows, defaults)


def _against_benchmark(bundle: str, name: str, scores: pl.DataFrame, targets: list[str]) -> Comparison:
    """The lender's present score takes the serving bundle's place, and the bundle is the challenger."""
    present = read_benchmark(name, [scores["benchmark"]], scores["p_default"].to_numpy().astype(np.float64))
    scores = scores.with_columns(benchmark=pl.Series(present.risk, nan_to_null=True)).drop_nulls("benchmark")
    compared = [_compare_target(scores, target, pl.col("benchmark"), _risk("targets", target)) for target in targets]
    return Comparison(name, bundle, len(scores), 0, (None, scores.select(pl.mean("p_default")).item()), [], compared)


def _risk(column: str, target: str) -> pl.Expr:
    return pl.col(column).str.json_path_match(f"$.{target}").cast(pl.Float64)


def _compare_target(pairs: pl.DataFrame, target: str, *risks: pl.Expr) -> TargetComparison:
    """`risks` are the serving bundle's and the challenger's."""
    labels, serving, challenger = (column.to_numpy() for column in pairs.select(target, *risks).drop_nulls())
    positives = int(labels.sum())
    if min(positives, len(labels) - positives) < _LEAST_OF_EACH:
        return TargetComparison(target, len(labels), positives)
    gain = auc_estimate(labels, challenger, less=serving)
    return TargetComparison(target, len(labels), positives, auc(labels, serving), auc(labels, challenger), gain)


def describe_comparison(comparison: Comparison) -> str:
    rows = []
    for each in comparison.targets:
        figures = ["", "", "", "not enough mature labels"]
        if gain := each.gain:
            verdict = "better" if gain.low > 0 else "worse" if gain.high < 0 else "no clear difference"
            interval = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
            figures = [f"{each.serving_auc:.3f}", f"{each.challenger_auc:.3f}", interval, verdict]
        rows.append([each.target, f"{each.labelled:,}", f"{each.positives:,}", *figures])
    title = (
        f"Challenger {comparison.challenger} against {comparison.serving}, on {comparison.applications:,} applications"
    )
    headers = (
        "target",
        "labelled",
        "positive",
        "serving AUC",
        "challenger AUC",
        "gain (95% interval)",
        "the challenger is",
    )
    means = " and ".join("none" if mean is None else f"{mean:.1%}" for mean in comparison.mean_p_default)
    lines = [text_table(title, headers, rows), f"Mean p_default, serving and challenger: {means}."]
    lines += [f"{count:,} would go from {before} to {after}." for before, after, count in comparison.swaps]
    if comparison.incomplete:
        lines.append(f"The challenger scored {comparison.incomplete:,} on windows that had not yet filled.")
    lines.append("Defaults are known only for loans that were made, so neither AUC covers the rejects.")
    return "\n".join(lines)
