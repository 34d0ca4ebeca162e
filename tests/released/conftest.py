import tarfile

import pytest

from tests.released.stored import ARCHIVE


@pytest.fixture
def released(tmp_path):
    """The unpacked fixtures. Each test has its own copy, since opening a store may migrate it."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "released", filter="data")
    return tmp_path / "released"
