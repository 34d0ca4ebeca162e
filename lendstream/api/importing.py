"""Turns the lender's files into a history."""

from pathlib import Path

from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import progress
from lendstream.api.arguments import PathLike, output_folder
from lendstream.config import read_toml
from lendstream.errors import UserError
from lendstream.events.topics import INPUT_TOPICS, INTERVENTIONS
from lendstream.history.mapping import pipeline
from lendstream.history.mapping.files import find_files
from lendstream.history.mapping.schema import Mapping
from lendstream.history.mapping.summary import describe_import, unknown_outcomes
from lendstream.history.reader import History


def import_history(
    mapping: PathLike,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> History:
    """Turns the files that a mapping names into a history in the folder `out`, and prints what it read.

    Without `out` the history is temporary. `data` is where the mapping's paths start: by default, its own folder.
    A dry run goes on past unknown outcomes, to list them all.

    >>> history = ls.import_history("mapping.toml", "imported")
    Rows...
    >>> sorted(history.attributes("applications"))
    ['amount', 'bureau_score', 'device_id', 'income', 'purpose']
    """
    path, target = Path(mapping), output_folder(None if dry_run else out, "history")
    sections, root = read_toml(path, Mapping), Path(data or path.parent)
    for source in (path, *(file for table in sections.tables.values() for file in find_files(root, table.file))):
        if source.resolve().is_relative_to(target.resolve()):
            raise UserError(f"{target} holds {source}, which the import reads. Name a new folder for the history.")
    tables = [f"{topic}.parquet" for topic in (*INPUT_TOPICS, INTERVENTIONS)]
    with atomic_write(target, overwrite=overwrite, may_hold=tables) as folder:
        findings = pipeline.import_history(sections, root, folder, dry_run=dry_run)
        with progress("Checking the history"):
            summary = describe_import(findings, History.open(folder, tell=lambda note: None))
    print(summary)
    if unknown_outcomes(findings):
        raise UserError(f"The import would stop at the unknown outcomes. Add them to `outcome.values` in {path}.")
    return History.open(target, tell=lambda note: None)
