"""Each extra installs what its commands import, and no more."""

import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lendstream.streams.deployments import latest_deployment
from tests.support.kafka import kafka_arguments
from tests.support.workers import deploy, write_feature_bundle

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
COMMANDS = {
    None: "acls lag resubmit schema tail topics",
    "files": "import_ simulate",
    "worker": "features promote replay rollback shadow worker",
    "services": "backtest compare dispatch erase explain export gateway lift monitor record verify",
    "train": "search train",
    "broker": "broker",
    "ingest": "ingest",
}
# aiokafka's codecs, uvicorn's parser, and zoneinfo's data.
LOADED_BY_LIBRARIES = {"cramjam", "httptools", "tzdata"}
# Faust's and Confluent's own dependencies, and the signer, which is imported only when it is asked for.
NOT_DECLARED = {"mode-streaming", "protobuf", "googleapis-common-protos", "aws-msk-iam-sasl-signer-python"}


@pytest.fixture(scope="module")
def imported_by():
    graph = grimp.build_graph(
        "lendstream", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    distributions = packages_distributions()

    def imported_by(commands):
        modules = {
            each for name in commands.split() for each in graph.find_upstream_modules(f"lendstream.cli.commands.{name}")
        }
        external = {name for name in modules - sys.stdlib_module_names if not name.startswith("lendstream")}
        return {canonicalize_name(distributions[name][0]) for name in external} - NOT_DECLARED

    return imported_by


def declared(extra, inherited=True):
    names = set()
    for requirement in map(Requirement, PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]):
        if requirement.name == "lendstream":
            names.update(*(declared(each) for each in requirement.extras if inherited))
        elif not requirement.marker or requirement.marker.evaluate():
            names.add(canonicalize_name(requirement.name))
    return names


@pytest.mark.parametrize("extra", COMMANDS)
def test_an_extra_installs_what_its_commands_import_and_no_more(extra, imported_by):
    imported = imported_by(COMMANDS[extra])
    assert imported - declared(extra) - declared(None) == set()
    assert declared(extra, inherited=False) - imported - LOADED_BY_LIBRARIES == set()


def test_a_worker_needs_neither_xgboost_nor_the_importers_readers():
    assert declared("worker").isdisjoint({"xgboost", "xgboost-cpu", "clevercsv", "pyarrow", "python-calamine", "torch"})


@pytest.mark.kafka
def test_a_pause_needs_no_extra(kafka_settings, tmp_path):
    deploy(
        kafka_settings, write_feature_bundle(tmp_path / "bundle", {"events": {"aggregate": "count", "window": "1d"}})
    )
    script = "import sys; sys.modules.update(numpy=None, polars=None); from lendstream.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "pause", *kafka_arguments(kafka_settings)], check=True)
    assert latest_deployment(kafka_settings).paused
