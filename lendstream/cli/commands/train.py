from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators


def run(
    *history: Path,
    out: Path,
    config: Path | None = None,
    search: bool = False,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))] = 0,
    overwrite: bool = False,
) -> None:
    """Train the credit and drop-off models, write them as a bundle with a report, and print its version.

    Parameters
    ----------
    history
        One or more history folders, read as one.
    out
        The bundle folder to write.
    config
        A config file. Without [features.NAME] sections, features are derived from the history.
    search
        Search for velocity features first, and add what is found to the others.
    seed
        The same history, config and seed give the same bundle.
    overwrite
        Replace the bundle if it exists.
    """
    from lendstream._util.progress import notice
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History
    from lendstream.models.manifest import REPORT

    if not history:
        raise UserError("name at least one HISTORY folder, such as: lendstream train history --out bundle")
    settings, events = load_config(config), History.open(*history)

    from lendstream.models.training import train_bundle

    bundle = train_bundle(events, settings, out, seed, overwrite, search=search)
    for note in bundle.notes[len(events.notes) :]:
        notice(note)
    notice(f"Wrote {out}. Its report is {out / REPORT}")
    print(bundle.version)
