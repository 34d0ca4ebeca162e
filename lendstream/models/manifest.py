"""A bundle's manifest: its format, a hash of each file, and the version that those hashes give."""

import hashlib
import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from lendstream.errors import UserError, check_format, describe_invalid

FORMAT = 2
MANIFEST = "bundle.json"
REPORT = "report.html"


class _Header(BaseModel):
    format: int


class _Manifest(_Header):
    version: str
    files: dict[str, str]


def version_of(folder: Path) -> str:
    return _version(_digests(folder))


def seal(folder: Path) -> None:
    """Writes the manifest, once every other file is in place."""
    files = _digests(folder)
    manifest = _Manifest(format=FORMAT, version=_version(files), files=files)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")


def verify(folder: Path) -> str:
    """Checks every file against the manifest, and returns the bundle's version."""
    if not (folder / MANIFEST).is_file():
        found = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder} is not a bundle: {found}. Name a folder that `lendstream train` wrote.")
    text = (folder / MANIFEST).read_bytes()
    try:
        check_format(f"Bundle {folder}", _Header.model_validate_json(text).format, FORMAT)
        manifest = _Manifest.model_validate_json(text)
    except ValidationError as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({describe_invalid(error)})") from None
    if _version(manifest.files) != manifest.version:
        raise _damaged(folder, f"{MANIFEST} does not match its version")
    for name, digest in manifest.files.items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        if _digest(folder / name) != digest:
            raise _damaged(folder, f"{name} does not match its hash")
    return manifest.version


def _damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"Bundle {folder} is damaged: {cause}. Restore it from a copy, or train it again.")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
    return {path.relative_to(folder).as_posix(): _digest(path) for path in paths}


def _version(files: dict[str, str]) -> str:
    # The report quotes the version, so it cannot be part of it.
    contents = sorted((name, digest) for name, digest in files.items() if name != REPORT)
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]
