import fcntl
import json
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.events.decoding import InvalidEventError, event_decoder
from lendstream.features.defaults import prepare_features
from lendstream.history.folder import READERS_LOCK
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.history.writer import write_history, write_manifest
from lendstream.times import now_ms
from tests.support.histories import DAY_MS, START_MS, event, write_lines

ROW = {"event_id": ["e"], "applicant_id": ["u"], "time": [START_MS], "action": ["login"]}


def events_of(history, topic="activity"):
    rows = history.scan(topic).sort("time", "event_id").collect().to_dicts()
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def ids_of(history, topic="activity"):
    return [row["event_id"] for row in events_of(history, topic)]


def open_table(folder, topic="activity", **columns):
    parquet.write_table(pa.table(ROW | columns), folder / f"{topic}.parquet")
    return History.open(folder)


def test_json_lines_may_mix_spellings_and_kinds(tmp_path):
    lines = [
        event(0, action="a", event_id="1", time="2020-09-13T14:26:40+02:00", attributes={"x": 1, "ok": True}),
        event(1, action="a", event_id="2", attributes={"x": "one", "gone": None}),
    ]
    (tmp_path / "activity.jsonl").write_text("\ufeff" + "\r\n \r\n".join(map(json.dumps, lines)), newline="")
    history = History.open(tmp_path)
    assert history.attributes("activity") == {"ok": {"flag"}, "x": {"number", "text"}}
    first, second = events_of(history)
    assert (first["time"], first["number:x"], first["flag:ok"], second["text:x"]) == (START_MS, 1, True, "one")
    assert (history.start_ms, history.complete_until_ms, history.notes) == (START_MS, START_MS + DAY_MS, [])


@pytest.mark.parametrize(
    "attributes",
    [
        [{"amount": 1.5, "nan": float("nan"), "inf": float("inf")}],
        pa.array([{"amount": 1.5}], pa.struct({"amount": pa.float32(), "nothing": pa.null()})),
        [{"amount": Decimal("1.50")}],
        pa.array([[("amount", 1.5), ("gone", None)]], pa.map_(pa.string(), pa.float64())),
        ['{"amount": 1.5}'],
    ],
)
def test_attributes_in_parquet(tmp_path, attributes):
    history = open_table(tmp_path, attributes=attributes)
    assert history.attributes("activity") == {"amount": {"number"}}
    assert events_of(history)[0]["number:amount"] == 1.5
    (piece,) = slices(history)
    assert json.loads(piece.messages["activity"]["message"][0])["attributes"] == {"amount": 1.5}


@pytest.mark.parametrize(
    "time",
    [
        ["2020-09-13T12:26:40Z"],
        pa.array([START_MS * 10**6 + 999], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([START_MS], pa.uint64()),
    ],
)
def test_times_in_parquet(tmp_path, time):
    assert events_of(open_table(tmp_path, time=time))[0]["time"] == START_MS


def test_a_time_without_a_zone_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"activity\.parquet.*zone"):
        open_table(tmp_path, time=pa.array([START_MS], pa.timestamp("ms")))


def test_attribute_names_are_not_patterns(tmp_path):
    history = open_table(tmp_path, attributes=[{"*": 1, "^.*$": "a", 'q"\n': True}], row=[7])
    assert history.attributes("activity") == {"*": {"number"}, "^.*$": {"text"}, 'q"\n': {"flag"}}


def test_json_text_cannot_replace_a_field(tmp_path):
    assert events_of(open_table(tmp_path, attributes=['{}, "applicant_id": "other"']))[0]["applicant_id"] == "u"


def test_periods_written_by_pandas(tmp_path):
    table = pl.DataFrame([event(0, application_id="a", outcome="overdue", period=p) for p in (2.0, float("nan"), 1.5)])
    write_history(tmp_path, {"outcomes": table})
    assert [row.get("period") for row in events_of(History.open(tmp_path), "outcomes")] == [2, None]


def test_consent_in_parquet_may_have_gaps(tmp_path):
    rows = [event(0, consent={"sms": True, "email": None}), event(1, time_zone="Nowhere")]
    write_history(tmp_path, {"applicants": pl.DataFrame(rows)})
    assert ids_of(History.open(tmp_path), "applicants") == [rows[0]["event_id"]]


def test_applicants_in_parquet_are_checked_as_the_decoder_would(tmp_path):
    rows = [
        event(0, time_zone="Europe/Prague", erase=False, consent={"sms": True}),
        event(1, time_zone="Prague"),
        event(2, "v", erase=True),
    ]
    for name, consent, kept in [("flags", True, 1), ("texts", "yes", 0)]:
        rows[0]["consent"] = {"sms": consent}
        write_history(tmp_path / name, {"applicants": pl.DataFrame(rows)})
        history = History.open(tmp_path / name)
        assert ids_of(history, "applicants") == [row["event_id"] for row in rows[:kept]]
        assert "row 2: `time_zone` is 'Prague'" in history.notes[0]
        assert history.audit.erasures["applicant_id"].to_list() == ["v"]


