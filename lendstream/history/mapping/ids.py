"""Derives event ids that depend on what an event says, and not on its file, row or spelling."""

from collections import Counter
from hashlib import blake2b

import polars as pl

from lendstream.history.messages import object_json

_HINTS = ("event_id", "order", "once", "gap_ms", "cut_ms", "session", "visitor_id")


def with_event_ids(topic: str, events: pl.DataFrame, counts: Counter[str]) -> pl.DataFrame:
    """Fills in the missing ids. Identical rows stay separate events, as two equal purchases in a day are."""
    if not events["event_id"].has_nulls():
        return events
    derived = events.filter(pl.col("event_id").is_null())
    content = derived.select(content=pl.struct(sorted(set(derived.columns) - set(_HINTS))))
    texts = content.select((topic + object_json("content", content.schema["content"])).cast(pl.Binary)).to_series()
    digests = [blake2b(text, digest_size=10).hexdigest() for text in texts.to_list()]
    event_id = pl.col("event_id")
    derived = derived.with_columns(event_id=pl.Series(digests, dtype=pl.String))
    if "order" in derived.columns:
        # Events of equal time are ordered by id.
        position = pl.col("order").cast(pl.String).str.zfill(15)
        derived = derived.with_columns(event_id=pl.concat_str(position, event_id, separator="-", ignore_nulls=True))
    if twins := len(derived) - derived["event_id"].n_unique():
        counts["identical"] += twins
        copy = pl.int_range(1, pl.len() + 1).over("event_id")
        derived = derived.with_columns(
            pl.when(copy == 1).then(event_id).otherwise(event_id + "-" + copy.cast(pl.String))
        )
    return pl.concat([events.filter(event_id.is_not_null()), derived])
