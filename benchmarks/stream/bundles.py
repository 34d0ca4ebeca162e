"""The bundles that the worker is timed with."""

from itertools import islice, product
from pathlib import Path

from lendstream.config import Config
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.simulator.lender import simulate

WIDE_FEATURES = 200


def default_bundle(work: Path) -> Path:
    return _trained(work / "bundle", Config())


def wide_bundle(work: Path) -> Path:
    """The default features, and a grid over the same fields and windows to make 200."""
    features = {name: feature.model_dump() for name, feature in Bundle.load(default_bundle(work)).features.items()}
    windows = sorted({feature["window"] for feature in features.values() if "window" in feature})
    aggregates = "sum", "mean", "min", "max", "std", "median", "distinct", "first", "last"
    filters = [
        {},
        *(
            {"action": action}
            for action in ("purchase", "deposit", "cash_withdrawal", "login", "payment_failed", "pay_bill")
        ),
    ]
    grid = (
        {"aggregate": aggregate, "field": "amount", "where": where, "window": window}
        for where, aggregate, window in product(filters, aggregates, windows)
    )
    features |= {f"grid_{index}": feature for index, feature in enumerate(islice(grid, WIDE_FEATURES - len(features)))}
    assert len(features) == WIDE_FEATURES
    return _trained(work / "wide-bundle", Config.model_validate({"features": features}))


def own_bundle(work: Path, history: Path) -> Path:
    return _trained(work / f"{history.name}-bundle", Config(), history)


def _trained(path: Path, config: Config, history: Path | None = None) -> Path:
    if not path.exists():
        from lendstream.models.training import train_bundle

        if history is None and not (history := path.with_name("training-history")).exists():
            simulate(10_000, 100, history)
        train_bundle(History.open(history), config, path)
    return path