def test_an_attribute_that_only_a_late_row_has_is_found(tmp_path):
    rows = [event(day, action="a", attributes={"early": 1, "late": day or None}) for day in range(2)]
    write_history(tmp_path, {"activity": pl.DataFrame(rows)})
    assert History.open(tmp_path).attributes("activity") == {"early": {"number"}, "late": {"number"}}


IDS = st.sampled_from(["a", "b", "c", "é" * 512, "x" * 513, "", None])
ROWS = st.fixed_dictionaries(
    {
        "event_id": IDS,
        "applicant_id": st.sampled_from(["u", "v", " Null", None]),
        "time": st.sampled_from([START_MS, START_MS + 1, START_MS + 2, -(10**13), 10**14, 10**9, None]),
        "action": st.text(max_size=3),
        "attributes": st.fixed_dictionaries(
            {
                "n": st.sampled_from([None, 1, 2**53, 2**53 + 1]),
                "f": st.none() | st.floats(allow_nan=False, allow_infinity=False),
                "t": st.none() | st.text(max_size=3) | st.just("x" * 60_000),
            }
        ),
    }
)
SCHEMA = {
    **dict.fromkeys(["event_id", "applicant_id", "action"], pl.String),
    "time": pl.Int64,
    "attributes": pl.Struct({"n": pl.Int64, "f": pl.Float64, "t": pl.String}),
}


def accepted(messages):
    kept = {}
    for message in messages:
        try:
            found = event_decoder("activity")(message)
        except InvalidEventError:
            continue
        key = found.applicant_id, found.event_id
        if found.time < now_ms() and (key not in kept or found.time < kept[key][2]):
            kept[key] = (*key, found.time, found.action, *map((found.attributes or {}).get, "nft"))
    return set(kept.values())


@settings(max_examples=15)
@given(st.lists(ROWS, min_size=1, max_size=25))
def test_scan_and_slices_hold_what_the_decoder_accepts(tmp_path_factory, rows):
    typed = tmp_path_factory.mktemp("typed")
    pl.DataFrame(rows, schema=SCHEMA).write_parquet(typed / "activity.parquet")
    expected = accepted(json.dumps(row).encode() for row in rows)
    names = "applicant_id", "event_id", "time", "action", "number:n", "number:f", "text:t"
    for folder in (typed, write_lines(tmp_path_factory.mktemp("lines"), activity=rows)):
        history = History.open(folder)
        assert {tuple(map(row.get, names)) for row in events_of(history)} == expected
        messages = [message for piece in slices(history) for message in piece.messages["activity"]["message"]]
        assert len(messages) == len(rows)
        assert accepted(messages) == expected


@pytest.mark.parametrize("columns", [{"event_id": [7]}, {"attributes": [{"deep": {"x": 1}}]}, {"action": [None]}])
def test_wrongly_typed_parquet_is_left_out_with_its_cause(tmp_path, capsys, columns):
    assert events_of(open_table(tmp_path, **columns)) == []
    assert next(iter(columns)) in capsys.readouterr().err


def test_the_user_is_told_the_line_and_the_cause(history_of):
    history = history_of(activity=[event(0, action="a"), event(0), event(0, action="a", time=now_ms() + 400_000)])
    (note,) = history.notes
    assert "row 2: Object missing required field `action`" in note
    assert "row 3: `time` is over five minutes ahead" in note
    assert history.complete_until_ms == START_MS


def test_repeats_are_per_topic_and_applicant(history_of):
    first = event(2, event_id="x", action="first", attributes={"n": 1})
    history = history_of(
        activity=[
            first | {"time": first["time"] + 1, "action": "another event"},
            first,
            first | {"attributes": {"N": "1.0"}},
            first | {"attributes": {"n": 2}},
            event(3, "other", event_id="x", action="kept"),
        ],
        applications=[event(1, event_id="x", application_id="a")],
    )
    assert [(row["action"], row.get("number:n")) for row in events_of(history)] == [("first", 1), ("kept", None)]
    assert ids_of(history, "applications") == ["x"]
    assert (history.audit.repeats, history.audit.reused_ids) == (1, 2)


def test_an_erasure_with_a_wrong_time_is_honoured(history_of):
    history = history_of(
        activity=[event(0, who, action=who) for who in "uv"], applicants=[event(0, erase=True, time=1_700_000_000)]
    )
    assert [row["action"] for row in events_of(history)] == ["v"]
    assert history.complete_until_ms == START_MS


