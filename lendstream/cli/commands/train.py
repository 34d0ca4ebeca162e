from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators


def run(
    *history: Path,
    out: Path,
    config: Path | None = None,
    search: bool = False,
    model: Path | None = None,
    inputs: str | None = None,
    target: str | None = None,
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
    model
        Your own model of default, to serve in the place of a trained one: an .onnx file, or XGBoost's .json or .ubj.
    inputs
        With --model, the training table's columns that it reads, in order and with commas, unless it names them.
    target
        With --model, the label that it predicts. By default, the longest default label.
    seed
        The same history, config and seed give the same bundle.
    overwrite
        Replace the bundle if it exists.
    """
    from lendstream._util.progress import notice
    from lendstream.api import modelling
    from lendstream.config import load_config
    from lendstream.errors import UserError
    from lendstream.history.reader import History
    from lendstream.models.manifest import REPORT

    if not history:
        raise UserError("name at least one HISTORY folder, such as: lendstream train history --out bundle")
    if search if model else inputs or target:
        raise UserError("--inputs and --target go with --model, and --search does not.")
    settings, events = load_config(config), History.open(*history)
    if model:
        columns = [name.strip() for name in inputs.split(",")] if inputs else None
        bundle = modelling.import_model(
            model, events, settings, inputs=columns, target=target, out=out, seed=seed, overwrite=overwrite
        )
    else:
        bundle = modelling.train(events, settings, out=out, search=search, seed=seed, overwrite=overwrite)
    for note in bundle.notes[len(events.notes) :]:
        notice(note)
    notice(f"Wrote {out}. Its report is {out / REPORT}")
    print(bundle.version)
