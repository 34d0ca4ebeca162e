"""The journeys of a history that the drop-off model can learn from, and their labels."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from lendstream.config.labels import LabelSettings
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.events.topics import ACTIVITY
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.history.journeys import journey_steps
from lendstream.history.reader import History
from lendstream.history.typed_columns import columns_of, read_column
from lendstream.models.attributes import names_to_read
from lendstream.times import NEVER, format_duration

# More would take memory, but training would not get to read them.
_MOST_JOURNEYS, _MOST_WHOLE_JOURNEYS = 200_000, 30_000
_FEWEST_HELD_OUT = 30
_OF_THE_JOURNEY = "dropped", "contacted", "held_out", "contacted_at", "ended_at"


@dataclass(frozen=True)
class Examples:
    """The labelled journeys, and their steps."""

    journeys: pl.DataFrame
    """In order of `journey`: `applicant_id`, `dropped`, `label`, `length`, `duration_ms` and `last_action`.

    `label` is the chance of having dropped off with no contact.
    """
    steps: pl.DataFrame
    """Those journeys' first rows of `journey_steps`, with their `label`, and with one column for each attribute."""
    actions: pl.DataFrame
    """Every action of the latest journeys: `journey`, `step`, `action`, `time`, and the silence after it.

    That lasted `silent_ms`, and `gone` is the chance that with no contact it would never have ended.
    """
    notes: list[str]


def read_examples(history: History, settings: LabelSettings, named: Iterable[str] = ()) -> Examples:
    """Reads and labels the journeys. The `named` attributes are read however rare they are."""
    names = names_to_read(history, ACTIVITY, named)
    steps = journey_steps(history, settings, names).drop("event_id", "application_id").collect()
    steps = _in_usual_spellings(steps, names)
    journey = pl.col("journey")
    firsts = steps.filter(pl.col("step") == 1)
    journeys = (
        steps.select("journey", "applicant_id", "dropped", "contacted", "held_out", "step", "action", "time")
        .filter(journey.ne_missing(journey.shift(-1)))
        .with_columns(duration_ms=pl.col("time") - firsts["time"])
        .rename({"step": "length", "action": "last_action"})
        .drop_nulls("dropped")
    )
    notes = []
    if still_open := len(firsts) - len(journeys):
        horizon = format_duration(settings.dropoff_horizon_ms)
        notes.append(
            f"Left out {still_open:,} journeys that are neither submitted, abandoned nor silent for {horizon}."
        )
    if len(journeys) > _MOST_JOURNEYS:
        notes.append(f"The drop-off model reads the latest {_MOST_JOURNEYS:,} of {len(journeys):,} journeys.")
        journeys = journeys.tail(_MOST_JOURNEYS)
    labels, contact_notes = uncontacted_labels(journeys)
    journeys = journeys.with_columns(label=labels)
    actions = _with_silences(steps, journeys.tail(_MOST_WHOLE_JOURNEYS))
    steps = steps.filter(pl.col("step") <= MAX_JOURNEY_STEPS).drop(_OF_THE_JOURNEY)
    steps = steps.join(journeys.select("journey", "label"), on="journey", maintain_order="left")
    return Examples(journeys, steps, actions, notes + contact_notes)


def _with_silences(steps: pl.DataFrame, journeys: pl.DataFrame) -> pl.DataFrame:
    time, is_last = pl.col("time"), pl.col("step") == pl.col("length")
    until = pl.when(~is_last).then(time.shift(-1)).when(pl.col("ended_at") >= time).then("ended_at").otherwise(NEVER)
    # What a contact won is put down to the silence that it was sent in.
    was_contacted = pl.col("contacted_at").is_between(time, until, "left") & ~pl.col("dropped")
    return (
        steps.select("journey", "step", "action", "time", *_OF_THE_JOURNEY)
        .join(journeys.select("journey", "length", "label"), on="journey", maintain_order="left")
        .select(
            *("journey", "step", "action", "time"),
            silent_ms=until - time,
            gone=pl.when((is_last & pl.col("dropped")) | was_contacted).then("label").otherwise(0.0),
        )
    )


def _in_usual_spellings(steps: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Gives each attribute one kind, and each action and category one spelling."""
    attributes = {name: read_column(columns_of(steps, name)) for name in names}
    return steps.drop(attribute_column(*key) for key in attributes_among(steps.columns)).with_columns(
        *(column.values.rename(attribute_column(column.kind, name)) for name, column in attributes.items()),
        # An action called "null" is still an action.
        action=read_column([steps["action"]], "text").values.fill_null(steps["action"]),
    )


def uncontacted_labels(journeys: pl.DataFrame) -> tuple[pl.Series, list[str]]:
    """Each journey's chance of having dropped off with no contact, and a note on any correction.

    Taking contacted journeys as they ended would teach the model that its own warning signs are harmless. Leaving them
    out is worse: the stall rule contacts nearly everyone who leaves, so hardly a dropped journey would remain. Instead,
    the holdout shows how many of the contacted would have left, and the excess over those who did leave is spread over
    the contacted who finished.
    """
    labels = journeys["dropped"].cast(pl.Float64)
    contacted, held_out = labels.filter(journeys["contacted"]), labels.filter(journeys["held_out"])
    finished = len(contacted) - contacted.sum()
    if not finished:
        return labels, []
    if len(held_out) < _FEWEST_HELD_OUT:
        return labels, [
            f"{len(contacted):,} journeys were contacted, but only {len(held_out):,} were held out and it takes "
            f"{_FEWEST_HELD_OUT} to tell what contacts changed. They count as they ended, so drop-off is understated "
            "by whatever the contacts won. Keep `policy.holdout` above zero."
        ]
    alone, helped = held_out.to_numpy().mean(), contacted.to_numpy().mean()
    won = max(float(alone - helped), 0) * len(contacted) / float(finished)
    note = (
        f"{helped:.1%} of {len(contacted):,} contacted journeys dropped off, against {alone:.1%} of {len(held_out):,} "
        f"held out. Each contacted journey that finished therefore counts as {won:.1%} dropped."
    )
    return labels + won * (journeys["contacted"] & ~journeys["dropped"]).cast(pl.Float64), [note]
