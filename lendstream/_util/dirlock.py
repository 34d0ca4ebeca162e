"""Gives a service a folder of its own."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lendstream.errors import UserError


@contextmanager
def lock_folder(folder: Path, lock: Path, owner: str, option: str = "--data-dir", mode: int = 0o700) -> Iterator[None]:
    """Creates the folder if need be, and keeps other processes out during the block.

    `lock` is a path within the folder. It stays, as the sign that what the folder holds is this kind of owner's.
    """
    folder.mkdir(mode=mode, parents=True, exist_ok=True)
    # A fresh volume is not quite empty.
    names = {entry.name for entry in folder.iterdir()} - {"lost+found"}
    if names and lock.parts[0] not in names:
        raise UserError(f"{folder} holds other files than a {owner}'s. Name a new or empty {option}.")
    (folder / lock).parent.mkdir(exist_ok=True)
    with (folder / lock).open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another {owner} is using {folder}. Stop it, or name another {option}.") from None
        yield
