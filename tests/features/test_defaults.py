import json

import polars as pl
import pytest

from lendstream.cli import main
from lendstream.config import Config
from lendstream.config.features import velocities
from lendstream.features.defaults import default_features, prepare_features
from lendstream.features.offline.feature_table import feature_table
from lendstream.features.survey import learnt_placeholders
from tests.features.bank import bank_history
from tests.features.cases import START_MS, TOPICS, as_history, parse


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
    assert feature_table(history, features).shape == (0, len(features) + 3)


def test_the_command_writes_the_table_and_keeps_an_existing_file(bank, tmp_path):
    arguments = ["features", str(bank.path), "--out", str(tmp_path / "table.parquet")]
    main(arguments)
    expected = feature_table(bank, default_features(bank)).drop("applicant_id", "revision")
    assert pl.read_parquet(tmp_path / "table.parquet").equals(expected)
    with pytest.raises(SystemExit, match="already exists"):
        main(arguments)


def test_defaults_are_the_same_when_some_events_are_respelt(bank, tmp_path):
    def respelt(event):
        action = {"action": f" {event['action'].upper()}"} if "action" in event else {}
        return (
            event
            | action
            | {"attributes": {name.upper(): str(value).upper() for name, value in event.get("attributes", {}).items()}}
        )

    lines = [(topic, line) for topic in TOPICS for line in (bank.path / f"{topic}.jsonl").read_text().splitlines()]
    pairs = [(topic, json.loads(line)) for topic, line in lines]
    history = as_history(
        tmp_path, [(topic, respelt(event) if at % 4 == 3 else event) for at, (topic, event) in enumerate(pairs)]
    )
    features = default_features(bank)
    assert default_features(history) == features
    totals = {name: feature for name, feature in velocities(features).items() if feature.aggregate != "last"}
    assert feature_table(history, totals).equals(feature_table(bank, totals))


def applications_with(folder, shared, own):
    """Each of `shared` is given by that many people, and `own` more people each have a device of their own."""
    devices = [value for value, people in shared.items() for _ in range(people)] + [f"d{n}" for n in range(own)]
    common = {"event_id": "e", "application_id": "a"}
    events = [
        common | {"applicant_id": f"u{at}", "time": START_MS + at, "attributes": {"device_id": device}}
        for at, device in enumerate(devices)
    ]
    return as_history(folder, [("applications", event) for event in events])


@pytest.mark.parametrize(
    ("shared", "own", "expected"),
    [
        pytest.param({"WEB": 40, "web ": 20, "ring": 12}, 300, ["WEB"], id="a placeholder and a ring"),
        pytest.param({1234567: 700, "app": 100}, 200, [1234567, "app"], id="most people have one"),
        pytest.param({"unknown": 300, "ring": 25}, 300, [], id="a usual placeholder needs no learning"),
        pytest.param({"gmail": 450, "yahoo": 200, "aol": 100}, 250, [], id="e-mail domains"),
        pytest.param({f"shop{n}": 200 // n for n in range(1, 50)}, 100, [], id="retailers"),
        pytest.param({"ios": 500, "android": 500}, 0, [], id="two kinds"),
    ],
)
def test_placeholders_are_learnt_only_for_personal_identifiers(tmp_path, shared, own, expected):
    features = parse({"f": {"aggregate": "count", "on": "outcomes", "by": "device_id", "window": "1d"}})
    codes = {topic: {"device_id": expected} for topic in ("applications", "outcomes") if expected}
    assert learnt_placeholders(applications_with(tmp_path, shared, own), features) == codes


def test_placeholders_neither_hide_an_identifier_nor_look_like_a_ring(tmp_path):
    history = applications_with(tmp_path, {"web": 300, "unknown": 300, "lost": 5, "ring": 9}, 200)
    prepared = prepare_features(history, Config.model_validate({"fields": {"device_id": {"missing": ["LOST"]}}}))
    people = feature_table(*prepared)["applications_applicant_id_distinct_30d_by_device_id"]
    assert people.max() == 8
    assert people.null_count() == 605


def test_the_command_gives_the_standing_revision(tmp_path):
    common = {"applicant_id": "u", "application_id": "a"}
    pairs = [
        ("applications", common | {"event_id": "1", "time": START_MS}),
        ("activity", common | {"event_id": "2", "time": START_MS + 1, "action": "click"}),
        ("applications", common | {"event_id": "3", "time": START_MS + 2, "attributes": {"bureau": 700}}),
    ]
    (tmp_path / "config.toml").write_text('[features.clicks]\naggregate = "count"\nwindow = "1d"')
    folder = as_history(tmp_path / "history", pairs).path
    main(f"features {folder} --config {tmp_path}/config.toml --out {tmp_path}/table.parquet".split())
    assert pl.read_parquet(tmp_path / "table.parquet").to_dicts() == [{"application_id": "a", "clicks": 1}]
