import atexit
import gc
from pathlib import Path


def run(*history: Path, out: Path, config: Path | None = None, overwrite: bool = False) -> None:
    """Write a table with a row for each application and a column for each velocity feature.

    Parameters
    ----------
    history
        One or more history folders, read as one.
    out
        The Parquet file to write.
    config
        A config file with [features.NAME] sections. Without any, features are derived from the history.
    overwrite
        Replace the output if it exists.
    """
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.features.defaults import default_features
    from lendstream.features.table import feature_table
    from lendstream.history.reader import History
    from lendstream.progress import notice
    from lendstream.staging import staged

    if not history:
        raise UserError("name at least one HISTORY folder, such as: lendstream features history --out table.parquet")
    # At exit, Python would otherwise spend a third of a second looking for garbage among Numba's objects.
    atexit.register(gc.freeze)
    settings = load_config(config)
    with staged(out, overwrite=overwrite) as draft:
        events = History.open(*history)
        features = settings.features
        if features is None:
            features = default_features(events, settings.credit.excludes)
        table = feature_table(events, features)
        table.write_parquet(draft)
    notice(f"Wrote {len(features)} features of {table.height:,} applications to {out}")
