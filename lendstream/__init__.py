"""Real-time credit and drop-off scoring for online lenders. docs/python.md is the guide to this API.

>>> import lendstream as ls
>>> history = ls.History.open("history")
>>> table = ls.training_table(history)
>>> scores = ls.Bundle.load("bundle").score(table)
>>> len(scores) == len(table)
True

Each name is imported when it is first used, so that a program that only reads a topic needs none of the extras.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lendstream.api.backtesting import backtest as backtest
    from lendstream.api.deploying import promote as promote
    from lendstream.api.deploying import shadow as shadow
    from lendstream.api.evaluating import evaluate as evaluate
    from lendstream.api.importing import import_history as import_history
    from lendstream.api.modelling import import_model as import_model
    from lendstream.api.modelling import search as search
    from lendstream.api.modelling import train as train
    from lendstream.api.scoring import assess as assess
    from lendstream.api.scoring import replay as replay
    from lendstream.api.tables import training_table as training_table
    from lendstream.config import Config as Config
    from lendstream.errors import UserError as UserError
    from lendstream.history.reader import History as History
    from lendstream.models.bundle import Bundle as Bundle

_MODULES = {
    "Bundle": "models.bundle",
    "Config": "config",
    "History": "history.reader",
    "UserError": "errors",
    "assess": "api.scoring",
    "backtest": "api.backtesting",
    "evaluate": "api.evaluating",
    "import_history": "api.importing",
    "import_model": "api.modelling",
    "promote": "api.deploying",
    "replay": "api.scoring",
    "search": "api.modelling",
    "shadow": "api.deploying",
    "train": "api.modelling",
    "training_table": "api.tables",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return list(_MODULES)
