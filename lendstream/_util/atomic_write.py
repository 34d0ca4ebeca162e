"""Writes a file or a folder whole or not at all."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lendstream.errors import UserError


@contextmanager
def atomic_write(target: Path, *, overwrite: bool = False, may_hold: Collection[str] = ()) -> Iterator[Path]:
    """Yields a path to create, as a file or a folder. It becomes `target` only if the block succeeds.

    A folder is replaced only by one of its own kind: each of its entries is in the new one too, or in `may_hold`.
    """
    target = target.resolve()
    _check_free(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
        draft = Path(scratch, "new", target.name)
        draft.parent.mkdir()
        yield draft
        _check_free(target, overwrite)
        if target.is_dir() and not draft.is_dir():
            raise UserError(f"{target} is a folder, but this command writes a file. Name a file.")
        if draft.is_dir() and target.exists():
            names = sorted(path.name for path in target.iterdir()) if target.is_dir() else [target.name]
            if foreign := [name for name in names if name not in may_hold and not (draft / name).exists()]:
                raise UserError(f"{target} holds {foreign[0]}, which this command did not write. Name another folder.")
            target.rename(Path(scratch, "replaced"))
        draft.replace(target)


def _check_free(target: Path, overwrite: bool) -> None:
    if Path.cwd().is_relative_to(target):
        raise UserError(f"{target} holds the working directory. Name a new folder for the output.")
    if not overwrite and target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{target} already exists. Name another path, or pass --overwrite to replace it.")
