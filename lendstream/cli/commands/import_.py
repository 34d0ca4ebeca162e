"""`lendstream import`"""

from pathlib import Path
from typing import Literal


def run(
    *paths: Path,
    out: Path | None = None,
    data: Path | None = None,
    dry_run: bool = False,
    draft: bool = False,
    encoding: str = "utf-8",
    format: Literal["csv", "xlsx", "parquet", "jsonl", "xes"] | None = None,
    overwrite: bool = False,
) -> None:
    """Turn your own files (CSV, xlsx, Parquet, JSON Lines, XES) into a history.

    Start with `lendstream import --draft FILE... --out mapping.toml`, edit the mapping, check it with
    `lendstream import mapping.toml --dry-run`, and finish with `lendstream import mapping.toml --out HISTORY`.

    Parameters
    ----------
    paths
        The mapping; or with --draft, the data files.
    out
        The history's folder; or with --draft, the mapping to write (by default it is printed).
    data
        The folder that the mapping's paths start from. By default, the mapping's own.
    dry_run
        Read everything and report on it, but write no history.
    draft
        Draft a mapping from the files.
    encoding
        With --draft, the encoding of text files.
    format
        With --draft, the files' format, if their names do not tell it.
    overwrite
        Replace the output if it exists.
    """
    from lendstream.errors import UserError

    if draft and paths:
        _draft(paths, out, data, encoding, format, overwrite)
    elif len(paths) != 1 or paths[0].suffix.lower() != ".toml":
        raise UserError(
            "Expected one mapping file, ending in .toml. To draft one, run: lendstream import --draft FILE..."
        )
    elif out is None and not dry_run:
        raise UserError("Expected --out with a folder for the history, or --dry-run.")
    else:
        from lendstream.api.importing import import_history

        import_history(paths[0], out, data=data, overwrite=overwrite, dry_run=dry_run)


def _draft(
    paths: tuple[Path, ...], out: Path | None, data: Path | None, encoding: str, format: str | None, overwrite: bool
) -> None:
    from lendstream._util.atomic_write import atomic_write
    from lendstream.errors import UserError
    from lendstream.history.mapping.draft import draft_mapping

    if out is not None and out.suffix.lower() != ".toml":
        raise UserError(f"With --draft, --out is the mapping to write. Expected a name ending in .toml, found {out}.")
    text = draft_mapping(paths, data or (out.parent if out else Path()), encoding, format)
    if out is None:
        print(text, end="")
        return
    with atomic_write(out, overwrite=overwrite) as target:
        target.write_text(text, encoding="utf-8")
