from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def run(
    application_id: str,
    /,
    *,
    history: Annotated[list[Path], Parameter(env_var="LENDSTREAM_HISTORY")],
    bundle: list[Path] | None = None,
    config: Path | None = None,
    json: bool = False,
) -> None:
    """Show an application's inputs, reasons and bundle, and compute its score again to prove it.

    Parameters
    ----------
    application_id
        The application.
    history
        A recorded history, or a history and then a replay's output folder. May be repeated.
    bundle
        A bundle, or a folder of them. Those that were promoted are in the recorded history. May be repeated.
    config
        The policy's file, to check the decision too.
    json
        Print JSON.
    """
    import msgspec

    from lendstream.analysis.audit.explanation import describe_explanation, explain
    from lendstream.analysis.audit.shelf import Shelf
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History

    policy = load_config(config).policy if config else None
    explanations = explain(History.open(*history), Shelf(history, bundle or []), application_id, policy)
    for each in explanations:
        print(msgspec.json.encode(each).decode() if json else describe_explanation(each))
    if any(each.differences for each in explanations):
        raise UserError("the recorded score is not what its bundle gives for its inputs.")
