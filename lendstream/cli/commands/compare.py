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
        A TOML file, for `[labels]`, and for `credit.benchmark`: a score of your own to weigh each bundle against.
    json
        Print JSON Lines.
    """
    import msgspec

    from lendstream.analysis.comparison import compare_shadows, describe_comparison
    from lendstream.config import load_config
    from lendstream.history.reader import History

    settings = load_config(config)
    for comparison in compare_shadows(History.open(*history), settings.labels, settings.credit.benchmark):
        print(msgspec.json.encode(comparison).decode() if json else describe_comparison(comparison))
