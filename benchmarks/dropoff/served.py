"""Trains the model as `lendstream train` does, and scores test journeys as a worker does."""

import tempfile
from pathlib import Path

import numpy as np

from lendstream.config import Config
from lendstream.events.decoding import Event
from lendstream.history.columns import attribute_column, attributes_among
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.dropoff_training import train_on


def trained_scorer(examples, seed):
    with tempfile.TemporaryDirectory() as folder:
        train_on(examples, Config(), Path(folder), seed)
        return DropoffScorer.load(Path(folder))


def events_of(steps):
    names = {attribute_column(kind, name): name for kind, name in attributes_among(steps.columns)}
    return [
        Event(
            row["time"],
            "",
            row["applicant_id"],
            {name: row[column] for column, name in names.items() if row[column] is not None},
            action=row["action"],
        )
        for row in steps.iter_rows(named=True)
    ]


def served_scores(scorer, steps):
    journeys = steps["journey"].rle_id().to_list()
    return np.array(scorer.score([b""] * (journeys[-1] + 1), journeys, events_of(steps))[1])
