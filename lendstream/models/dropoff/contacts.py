"""Labels journeys by what would have happened with no contact.

Taking contacted journeys as they ended teaches the model that its own warning signs are harmless. Leaving them out is
worse: the stall rule contacts nearly everyone who leaves, so hardly a dropped journey would remain.
"""

import polars as pl

_FEWEST_HELD_OUT = 30


def uncontacted_labels(journeys: pl.DataFrame) -> tuple[pl.Series, list[str]]:
    """Each journey's chance of having dropped if left alone, and a note on any correction.

    The holdout shows how many of the contacted would have left. The excess over those who did leave is spread over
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
