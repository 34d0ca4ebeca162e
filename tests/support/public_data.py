import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets, which cannot be shipped with the project."""
    folder = os.environ.get("LENDSTREAM_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set LENDSTREAM_DATA to the folder of public data sets (see examples/README.md)")
    return Path(folder).resolve()
