import polars as pl
import pytest

from lendstream.cli import main
from lendstream.config.features import velocities
from lendstream.features.defaults import default_features
from lendstream.features.offline.feature_table import feature_table
from tests.features.bank import bank_history
from tests.features.cases import as_history, parse


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    return bank_history(tmp_path_factory.mktemp("bank"), 100)


def read_by(features):
    return {name for feature in velocities(features).values() for name in [feature.by, *feature.fields]}


def test_defaults_follow_the_history_and_are_a_valid_config(bank):
    features = default_features(bank)
    assert parse({name: feature.model_dump() for name, feature in features.items()}) == features
    assert {"cash_out_count_90d", "amount_max_90d", "shop_distinct_90d"} <= features.keys()
    assert {feature.on for feature in velocities(features).values() if feature.by == "device_id"} == {"applications"}


def test_defaults_read_nothing_protected_or_excluded(bank):
    assert "gender" not in read_by(default_features(bank))
    assert read_by(default_features(bank, lambda name: name in ("amount", "device_id"))) == {
        "applicant_id", "action", "gender", "shop",
    }  # fmt: skip


def test_an_empty_history_gives_an_empty_table(tmp_path):
    history = as_history(tmp_path, [])
    features = default_features(history) | parse({"f": {"aggregate": "last", "field": "x", "window": "1d", "by": "y"}})
    assert feature_table(history, features).shape == (0, len(features) + 1)


def test_the_command_writes_the_table_and_keeps_an_existing_file(bank, tmp_path):
    arguments = ["features", str(bank.path), "--out", str(tmp_path / "table.parquet")]
    main(arguments)
    assert pl.read_parquet(tmp_path / "table.parquet").equals(feature_table(bank, default_features(bank)))
    with pytest.raises(SystemExit, match="already exists"):
        main(arguments)
