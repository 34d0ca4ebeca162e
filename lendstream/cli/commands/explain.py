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
    """Show an application's inputs, reasons and revisions, and compute its score again to prove it.

    Parameters
    ----------
    application_id
        The application.
    history
        A recorded history, or a history and then a replay's output folder. May be repeated.
    bundle
        A bundle, or a folder of them. Not needed for a recorded history. May be repeated.
    config
        The policy's file, to check the decision too. Not needed for a recorded history.
    json
        Print a line of JSON for each revision.
    """
    import msgspec

    from lendstream.analysis.explanation import describe_explanations, explain
    from lendstream.analysis.recorded import AuditTrail
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History

    trail = AuditTrail(History.open(*history), bundle or [], load_config(config) if config else None)
    explanations = explain(trail, application_id)
    if json:
        print(msgspec.json.Encoder().encode_lines(explanations).decode(), end="")
    else:
        print(describe_explanations(explanations))
    if any(each.differences for each in explanations):
        raise UserError("the recorded score is not what its bundle gives for its inputs.")
