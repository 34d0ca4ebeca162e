import tomllib

import polars as pl
import pytest

from lendstream.history.mapping.pipeline import import_history
from lendstream.history.mapping.schema import Mapping


class Imported:
    """Runs an import over files given as text or bytes, and reads back its rows."""

    def __init__(self, folder, mapping, files):
        for name, content in files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        self.path = folder / "history"
        self.findings = import_history(Mapping.model_validate(tomllib.loads(mapping)), folder, self.path)

    def table(self, topic):
        table = pl.read_parquet(self.path / f"{topic}.parquet")
        return table.with_columns(pl.col("time").dt.strftime("%F %T%.f")).sort("time", pl.first())

    def rows(self, topic, *columns):
        return self.table(topic).select(columns or pl.all()).rows()


@pytest.fixture(scope="session")
def imported(tmp_path_factory):
    return lambda mapping, files: Imported(tmp_path_factory.mktemp("import"), mapping, files)
