"""The default features of a simulated history, by Lendstream and by range joins in Polars and DuckDB.

The peers read the Parquet files as they are. Lendstream is timed both for the table alone and with opening the
history, which validates every event and finds repeats.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import duckdb
import polars as pl
from polars.testing import assert_frame_equal

from lendstream.config.features import ratios_in_order, velocities
from lendstream.features.defaults import default_features
from lendstream.features.fields import OWN_FIELDS
from lendstream.features.table import feature_table
from lendstream.history.reader import History
from lendstream.simulator.lender import simulate

SQL = {
    "count": "count(*) {filter}",
    "sum": "coalesce(sum({field}) {filter}, 0)",
    "mean": "avg({field}) {filter}",
    "min": "min({field}) {filter}",
    "max": "max({field}) {filter}",
    "distinct": "count(DISTINCT {field}) {filter}",
    "last": "arg_max({field}, (e.time, e.event_id)) {filter}",
    "since_first": "max(age) {filter} / 1000",
    "since_last": "min(age) {filter} / 1000",
}


def groups_of(features):
    groups = defaultdict(dict)
    for name, feature in velocities(features).items():
        groups[feature.on, feature.by][name] = feature
    return groups


def polars_column(topic, field):
    return pl.col(field) if field in OWN_FIELDS[topic] else pl.col("attributes").struct.field(field)


def polars_aggregate(feature, longest_ms):
    tests = [pl.col(field).is_in(values) for field, values in feature.choices.items()]
    if feature.window_ms < longest_ms:
        tests.append(pl.col("age") <= feature.window_ms)
    column = pl.col(feature.field or "age")
    if feature.aggregate == "count":
        return pl.all_horizontal(tests).sum() if tests else pl.len()
    column = pl.when(*tests).then(column) if tests else column
    if feature.aggregate == "distinct":
        return column.n_unique() - column.is_null().any()
    if feature.aggregate == "last":
        return column.sort_by("time", "event_id").drop_nulls().last()
    if feature.field is None:
        return (column.max() if feature.aggregate == "since_first" else column.min()) / 1000
    return getattr(column, feature.aggregate)()


def by_polars(folder, features):
    def scan(topic, by, fields):
        columns = [polars_column(topic, field) for field in sorted(fields)]
        time_ms = pl.col("time").dt.epoch("ms")
        return pl.scan_parquet(folder / f"{topic}.parquet").select(
            "event_id", time_ms, *columns, entity=polars_column(topic, by)
        )

    parts = []
    for (topic, by), group in groups_of(features).items():
        asked = scan("applications", by, ["application_id"]).select("application_id", "entity", asked="time")
        events = scan(topic, by, {field for feature in group.values() for field in feature.fields})
        longest_ms = max(feature.window_ms for feature in group.values())
        pairs = asked.join(events, on="entity").with_columns(age=pl.col("asked") - pl.col("time"))
        found = (
            pairs.filter(pl.col("age").is_between(1, longest_ms))
            .group_by("application_id")
            .agg(polars_aggregate(feature, longest_ms).alias(name) for name, feature in group.items())
        )
        zeros = [name for name, feature in group.items() if feature.aggregate in ("count", "sum", "distinct")]
        filled = asked.drop_nulls("entity").select("application_id").join(found, on="application_id", how="left")
        parts.append(filled.with_columns(pl.col(zeros).fill_null(0)))
    return assemble(pl.collect_all(parts), features)


def by_duckdb(folder, features):
    def scan(topic, by, fields):
        names = {"entity": by} | {field: field for field in fields}
        columns = [
            f'{"" if old in OWN_FIELDS[topic] else "attributes."}"{old}" AS "{new}"' for new, old in names.items()
        ]
        return f"(SELECT event_id, epoch_ms(time) AS time, {', '.join(columns)} FROM '{folder / topic}.parquet')"

    def aggregate(feature, longest_ms):
        tests = [f'"{field}" IN ({", ".join(map(repr, values))})' for field, values in feature.choices.items()]
        tests += [f"age <= {feature.window_ms}"] * (feature.window_ms < longest_ms)
        only = f"FILTER ({' AND '.join(tests)})" if tests else ""
        return SQL[feature.aggregate].format(field=f'"{feature.field}"', filter=only)

    parts = []
    for (topic, by), group in groups_of(features).items():
        asked = scan("applications", by, ["application_id"])
        events = scan(topic, by, {field for feature in group.values() for field in feature.fields})
        longest_ms = max(feature.window_ms for feature in group.values())
        aggregates = ", ".join(f"{aggregate(feature, longest_ms)} AS {name}" for name, feature in group.items())
        filled = ", ".join(
            f"coalesce({name}, 0) AS {name}" if feature.aggregate in ("count", "sum", "distinct") else name
            for name, feature in group.items()
        )
        query = f"""
            SELECT application_id, {filled} FROM {asked} LEFT JOIN (
                SELECT application_id, {aggregates} FROM (
                    SELECT a.application_id, a.time - e.time AS age, e.* FROM {asked} a JOIN {events} e
                    ON a.entity = e.entity AND e.time < a.time AND e.time >= a.time - {longest_ms}
                ) e GROUP BY application_id
            ) USING (application_id) WHERE entity IS NOT NULL"""
        parts.append(duckdb.sql(query).pl())
    return assemble(parts, features)


def assemble(parts, features):
    table = pl.concat(parts, how="align_left")
    for name, ratio in ratios_in_order(features):
        top, bottom = map(pl.col, ratio.ratio)
        table = table.with_columns(pl.when(bottom != 0).then(top / bottom).alias(name))
    return table.select("application_id", *features)


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def simulated_history(work, applicants):
    folder = work / f"history-{applicants}"
    if not folder.exists():
        simulate(applicants, 11, folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keeps the generated history between runs")
    parser.add_argument("--prepare", action="store_true", help="only generate it")
    parser.add_argument("--applicants", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = simulated_history(options.work or Path(scratch), options.applicants)
        if options.prepare:
            return
        history, opening = timed(History.open, folder)
        features = default_features(history)
        feature_table(history.before(history.start_ms + 10**10), features, check=False)
        ours, seconds = timed(feature_table, history, features)
        events = sum(history.scan(topic).select(pl.len()).collect().item() for topic in OWN_FIELDS)
        print(f"{events:,} events, {len(ours):,} applications, {len(features)} features")
        print(f"{'lendstream, table':<28}{seconds:6.2f} s\n{'lendstream, with opening':<28}{opening + seconds:6.2f} s")
        for name, peer in [("polars", by_polars), ("duckdb", by_duckdb)]:
            theirs, peer_seconds = timed(peer, folder, features)
            assert_frame_equal(*(table.sort("application_id") for table in (ours, theirs)), check_dtypes=False)
            gains = f"{peer_seconds / seconds:.1f}x the table, {peer_seconds / (opening + seconds):.1f}x with opening"
            print(f"{name:<28}{peer_seconds:6.2f} s  {gains}", flush=True)


if __name__ == "__main__":
    main()
