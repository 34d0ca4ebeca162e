import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from lendstream.cli import main
from lendstream.errors import UserError
from lendstream.history.reader import History
from lendstream.models.bundle import Bundle
from lendstream.models.reference import Distribution
from tests.models.credit.loans import applicants, lend


@pytest.fixture
def copied(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


def test_a_bundle_holds_both_models_and_a_reference(bundle, history):
    loaded = Bundle.load(bundle)
    assert loaded.credit and loaded.dropoff and set(loaded.summary) == {"credit", "dropoff"}
    assert loaded.trained_until_ms == History.open(history).complete_until_ms
    assert set(loaded.reference.scores) == {"p_approve", "p_draw", "p_default", "p_dropoff"}
    assert set(loaded.reference.features) == set(loaded.features)
    assert "income" in loaded.reference.fields and "gender" not in loaded.reference.fields
    assert {path.suffix for path in bundle.rglob("*.*")} == {".json", ".onnx", ".html"}


def test_the_same_history_and_seed_give_the_same_version(bundle, history, tmp_path, capsys):
    main(["train", str(shutil.copytree(history, tmp_path / "moved")), "--out", str(tmp_path / "again")])
    assert capsys.readouterr().out == f"{Bundle.load(bundle).version}\n"


def test_serving_needs_no_library_of_training_or_importing(bundle):
    absent = ["torch", "xgboost", "sklearn", "scipy", "onnx", "lendstream.history.mapping"]
    script = (
        f"import sys, pathlib; sys.modules.update(dict.fromkeys({absent}));"
        "from lendstream.config import Config; from lendstream.engine.policy.assessment import Assessor, Bundle, Case;"
        "print(Assessor(Bundle.load(pathlib.Path(sys.argv[1])), Config()).assess([Case({}, {})])[0].p_default)"
    )
    assert 0 < float(subprocess.check_output([sys.executable, "-c", script, bundle])) < 1


def test_any_changed_or_missing_file_is_refused(copied):
    for path in [path for path in copied.rglob("*") if path.is_file()]:
        whole = path.read_bytes()
        middle = len(whole) // 2
        for damaged in (whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(UserError, match="is damaged"):
                Bundle.load(copied)
        path.unlink()
        with pytest.raises(UserError, match=path.name):
            Bundle.load(copied)
        path.write_bytes(whole)
    assert Bundle.load(copied).path == copied


def test_a_newer_format_and_a_wrong_path_are_refused(copied):
    (copied / "bundle.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        Bundle.load(copied)
    with pytest.raises(UserError, match="no such folder"):
        Bundle.load(copied / "absent")


def test_train_replaces_only_a_bundle_and_only_when_told(copied, tmp_path):
    history = lend(tmp_path / "history", applicants(30), kinds=()).path
    version = Bundle.load(copied).version
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["train", str(history), "--out", str(copied)])
    assert Bundle.load(copied).version == version
    with pytest.raises(SystemExit, match="is not a bundle"):
        main(["train", str(history), "--out", str(history), "--overwrite"])
    main(["train", str(history), "--out", str(copied), "--overwrite"])
    empty = Bundle.load(copied)
    assert empty.credit is None and empty.dropoff is None
    assert "No credit model" in " ".join(empty.notes) and "No drop-off model" in " ".join(empty.notes)


@pytest.mark.parametrize(
    "values",
    [
        [*np.random.default_rng(0).integers(7, size=200).astype(float), None, float("inf")],
        ["a"] * 30 + ["b"] * 12 + ["someone@example.org", None],
        [True] * 15 + [False] * 15,
        [None] * 5,
    ],
)
def test_a_distribution_bins_its_own_values_as_it_counted_them(values):
    distribution = Distribution.model_validate_json(Distribution.of(pl.Series(values)).model_dump_json())
    counts = np.bincount([distribution.bin(value) for value in values], minlength=len(distribution.shares))
    assert counts / len(values) == pytest.approx(distribution.shares)
    assert "someone@example.org" not in distribution.categories
