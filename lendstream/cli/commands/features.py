import atexit
import gc
import sys
from pathlib import Path


def run(
    *history: Path, out: Path, config: Path | None = None, training_table: bool = False, overwrite: bool = False
) -> None:
    """Write a table with a row for each application and a column for each feature.

    Parameters
    ----------
    history
        One or more history folders, read as one.
    out
        The Parquet file to write.
    config
        A config file with [features.NAME] sections. Without any, features are derived from the history.
    training_table
        Write the whole training table: ids, time, fields and labels as well.
    overwrite
        Replace the output if it exists.
    """
    from lendstream._util.atomic_write import atomic_write
    from lendstream._util.progress import notice
    from lendstream.api import tables
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History

    if not history:
        raise UserError("name at least one HISTORY folder, such as: lendstream features history --out table.parquet")
    atexit.register(_skip_last_collection)
    settings = load_config(config)
    with atomic_write(out, overwrite=overwrite) as draft:
        events = History.open(*history)
        table = tables.training_table(events, settings) if training_table else tables.features_table(events, settings)
        table.write_parquet(draft)
    what = "the training table" if training_table else f"{table.width - 1} features"
    notice(f"Wrote {what} of {table.height:,} applications to {out}")


def _skip_last_collection() -> None:
    """Python would spend a third of a second at exit on Numba's objects. Torch reports its own as leaks if spared."""
    if "torch" not in sys.modules:
        gc.freeze()
