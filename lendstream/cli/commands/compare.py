from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def run(
    *,
    history: Annotated[list[Path], Parameter(env_var="LENDSTREAM_HISTORY")],
    config: Path | None = None,
    json: bool = False,
) -> None:
    """Weigh each challenger against the bundle that served, on the same applications.

    Parameters
    ----------
    history
        The recorded history. May be repeated.
    config
        A TOML file, if the labels' horizons are not the defaults.
    json
        Print JSON Lines.
    """
    import msgspec

    from lendstream.analysis.comparison import compare_shadows, describe_comparison
    from lendstream.config import load_config
    from lendstream.history.reader import History

    for comparison in compare_shadows(History.open(*history), load_config(config).labels):
        print(msgspec.json.encode(comparison).decode() if json else describe_comparison(comparison))
