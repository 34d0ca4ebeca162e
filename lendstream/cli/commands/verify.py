from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter


def run(
    *,
    history: Annotated[list[Path], Parameter(env_var="LENDSTREAM_HISTORY")],
    bundle: list[Path] | None = None,
    config: Path | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    decisions_of: str | None = None,
) -> None:
    """Compare the features that were scored with an offline rebuild, or list one bundle's decisions.

    Differences are printed as JSON Lines, each with its likely cause. One with no cause is an error.

    Parameters
    ----------
    history
        A recorded history, or a history and then a replay's output folder. May be repeated.
    bundle
        A bundle, or a folder of them. Not needed for a recorded history. May be repeated.
    config
        The policy's file, for its missing codes. Not needed for a recorded history.
    since
        Only applications from this day or time. Without an offset it is UTC.
    until
        Only applications before this day or time.
    decisions_of
        A bundle's version or folder: print its last decision on each application as JSON Lines, and compare nothing.
    """
    import sys

    import msgspec

    from lendstream._util.progress import notice
    from lendstream.analysis.recorded import AuditTrail
    from lendstream.analysis.verification import verify_features
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History
    from lendstream.models.manifest import verify

    trail = AuditTrail(History.open(*history), bundle or [], load_config(config) if config else None)
    scores = trail.scores_between(since, until)
    if decisions_of:
        version = verify(Path(decisions_of)) if Path(decisions_of).is_dir() else decisions_of
        sys.stdout.write(trail.decisions(scores, version).write_ndjson())
        return
    verdict = verify_features(trail, scores)
    for difference in verdict.differences:
        print(msgspec.json.encode(difference).decode())
    notice(verdict.summary())
    if verdict.unexplained:
        raise UserError(f"{verdict.unexplained:,} values differ for no known cause. Is a history missing?")