def test_erased_people_are_left_out_up_to_their_request(history_of):
    history = history_of(
        activity=[event(day, who, action=f"{who}{day}", event_id=f"{day % 2}") for day, who in enumerate("uvu")],
        applicants=[event(1, erase=True), event(1, "v", erase=False)],
        interventions=[event(0, id="gone"), event(2, id="kept")],
    )
    assert [row["action"] for row in events_of(history)] == ["v1", "u2"]
    assert history.outputs("interventions").collect()["id"].to_list() == ["kept"]


def test_parts_and_several_histories_read_as_one(tmp_path):
    shared = event(1, action="both")
    old = write_lines(tmp_path / "old[1]", activity=[event(0, action="old", attributes={"x": 1}), shared])
    parts = write_lines(tmp_path / "new" / "activity" / "day", first=[shared], _draft=[event(5, action="draft")])
    pl.DataFrame([event(2, action="new", attributes={"x": "a"})]).write_parquet(parts / "second.parquet")
    history = History.open(old, tmp_path / "new")
    assert [row["action"] for row in events_of(history)] == ["old", "both", "new"]
    assert history.attributes("activity") == {"x": {"number", "text"}}
    assert history.spans == ((START_MS, START_MS + 2 * DAY_MS),)
    assert history.before(START_MS + DAY_MS).attributes("activity") == {"x": {"number"}}


def test_outputs_read_alike_from_both_formats(tmp_path):
    score = {"id": "s", "applicant_id": "u", "time": "2020-09-13T12:26:40.000Z", "p_default": 0.5, "features": {"n": 1}}
    lines = write_lines(tmp_path / "lines", **{"credit-scores": [score, score]})
    table = pl.DataFrame([score | {"time": datetime(2020, 9, 13, 12, 26, 40, tzinfo=UTC)}])
    write_history(tmp_path / "table", {"credit-scores": table})
    for folder in (lines, tmp_path / "table"):
        found = History.open(folder).outputs("credit-scores").select("time", "p_default", "features", "model")
        assert found.collect().rows() == [(START_MS, 0.5, '{"n":1}', None)]


def test_empty_and_absent_files(tmp_path):
    (tmp_path / "activity.jsonl").touch()
    (tmp_path / "outcomes.parquet").touch()
    history = History.open(tmp_path)
    assert [events_of(history, topic) for topic in ("activity", "applications", "outcomes")] == [[], [], []]
    assert list(slices(history)) == []


