"""Searching for features, and making a bundle: by training, or from the lender's own model."""

from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Literal

from lendstream.api.arguments import ConfigLike, HistoryLike, PathLike, TimeLike, as_config, as_history, output_folder
from lendstream.errors import UserError
from lendstream.times import SECOND_MS, parse_duration

if TYPE_CHECKING:
    from lendstream.features.search import SearchResult
    from lendstream.models.bundle import Bundle

MOST_FOUND = 200


def search(
    history: HistoryLike,
    config: ConfigLike = None,
    *,
    top: int = 20,
    budget: str | float = "10m",
    evaluations: int = 2000,
    target: str | None = None,
    reward: Literal["gain", "iv"] = "iv",
    seed: int = 0,
    until: TimeLike | None = None,
    stop: Event | None = None,
) -> "SearchResult":
    """Finds up to `top` features that add to the present ones, which are the config's or else the default set.

    The result's `config` has both, ready for `train`. The search is not shown the loans that `train` will test on.
    It ends early when `budget` (seconds, or text such as "90s") runs out, or `stop` is set.

    >>> found = ls.search("history", evaluations=64)
    >>> found.notes[0]
    'The search evaluated ... candidates against mob...'
    >>> found.save("found.toml")
    """
    if not 1 <= top <= MOST_FOUND or evaluations < 1 or reward not in ("gain", "iv"):
        raise UserError(f'expected `top` from 1 to {MOST_FOUND}, at least 1 evaluation, and the reward "gain" or "iv".')
    try:
        seconds = parse_duration(budget) / SECOND_MS if isinstance(budget, str) else budget
    except ValueError as error:
        raise UserError(f"budget: {error}") from None
    events, settings = as_history(history, until), as_config(config)

    from lendstream.models.training import search_before_test

    return search_before_test(
        events,
        settings,
        top=top,
        seed=seed,
        budget=seconds,
        evaluations=evaluations,
        target=target,
        reward=reward,
        stop=stop,
    )


def train(
    history: HistoryLike,
    config: ConfigLike = None,
    *,
    out: PathLike | None = None,
    search: bool = False,
    seed: int = 0,
    until: TimeLike | None = None,
    overwrite: bool = False,
) -> "Bundle":
    """Trains the credit and drop-off models. The bundle is written to `out`, or else is temporary until it is saved.

    With `search`, features are searched for first. With `until`, the history is read as it was known then, which
    leaves the rest to `evaluate` and `backtest`. In a notebook, a bundle displays as its report.

    >>> bundle = ls.train("history", until="2025-03-01")
    >>> bundle.save("earlier")
    >>> ls.Bundle.load("earlier").version == bundle.version
    True
    """
    settings, events = as_config(config), as_history(history, until)

    from lendstream.models.training import train_bundle

    return train_bundle(events, settings, output_folder(out, "bundle"), seed, overwrite, search=search)


def import_model(
    model: object,
    history: HistoryLike,
    config: ConfigLike = None,
    *,
    inputs: Sequence[str] | None = None,
    target: str | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    until: TimeLike | None = None,
    overwrite: bool = False,
) -> "Bundle":
    """Makes a bundle as `train` does, but with your own model of default in the place of the trained one.

    `model` is a fitted XGBoost or scikit-learn classifier, an ONNX graph, or an .onnx, .json or .ubj file. Give the
    `history`, `config` and `until` of the training table that it was fitted on. `inputs` are the columns that it
    reads, in order, unless it names them itself. `target` is its label: by default, the longest default label.

    >>> from xgboost import XGBClassifier
    >>> loans = ls.training_table("history").drop_nulls("mob6")
    >>> model = XGBClassifier(n_estimators=20).fit(loans.select("amount", "income", "bureau_score"), loans["mob6"])
    >>> bundle = ls.import_model(model, "history")
    >>> bundle.credit.name
    'imported XGBoost'
    """
    settings, events = as_config(config), as_history(history, until)

    from lendstream.models.imported.importing import OwnModel, import_credit
    from lendstream.models.training import train_bundle

    make_credit = partial(import_credit, OwnModel(model, inputs, target))
    return train_bundle(events, settings, output_folder(out, "bundle"), seed, overwrite, make_credit=make_credit)
