"""Makes a bundle's credit model out of a lender's own, and checks that it scores as the original does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
from scipy.special import expit

from lendstream.config import Config
from lendstream.config.features import FeatureSet
from lendstream.errors import UserError
from lendstream.history.columns import kind_of
from lendstream.models.credit.credit_training import CreditOutcome
from lendstream.models.credit.description import DEFAULT, DESCRIPTION, SCORE_NAMES, stages_of
from lendstream.models.credit.encoder_fitting import normal_scores
from lendstream.models.credit.encoding_kernels import Doubles, Floats
from lendstream.models.credit.input_encoder import Encoder, Input, split_column
from lendstream.models.credit.input_selection import profile_of, usable_inputs
from lendstream.models.credit.reasons import describe
from lendstream.models.credit.training_set import TrainingSet
from lendstream.models.frames import table_column
from lendstream.models.graphs import Graph
from lendstream.models.imported.conversion import Converted, convert
from lendstream.models.imported.serving import GRAPH, WIRING, ImportedModel, Wiring
from lendstream.reports import Section, bullets, tables, warning

Result = TypeVar("Result")

_MOST_CHECKED_ROWS = 50_000
# The graph works in 32 bits, so a value that lies right on a tree's threshold can fall on its other side.
_TOLERANCE, _TOLERATED_SHARE = 1e-4, 0.001
_UNTESTED = (
    "This report has no AUC, since Lendstream cannot know which loans the model was fitted on. To measure it on later "
    "applications, use `lendstream.evaluate`, `backtest` or `compare`."
)


@dataclass(frozen=True)
class OwnModel:
    """A lender's model of default, fitted on a training table."""

    model: object
    columns: Sequence[str] | None = None
    target: str | None = None
    """The label that it predicts. By default, the longest default label."""


