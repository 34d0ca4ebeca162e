"""`lendstream features` as a range join in Polars or DuckDB. They trust the Parquet files, and validate nothing."""

import sys
from collections import defaultdict
from pathlib import Path

import polars as pl

from lendstream.config import load_config
from lendstream.config.features import derived_in_rounds, velocities
from lendstream.features.fields import OWN_FIELDS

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
    import duckdb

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
    for name in [name for names in derived_in_rounds(features) for name in names]:
        ratio = features[name]
        top, bottom = map(pl.col, ratio.ratio)
        table = table.with_columns(pl.when(bottom != 0).then(top / bottom).alias(name))
    return table.select("application_id", *features)


PEERS = {"polars": by_polars, "duckdb": by_duckdb}

if __name__ == "__main__":
    peer, history, config, out = sys.argv[1:]
    PEERS[peer](Path(history), load_config(Path(config)).features).write_parquet(out)
