"""Runs the API's docstrings and the notebook."""

import doctest
import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import nbformat
import polars as pl
import pytest
from nbclient import NotebookClient

import lendstream as ls
from lendstream.streams.deployments import latest_deployment
from tests.support.workers import write_feature_bundle

ROOT = Path(__file__).parents[2]
DOCUMENTED = {"lendstream": ls, "Bundle.score": ls.Bundle.score} | {name: getattr(ls, name) for name in ls.__all__}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, history, bundle):
    """What the examples take for granted: a history, a bundle, one that was trained on less of it, and CSV files."""
    folder = shutil.copytree(ROOT / "examples/tutorial", tmp_path_factory.mktemp("examples") / "tutorial")
    (folder / "history").symlink_to(history)
    (folder / "bundle").symlink_to(bundle)
    with chdir(folder):
        runpy.run_path("make_files.py")
    return folder


def test_the_docstrings_examples(folder, monkeypatch, without_dropoff):
    monkeypatch.chdir(folder)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    # The example of `train` makes the bundle that others read.
    for name in sorted(DOCUMENTED, key=lambda name: name != "train"):
        examples = doctest.DocTestParser().get_doctest(
            DOCUMENTED[name].__doc__ or "", {"ls": ls, "pl": pl}, name, None, 0
        )
        assert runner.run(examples).failed == 0, name
    assert runner.tries > 20


def test_importing_loads_nothing_heavy_and_changes_no_signal_handler():
    script = """
import signal, sys
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
before = handlers()
import lendstream as ls
assert not {"torch", "faust", "polars", "numpy"} & set(sys.modules)
from lendstream import *
assert not {"torch", "faust"} & set(sys.modules)
assert handlers() == before
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.kafka
@pytest.mark.timeout(420)
def test_the_notebook_goes_from_csv_to_a_promoted_bundle(folder, kafka_settings, start_worker, tmp_path, monkeypatch):
    worker = start_worker(kafka_settings, write_feature_bundle(tmp_path / "first", {}))
    monkeypatch.setenv("LENDSTREAM_BROKER", kafka_settings.broker)
    monkeypatch.setenv("LENDSTREAM_PREFIX", kafka_settings.prefix)
    worker.wait_until_ready()
    notebook = nbformat.read(folder / "notebook.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    shown = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    for title in ("Feature search", "Model report", "Evaluation"):
        assert any(html.startswith("<iframe") and title in html for html in shown), title
    assert latest_deployment(kafka_settings).challenger is not None
    assert latest_deployment(kafka_settings).champion.version == ls.Bundle.load(folder / "notebook-bundle").version