def import_credit(
    own: OwnModel, dataset: TrainingSet, features: FeatureSet, config: Config, folder: Path, seed: int
) -> CreditOutcome:
    """Writes the model into `folder`, in the place of a trained one. Nothing here is random, so `seed` is unused."""
    labels = stages_of(dataset.outcomes.columns)[DEFAULT]
    target = own.target or max(reversed(labels), key=lambda name: dataset.outcomes[name].count() > 0)
    if target not in labels or not len(dataset):
        raise UserError(f"expected a history with applications, and a `target` among {', '.join(labels)}.")
    sources = {
        table_column(*split_column(column), features): column for column in (*dataset.inputs.columns, *dataset.withheld)
    }
    every = dataset.inputs[:: 1 + len(dataset) // _MOST_CHECKED_ROWS]
    # The model may be given the other columns, such as the labels, as long as it drops them.
    unread = pl.Series(dtype=pl.Float64).clear(len(every))
    table = pl.DataFrame(
        dict.fromkeys(dataset.outcomes.columns, unread)
        | {name: every.get_column(column, default=unread) for name, column in sources.items()}
    )
    converted = convert(own.model, table, own.columns)
    inputs = {name: _input(name, sources, dataset, converted) for name in converted.columns}
    # An encoder takes the fields before the features.
    converted = converted.reordered(sorted(inputs, key=lambda name: inputs[name].source != "field"))
    encoder = Encoder([inputs[name] for name in converted.columns])

    folder.mkdir()
    (folder / GRAPH).write_bytes(converted.graph.SerializeToString())
    values = encoder.values_of_table(every)
    model, stand_ins = _wired(converted, encoder, values, folder)
    risks = expit(model(values)[:, 0].astype(np.float64))
    agreement = _checked(
        risks,
        _attempt(
            lambda: converted.original(table), "the model cannot score the training table. Does it lack an imputer?"
        ),
    )
    name, settings = f"imported {converted.library}", config.credit
    description = describe(
        name, {DEFAULT: [target]}, encoder, lambda rows: model(rows)[:, 0], dataset.inputs, features, settings
    )
    (folder / DESCRIPTION).write_text(description.model_dump_json(), encoding="utf-8")

    selection, read = usable_inputs(dataset, settings), {item.column for item in encoder.inputs}
    warnings = [
        f"The model reads {split_column(column)[1]}, which looks like a leak: {evidence}"
        for column, evidence in selection.leaks.items()
        if column in read
    ]
    if settings.risk_rises_with or settings.risk_falls_with:
        warnings.append("`risk_rises_with` and `risk_falls_with` cannot bind an imported model, and were not checked.")
    notes = [f"The credit model is your own {converted.library} model of {target}. {agreement}", *stand_ins, _UNTESTED]
    listed = tables.table(["Input", "Source", "Kind"], [(item.name, item.source, item.kind) for item in encoder.inputs])
    return CreditOutcome(
        trained=True,
        notes=[*notes, *warnings],
        unmonitored=selection.unfit_to_monitor(settings),
        profile=profile_of(dataset, selection, encoder.inputs),
        sections=[Section("Credit model", [*map(warning, warnings), bullets(notes), listed])],
        summary={"model": name, "target": target, "applications": len(dataset)},
        scores={SCORE_NAMES[DEFAULT]: risks},
    )


def _input(name: str, sources: dict[str, str], dataset: TrainingSet, converted: Converted) -> Input:
    if name not in sources:
        raise UserError(f"the model reads {name!r}, which is a label, an id or the time. Fit it again without that.")
    if cause := dataset.withheld.get(sources[name]):
        raise UserError(f"the model reads {name!r}, which is {cause}. Fit it again without that, or change [credit].")
    (source, own_name), column = split_column(sources[name]), dataset.inputs.get_column(sources[name])
    kind, place = kind_of(column.dtype) or "number", converted.columns.index(name)
    takes_text = name in converted.categories or any(
        port.dtype == "object" and place in port.columns for port in converted.ports
    )
    if takes_text != (kind == "text") or not all(isinstance(text, str) for text in converted.categories.get(name, ())):
        raise UserError(
            f"the training table has {name!r} as a {kind}, but the model was fitted on it in another form. Leave the "
            "column's values as they are: a category for XGBoost, or text for an encoder in a pipeline."
        )
    if kind == "number":
        knots, scores = normal_scores(present) if len(present := column.drop_nulls()) else ([0.0], [0.0])
        return Input(source=source, name=own_name, kind=kind, knots=knots, scores=scores, is_raw=True)
    if kind == "flag":
        return Input(source=source, name=own_name, kind=kind, categories=[False, True])
    # A text that the graph does not hold is unknown to it, and may be personal.
    held = converted.graph.SerializeToString()
    texts = converted.categories.get(name) or [
        text for text in column.drop_nulls().unique().sort() if text.encode() in held
    ]
    return Input(source=source, name=own_name, kind=kind, categories=list(texts))


def _wired(converted: Converted, encoder: Encoder, values: Floats, folder: Path) -> tuple[ImportedModel, list[str]]:
    """The model, with stand-ins for the values that it would fail on live; and notes on those."""
    graph = _attempt(lambda: Graph(folder / GRAPH), "ONNX Runtime cannot load the model")
    wiring = Wiring(ports=converted.ports, base_log_odds=converted.base_log_odds)
    bare = ImportedModel(graph, wiring, encoder.inputs)
    # The middle value of each input is one that was seen, also for a category's code.
    known = [
        column[column < len(item.categories)] if item.kind != "number" else column[~np.isnan(column)]
        for column, item in zip(values.T, encoder.inputs, strict=True)
    ]
    typical = np.array([[np.sort(column)[len(column) // 2] if len(column) else 0 for column in known]], np.float32)
    if not np.isfinite(
        _attempt(lambda: bare(np.repeat(typical, 2, axis=0)), "the model cannot score rows of its inputs")
    ).all():
        raise UserError("the model does not give a probability between 0 and 1.")

    def takes(place: int, value: float) -> bool:
        row = typical.copy()
        row[0, place] = value
        try:
            return bool(np.isfinite(_attempt(lambda: bare(row), "")).all())
        except UserError:
            return False

    whole = {place for port in converted.ports if port.dtype in ("int64", "bool") for place in port.columns}
    missing = [place for place in range(len(known)) if place in whole or not takes(place, np.nan)]
    texts = {place: item for place, item in enumerate(encoder.inputs) if item.kind == "text"}
    unknown = [place for place, item in texts.items() if not takes(place, len(item.categories))]
    if_unknown: dict[int, float | None] = {place: None for place in texts if converted.categories}
    if_unknown |= {place: float(typical[0, place]) for place in unknown}
    if_missing = {place: float(typical[0, place]) for place in missing}
    wiring = wiring.model_copy(update={"if_missing": if_missing, "if_unknown": if_unknown})
    (folder / WIRING).write_text(wiring.model_dump_json(), encoding="utf-8")
    notes = [
        f"The model cannot take {what} of {', '.join(converted.columns[place] for place in places)}. "
        "A value that is usual in the training table stands in for one."
        for what, places in (("a missing value", missing), ("an unknown category", unknown))
        if places
    ]
    return ImportedModel(graph, wiring, encoder.inputs), notes


def _attempt(work: Callable[[], Result], failure: str) -> Result:
    """Runs the lender's model, whose errors may be of any type."""
    try:
        return work()
    except Exception as error:
        raise UserError(f"{failure} ({str(error).partition(chr(10))[0]:.300})") from error


def _checked(risks: Doubles, original: Doubles) -> str:
    """Refuses a graph that does not score as the original does. Otherwise says how well they agree."""
    if unscored := int(np.isnan(original).sum()):
        raise UserError(
            f"the model gives no probability for {unscored:,} rows of the training table. If it cannot take nulls, "
            "put an imputer in its pipeline."
        )
    gaps = np.nan_to_num(np.abs(risks - original), nan=1)
    differing = int((gaps > _TOLERANCE).sum())
    finding = f"{differing:,} of {len(gaps):,} rows differ by over {_TOLERANCE:g}, and at most by {gaps.max():.2g}"
    if differing > _TOLERATED_SHARE * len(gaps):
        raise UserError(
            f"the converted model does not give the original's probabilities: {finding}. No bundle was made. "
            "A scaler before trees can cause this, and trees need none."
        )
    return f"It was checked against the original: {finding}."
