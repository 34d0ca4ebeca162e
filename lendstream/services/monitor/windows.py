"""The latest window of a column's values, with stand-ins for those of erased people."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lendstream.history.outputs import standing_scores
from lendstream.services.monitor.database import MonitorStore
from lendstream.services.monitor.erased import Erasure, add_to_pool, add_totals, draw_from_pool, stand_ins
from lendstream.times import DAY_MS, NEVER

WINDOW_ROWS = 5000
# Each with its table.
SCORES = dict.fromkeys(("p_default", "p_approve", "p_draw"), "credit_scores") | {"p_dropoff": "dropoff_scores"}
# A score with all its digits would identify its message.
KEPT_DIGITS = 2


def latest_rows(
    store: MonitorStore, table: str, column: str, kind: type, version: str | None = None, rows: str = "true"
) -> pl.DataFrame:
    """Oldest first, of one bundle or of all, and with no stand-ins. An application has one row.

    `rows` is an SQL condition, which narrows it.
    """
    conditions = [_counted(store, table), rows, f"{column} IS NOT NULL", "bundle = coalesce(?, bundle)"]
    columns = {"person": int, "application_id": str, "time": int, column: kind}
    if table == "credit_scores":
        columns["revision"] = int
    order = f"ORDER BY time DESC, person, application_id LIMIT {WINDOW_ROWS}"
    found = store.table(columns, f"{table} WHERE {' AND '.join(conditions)} {order}", version).reverse()
    if table == "credit_scores":
        return standing_scores(found.lazy().rename({"person": "applicant_id"})).collect()
    return found.unique(["person", "application_id"], keep="last", maintain_order=True)


def erased_in_window(
    store: MonitorStore, figure: str, columns: Mapping[str, type], table: str, times_ms: pl.Series
) -> pl.DataFrame:
    """The stand-ins for the period of a window of that table, whose rows have those times."""
    if not store.value("SELECT 1 FROM erased_totals WHERE figure = ?", figure):
        return pl.DataFrame(schema={"time": int, **columns})
    counted = f"{table} WHERE {_counted(store, table)}"
    first_ms = times_ms[0] if len(times_ms) else NEVER
    is_full = store.value(f"SELECT count(*) FROM (SELECT 1 FROM {counted} LIMIT {WINDOW_ROWS})") == WINDOW_ROWS
    if not (is_full and len(times_ms)):
        return stand_ins(store, figure, columns, times_ms)
    # The window's first day has earlier rows too, among which some of that day's stand-ins belong.
    earlier = store.table({"time": int}, f"{counted} AND time >= ? AND time < ?", first_ms // DAY_MS * DAY_MS, first_ms)
    return stand_ins(store, figure, columns, pl.concat([earlier["time"], times_ms])).filter(pl.col("time") >= first_ms)


def latest_scores(store: MonitorStore, name: str, version: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The times and the values of one bundle's score, oldest first."""
    rows = latest_rows(store, SCORES[name], name, float, version)
    times_ms, scores = _with_erased(store, SCORES[name], name, version, rows["time"], _matrix(rows[name], 1))
    return times_ms, scores[:, 0]


def latest_bins(
    store: MonitorStore, table: str, version: str, width: int
) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """The times and the `bins` of one bundle's rows, oldest first, with a column for each field or feature."""
    rows = latest_rows(store, table, "bins", bytes, version)
    return _with_erased(store, table, "bins", version, rows["time"], _matrix(rows["bins"], width))


def count_erased(store: MonitorStore, erasure: Erasure) -> None:
    for column, table in (*SCORES.items(), ("bins", "applications"), ("bins", "credit_scores")):
        kind = bytes if column == "bins" else float
        for version in store.table({"bundle": str}, f"{table} WHERE {erasure.rows} GROUP BY bundle")["bundle"]:
            figure = f"{table} {column} {version}"
            erased = latest_rows(store, table, column, kind, version, erasure.rows)
            if erased.is_empty():
                continue
            others = latest_rows(store, table, column, kind, version, f"NOT {erasure.rows}")
            if len(others) == WINDOW_ROWS:
                erased = erased.filter(pl.col("time") >= others["time"][0] // DAY_MS * DAY_MS)
            if len(erased) and (width := len(erased[column][0]) if kind is bytes else 1):
                add_totals(store, figure, erased.select("time", row=True))
                most = len(erased_in_window(store, figure, {"row": bool}, table, others["time"]))
                add_to_pool(store, figure, _rounded(erased[column], width), _rounded(others[column], width), most)


def _counted(store: MonitorStore, table: str) -> str:
    return f"{store.fair} AND picked" if table == "dropoff_scores" else store.fair


def _with_erased(
    store: MonitorStore, table: str, column: str, version: str, times_ms: pl.Series, values: NDArray[Any]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    figure = f"{table} {column} {version}"
    erased_ms = erased_in_window(store, figure, {"row": bool}, table, times_ms)["time"]
    drawn = draw_from_pool(store, figure, len(erased_ms), values.shape[1]).astype(values.dtype)
    all_ms = pl.concat([times_ms, erased_ms.head(len(drawn))]).to_numpy()
    latest = np.argsort(all_ms, kind="stable")[-WINDOW_ROWS:]
    return all_ms[latest], np.concatenate([values, drawn])[latest]


def _matrix(values: pl.Series, width: int) -> NDArray[Any]:
    flat = np.frombuffer(b"".join(values), np.uint8) if values.dtype == pl.Binary else values.to_numpy()
    return flat.reshape(len(values), width)


def _rounded(values: pl.Series, width: int) -> NDArray[np.float32]:
    return _matrix(values if values.dtype == pl.Binary else values.round_sig_figs(KEPT_DIGITS), width).astype(
        np.float32
    )
