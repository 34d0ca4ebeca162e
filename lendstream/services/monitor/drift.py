"""Compares the latest scores, features and fields with those that the bundle was trained on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from river.drift import ADWIN

from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.features.naming import describe
from lendstream.models.bundle import Bundle
from lendstream.models.reference import Distribution
from lendstream.services.monitor.database import MonitorStore
from lendstream.services.monitor.row_batch import INCOMPLETE
from lendstream.services.monitor.windows import latest_bins, latest_scores
from lendstream.stats import Psi, psi

LEAST_ROWS = 100
# The customary mark of a shift that matters, here counted from the noise floor.
PSI_LIMIT = 0.1

Kind = Literal["score", "feature", "field"]
# Far below River's default, since a hundred streams are examined again and again.
_CHANCE_OF_FALSE_ALARM = 1e-4


@dataclass(frozen=True)
class Drift:
    """How far one score, feature or field has moved from training."""

    kind: Kind
    name: str
    description: str
    status: Literal["waiting", "steady", "drifted"]
    psi: float
    noise_floor: float
    # The rows that were compared: the latest window, or its part since the last change.
    rows: int
    changed_ms: int | None
    bins: list[str]
    live_shares: list[float]
    trained_shares: list[float]


def measure_drift(store: MonitorStore, serving: Bundle | None, for_fields: Bundle) -> list[Drift]:
    """Worst first. Without the serving bundle, only the fields can be compared."""
    found = list(_of_stored_bins(store, "field", for_fields))
    if serving:
        found += _of_stored_bins(store, "feature", serving)
        for name, trained in serving.reference.scores.items():
            times_ms, scores = latest_scores(store, name, serving.version)
            if name == "p_dropoff":
                # One journey's steps say much the same, so together they count as one row.
                trained = trained.model_copy(update={"rows": max(1, trained.rows // MAX_JOURNEY_STEPS)})
            bins = np.array([trained.bin(score) for score in scores.tolist()], np.uint8)
            found.append(_compare("score", name, "", trained, bins, times_ms))
    return sorted(found, key=lambda drift: (drift.status == "waiting", -drift.psi / (drift.noise_floor + PSI_LIMIT)))


def _of_stored_bins(store: MonitorStore, kind: Kind, bundle: Bundle) -> Iterator[Drift]:
    table, reference = (
        ("applications", bundle.reference.fields) if kind == "field" else ("credit_scores", bundle.reference.features)
    )
    times_ms, matrix = latest_bins(store, table, bundle.version, len(reference))
    for bins, (name, trained) in zip(matrix.T, reference.items(), strict=True):
        whole = bins != INCOMPLETE
        description = describe(name, bundle.features) if kind == "feature" else ""
        yield _compare(kind, name, description, trained, bins[whole], times_ms[whole])


def _compare(
    kind: Kind, name: str, description: str, trained: Distribution, bins: NDArray[np.uint8], times_ms: NDArray[np.int64]
) -> Drift:
    shares = np.array(trained.shares)
    # Each row as its bin's middle rank in training. Missing comes last, so a field that goes missing moves the mean.
    changes = change_points((np.cumsum(shares) - shares / 2)[bins])
    start = changes[-1] if changes else 0
    counts = np.bincount(bins[start:], minlength=len(shares)).astype(np.float64)
    is_enough = len(bins) >= LEAST_ROWS and trained.rows > 0
    shift = psi(counts, shares * trained.rows) if is_enough else Psi(0.0, 0.0)
    return Drift(
        kind,
        name,
        description,
        status="drifted" if shift.value > shift.noise_floor + PSI_LIMIT else "steady" if is_enough else "waiting",
        psi=shift.value,
        noise_floor=shift.noise_floor,
        rows=len(bins) - start,
        changed_ms=int(times_ms[start]) if changes else None,
        bins=[*_bin_names(trained), "other", "missing"],
        live_shares=(counts / max(1, counts.sum())).tolist(),
        trained_shares=trained.shares,
    )


def _bin_names(trained: Distribution) -> list[str]:
    if trained.edges is None:
        return [str(category).lower() if isinstance(category, bool) else category for category in trained.categories]
    edges = [f"{edge:,.0f}" if abs(edge) >= 100 else f"{edge:.3g}" for edge in trained.edges]
    if not edges:
        return ["any number"]
    return [f"up to {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"over {edges[-1]}"]


def change_points(values: NDArray[np.float64]) -> list[int]:
    """The index of the first value after each change of the mean, by River's ADWIN. Values lie between 0 and 1.

    The detector is run afresh over stored rows each time, so it has no state of its own to lose in a restart.
    """
    detector = ADWIN(delta=_CHANCE_OF_FALSE_ALARM)
    starts = [0]
    for index, value in enumerate(values.tolist()):
        detector.update(value)
        if detector.drift_detected:
            starts.append(starts[-1] + _likeliest_split(values[starts[-1] : index + 1]))
    return starts[1:]


def _likeliest_split(values: NDArray[np.float64]) -> int:
    """ADWIN knows that there was a change some time after it. This finds where."""
    before = np.arange(1, len(values))
    surplus = np.cumsum(values - values.mean())[:-1]
    return int(np.argmax(surplus**2 / (before * (len(values) - before)))) + 1