@pytest.mark.parametrize("spelt", ["2020-09-13T12:26:40Z", '"2020-09-13T14:26:40+02:00"', str(START_MS)])
def test_complete_until(tmp_path, spelt):
    write_lines(tmp_path, activity=[event(-9, action="a")])
    (tmp_path / "history.toml").write_text(f"complete_until = {spelt}")
    assert History.open(tmp_path).complete_until_ms == START_MS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("loans.csv", "a", "not a history"),
        ("history.toml", "format = 3", "Upgrade"),
        ("history.toml", "complete_until = 2020-01-01T00:00:00", "timezone"),
        ("activity.parquet", "not Parquet, but long enough", "cannot be read"),
    ],
)
def test_folders_that_cannot_be_read(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        History.open(tmp_path)


def test_the_size_limit_applies_to_the_escaped_message(tmp_path):
    assert len(events_of(open_table(tmp_path, attributes=[{"text": "x" * 200_000}]))) == 1
    assert "the limit is" in open_table(tmp_path, attributes=[{"text": "\0" * 200_000}]).notes[0]


def test_a_bad_output_record_is_named(history_of):
    history = history_of(interventions=[event(0), event(1, replayed="no")])
    with pytest.raises(UserError, match=r"interventions\.jsonl row 2.*replayed"):
        history.outputs("interventions")


def test_parts_cannot_be_rewritten_while_a_history_is_open(tmp_path):
    write_lines(tmp_path, activity=[event(0, action="a")])
    (tmp_path / READERS_LOCK).parent.mkdir()
    with (tmp_path / READERS_LOCK).open("w") as lock:
        history = History.open(tmp_path)
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        del history
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_missing_codes_are_null_in_any_spelling(tmp_path):
    write_lines(tmp_path, activity=[event(0, action="a", attributes={"x": x}) for x in (-9999, " -9999.0", 7, 8, "?")])
    write_manifest(tmp_path, None, missing={"activity": {"X": ["-9999"]}}, whole_from_start=True)
    history = History.open(tmp_path).with_missing({"activity": {"x": [8]}})
    assert history.whole_from_start
    assert history.missing == {"activity": {"X": ["-9999"], "x": [8]}}
    assert [row.get("number:x", row.get("text:x")) for row in events_of(history)] == [None, None, 7, None, "?"]


def written(folder, form, **topics):
    """Opens these events as JSON Lines, or as Parquet with integer times and a struct of attributes."""
    if form == "lines":
        return History.open(write_lines(folder, **topics))
    for topic, events in topics.items():
        pl.DataFrame(events, infer_schema_length=None).write_parquet(folder / f"{topic}.parquet")
    return History.open(folder)


both_forms = pytest.mark.parametrize("form", ["lines", "parquet"])


@both_forms
@pytest.mark.parametrize(("unit", "scale"), [("seconds", 1), ("microseconds", 10**6), ("nanoseconds", 10**9)])
def test_times_in_another_unit_are_left_out_with_the_cause(tmp_path, form, unit, scale):
    rows = [event(0, action="right"), event(0, action="wrong", time=1_700_000_000 * scale)]
    history = written(tmp_path, form, activity=rows)
    assert [row["action"] for row in events_of(history)] == ["right"]
    assert f"row 2: `time` looks like epoch {unit}" in history.notes[0]
    assert history.start_ms == START_MS


@pytest.mark.parametrize(("form", "days"), [("lines", [0, 5, 400]), ("parquet", [5, 60]), ("timestamps", [5, 6])])
def test_a_history_that_counts_from_1970_opens_and_replays_whole(tmp_path, form, days):
    rows = [event(0, action="a", time=day * DAY_MS) for day in days]
    if form == "timestamps":
        write_history(tmp_path, {"activity": pl.DataFrame(rows)})
    history = History.open(tmp_path) if form == "timestamps" else written(tmp_path, form, activity=rows)
    times = [row["time"] for row in rows]
    assert [row["time"] for row in events_of(history)] == times
    messages = [message for piece in slices(history) for message in piece.messages["activity"]["message"]]
    assert [event_decoder("activity")(message).time for message in messages] == times


def test_an_end_in_epoch_seconds_is_refused(tmp_path):
    write_lines(tmp_path, activity=[event(0, action="a")])
    (tmp_path / "history.toml").write_text("complete_until = 1700000000")
    with pytest.raises(UserError, match="epoch seconds"):
        History.open(tmp_path)


def test_training_dates_events_that_are_known_only_by_day_at_its_end(tmp_path):
    midnight = 18_500 * DAY_MS
    payments = [event(0, action="pay", time=midnight + day * DAY_MS) for day in range(20)]
    for time, count in [(midnight + 1234, 1), (midnight, 0)]:
        history = written(tmp_path, "lines", activity=payments, applications=[event(0, application_id="a", time=time)])
        assert sum("at exactly 00:00 UTC" in note for note in history.notes) == count
        times = prepare_features(history, Config(), {}).history.scan("activity").collect()["time"]
        assert times.min() == midnight + count * (DAY_MS - 1)


@both_forms
def test_placeholder_ids_join_nobody(tmp_path, form):
    history = written(
        tmp_path,
        form,
        activity=[event(0, action="a", application_id="NULL"), event(1, "undefined", action="a", application_id="a")],
        applications=[event(0, "0", application_id="0"), event(1, application_id="None")],
    )
    assert [(row["applicant_id"], row.get("application_id")) for row in events_of(history)] == [("u", None)]
    assert [row["applicant_id"] for row in events_of(history, "applications")] == ["0"]


@both_forms
def test_spellings_of_a_name_are_one_attribute(tmp_path, form):
    sent = [{"Amount": 1}, {"amount": 2}, {"amount": 3, "AMOUNT ": "x"}, {"AMOUNT ": "4"}, {"amount": 5}]
    history = written(
        tmp_path, form, activity=[event(day, action="a", attributes=each) for day, each in enumerate(sent)]
    )
    assert history.attributes("activity") == {"amount": {"number", "text"}}
    values = history.scan("activity").sort("time").select("number:amount", "text:amount").collect().rows()
    assert values == [(1, None), (2, None), (3, None), (None, "4"), (5, None)]
    assert history.scan("activity", ["aMount"]).select(pl.sum("number:aMount")).collect().item() == 11


def test_rare_attributes_take_no_columns_and_are_not_lost(history_of):
    dump = {f"k{index}": (index, str(index), True)[index % 3] for index in range(600)}
    rows = [event(1, application_id=f"a{index}", attributes={"amount": index}) for index in range(200)]
    history = history_of(applications=[*rows, event(2, application_id="dump", attributes=dump)])
    (part,) = history.audit.topics["applications"].parts
    assert len(part.source.collect_schema()) < 20
    assert history.common_attributes("applications") == {"amount": {"number"}}
    assert len(history.attributes("applications")) == 601
    rare = history.scan("applications").select("number:k3", "text:k4", "flag:k5").drop_nulls()
    assert rare.collect().rows() == [(3, "4", True)]
    assert [each.attributes for each in history.submissions("dump")] == [dump]


def test_a_code_of_zero_leaves_a_false_flag(history_of):
    history = history_of(activity=[event(0, action="a", attributes={"x": False})])
    assert events_of(history.with_missing({"activity": {"x": [0]}}))[0]["flag:x"] is False
