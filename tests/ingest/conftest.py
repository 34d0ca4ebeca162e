import pytest

from tests.support.workers import HostProcess


@pytest.fixture
def start_ingest(tmp_path):
    """`start_ingest(settings, mapping_text, *arguments, name="a")`."""
    started = []

    def start(settings, mapping, *arguments, name="a"):
        (path := tmp_path / f"{name}.toml").write_text(mapping)
        started.append(HostProcess(["ingest", path], settings, tmp_path / "ingest" / name, *arguments))
        return started[-1]

    yield start
    for process in started:
        process.kill()
