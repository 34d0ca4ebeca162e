import json

import pytest
from pydantic import ValidationError

from lendstream.config.labels import LabelSettings
from lendstream.errors import UserError
from lendstream.events import Intervention
from lendstream.history import spool
from lendstream.history.journeys import journey_ends
from lendstream.history.mapping.summary import describe_import
from lendstream.history.reader import History

LOANS = """
time_zone = "UTC"
tables.t.file = "t.csv"
[applications]
table = "t"
application_id = "loan"
applicant_id = "person"
time = "day"
[outcomes]
table = "t"
application_id = "loan"
outcome = { column = "status", values = { good = ["approved", "repaid"], bad = "overdue", open = [] } }
"""
BOOK = "loan,person,day,status,late\na,u,2024-01-01,GOOD,0\nb,u,2024-02-01,bad,2\nc,v,2024-03-01,open,\n"
ACTIONS = """
time_zone = "UTC"
tables.t.file = "t.csv"
[activity]
table = "t"
time = "time"
action = "action"
"""


def test_undated_defaults_are_known_only_at_the_end(imported):
    rows = imported(LOANS + 'period = "late"', {"t.csv": BOOK}).rows(
        "outcomes", "outcome", "applicant_id", "time", "period"
    )
    assert sorted(rows) == [
        ("approved", "u", "2024-01-01 00:00:00", None),
        ("overdue", "u", "2024-03-01 00:00:00", 2),
        ("repaid", "u", "2024-03-01 00:00:00", None),
    ]


def test_an_unknown_outcome_stops_the_import(imported):
    with pytest.raises(UserError, match=r"row 4.*'sold'.*outcome\.values"):
        imported(LOANS, {"t.csv": BOOK.replace("open", "sold")})


def test_one_id_tells_a_rows_outcomes_apart(imported):
    ids = imported(LOANS + 'event_id = "loan"', {"t.csv": BOOK}).rows("outcomes", "event_id")
    assert sorted(ids) == [("a:approved",), ("a:repaid",), ("b",)]


def test_a_later_export_keeps_the_ids_of_an_earlier_one(imported):
    first, later = (imported(LOANS, {"t.csv": text}) for text in (BOOK, BOOK + "d,w,2024-04-01,bad,1\n"))
    assert set(first.rows("outcomes", "event_id")) < set(later.rows("outcomes", "event_id"))


def test_identical_rows_stay_separate_events(imported):
    result = imported(ACTIONS + 'applicant_id = "who"', {"t.csv": "who,time,action\n" + "u,2024-01-01,pay\n" * 3})
    assert len(set(result.rows("activity", "event_id"))) == 3
    assert result.findings.counts["identical"] == 2


def test_order_settles_equal_times(imported):
    text = "who,time,action\n" + "".join(f"u,2024-01-01,{step}\n" for step in range(12))
    result = imported(ACTIONS + 'applicant_id = "who"\norder = "#row"', {"t.csv": text})
    assert result.rows("activity", "action") == [(str(step),) for step in range(12)]


def test_a_wide_table(imported):
    mapping = """
    applicant_id = "who"
    wide.offsets = [-1, -2]
    attributes = { bill = { kind = "number", column = ["feb", "jan"] }, card = "text" }
    """
    text = "who,time,action,card,jan,feb\nu,2024-03-31,bill,gold,1,2\nv,2024-03-01,bill,blue,,3\n"
    assert imported(ACTIONS + mapping, {"t.csv": text}).rows("activity", "applicant_id", "time", "attributes") == [
        ("u", "2024-01-31 23:59:59.999", {"bill": 1, "card": "gold"}),
        ("v", "2024-02-01 23:59:59.999", {"bill": 3, "card": "blue"}),
        ("u", "2024-02-29 23:59:59.999", {"bill": 2, "card": "gold"}),
    ]


@pytest.mark.parametrize("bucket_cells", [spool.BUCKET_CELLS, 12])
def test_visitors_join_their_applicants(imported, monkeypatch, bucket_cells):
    monkeypatch.setattr(spool, "BUCKET_CELLS", bucket_cells)
    mapping = """
    visitor_id = "cookie"
    applicant_id = "user"
    [tables.links]
    file = "links.csv"
    [visitors]
    table = "links"
    visitor_id = "cookie"
    applicant_id = "user"
    """
    clicks = ["listed,", "learnt,", "learnt,v", "shared,", "shared,u", "shared,", "stranger,"]
    text = "cookie,user,time,action\n" + "".join(f"{who},2024-01-0{day},a\n" for day, who in enumerate(clicks, 1))
    result = imported(ACTIONS + mapping, {"t.csv": text, "links.csv": "cookie,user\nlisted,u\nshared,v\nunseen,w\n"})
    assert sorted(result.rows("activity", "time", "applicant_id")) == [
        (f"2024-01-0{day} 23:59:59.999", who)
        for day, who in [
            (1, "u"),
            (2, "v"),
            (2, "visitor:learnt"),
            (3, "v"),
            (4, "v"),
            (5, "u"),
            (6, "visitor:shared"),
            (7, "visitor:stranger"),
        ]
    ]
    assert [result.findings.counts[name] for name in ("visitors", "matched_visitors", "shared_visitors")] == [5, 4, 1]


def test_a_journey_that_names_its_applicant_late_is_one_journey(imported):
    text = "loan,who,time,action\na,,2024-01-01,start\na,u,2024-01-02,login\nb,,2024-01-03,start\n"
    result = imported(ACTIONS + 'application_id = "loan"\napplicant_id = "who"', {"t.csv": text})
    assert result.rows("activity", "applicant_id") == [("u",), ("u",), ("b",)]


def journeys(imported, settings, clicks, submitted, application_settings=""):
    mapping = f"""
    applicant_id = "who"
    {settings}
    [tables.loans]
    file = "loans.csv"
    [applications]
    table = "loans"
    applicant_id = "who"
    application_id = "loan"
    time = "time"
    {application_settings}
    """
    files = {
        "t.csv": "who,session,time,action\n" + "".join(f"u,{s},2024-01-01 {time},a\n" for s, time in clicks),
        "loans.csv": "who,session,time,loan\n"
        + "".join(f"u,{s},2024-01-01 {time},{loan}\n" for s, time, loan in submitted),
    }
    result = imported(ACTIONS + mapping, files)
    dropped = journey_ends(History.open(result.path), LabelSettings()).select("application_id", "dropped").collect()
    completed = dropped.filter(dropped=False)["application_id"].to_list()
    return [(journey, journey in completed) for journey in result.table("activity")["application_id"]]


def test_journeys_by_a_gap_of_silence(imported):
    clicks = [("", time) for time in ("08:00", "08:30", "10:00", "10:10", "10:21", "12:00", "12:10", "15:00")]
    submitted = [("", "10:20", "a"), ("", "12:05", "b"), ("", "12:15", "c"), ("", "15:31", "d")]
    at_8, at_10, at_12, at_15 = (f"visit:u:{1704067200000 + hour * 3600000}" for hour in (8, 10, 12, 15))
    assert journeys(imported, 'journey.gap = "30m"', clicks, submitted) == [
        *[(at_8, False)] * 2,
        *[(at_10, True)] * 2,
        (None, False),
        (at_12, True),
        (None, False),
        (at_15, False),
    ]


def test_journeys_by_session(imported):
    clicks = [("s1", "08:00"), ("s2", "09:00"), ("s2", "11:00"), ("s3", "11:05")]
    submitted, setting = [("s2", "11:10", "a")], 'journey.session = "session"'
    earlier = [("visit:u:s1", False), ("visit:u:s2", True), ("visit:u:s2", True)]
    assert journeys(imported, setting, clicks, submitted) == [*earlier, ("visit:u:s3", True)]
    assert journeys(imported, setting, clicks, submitted, 'session = "session"') == [*earlier, ("visit:u:s3", False)]


def test_cut_leaves_out_the_end_of_a_journey(imported):
    clicks = [("a", time) for time in ("09:58", "09:59", "10:01")]
    submitted = [("", "10:05", "a"), ("", "10:00", "a")]
    assert journeys(imported, 'application_id = "session"\ncut = "1m"', clicks, submitted, "once = true") == [
        ("a", True)
    ]


def test_consent_and_past_interventions(imported):
    mapping = """
    time_zone = "UTC"
    tables.t.file = "t.csv"
    [applicants]
    table = "t"
    applicant_id = "who"
    time = "time"
    time_zone = "zone"
    consent = { email = "mail_ok" }
    [interventions]
    table = "t"
    application_id = "who"
    time = "time"
    status = { column = "mail_ok", values = { yes = "send", no = "holdout" } }
    """
    result = imported(mapping, {"t.csv": "who,time,zone,mail_ok\nu,2024-01-01,Europe/Rome,yes\nv,2024-01-02,,no\n"})
    assert result.rows("applicants", "time_zone", "consent") == [
        ("Europe/Rome", {"email": True}),
        (None, {"email": False}),
    ]
    history = History.open(result.path)
    records = history.outputs("interventions").sort("time").collect().to_dicts()
    records = [record | {"fields": json.loads(record["fields"])} for record in records]
    assert [Intervention.model_validate(record).arm for record in records] == ["contact", "holdout"]
    assert history.notes == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (('bad = "overdue"', 'bad = "late"'), "expected one of approved"),
        (('table = "t"', 'table = "x"'), r"no \[tables\.x\]"),
        (('"UTC"', '"CEST"'), "IANA"),
        (('time = "day"', 'time = "day"\nattributes.x = { kind = "number", column = ["a", "b"] }'), "wide"),
        (('time = "day"', 'time = { column = "day", plus = 1 }'), "`unit`"),
        (('time = "day"', 'time = { column = "day", format = "%F %Z" }'), "%Z"),
        (('time = "day"', 'tiem = "day"'), "tiem"),
    ],
)
def test_mistakes_in_a_mapping(imported, change, message):
    with pytest.raises(ValidationError, match=message):
        imported(LOANS.replace(*change), {})


@pytest.mark.parametrize("formula", ["CAST(status AS INT)", "1 +", "nothing(day)", "x", "*"])
def test_mistakes_in_a_formula(imported, formula):
    with pytest.raises(UserError, match=r"derive\.x"):
        imported(f'tables.t.derive.x = "{formula}"' + LOANS, {"t.csv": BOOK})


def test_an_id_used_for_different_events_is_reported(imported):
    text = "id,who,time,action\n1,u,2024-01-01,a\n1,u,2024-01-01,a\n1,u,2024-01-02,a\n1,v,2024-01-03,a\n"
    audit = History.open(imported(ACTIONS + 'applicant_id = "who"\nevent_id = "id"', {"t.csv": text}).path).audit
    assert (audit.repeats, audit.reused_ids) == (1, 1)


PAYMENTS = """
time_zone = "{zone}"
tables = {{ loans.file = "loans.csv", payments.file = "payments.csv" }}
applications = {{ table = "loans", applicant_id = "who", application_id = "#row", time = "time" }}
activity = {{ table = "payments", applicant_id = "who", action.value = "pay", time = "time" }}
"""


def timed(*times):
    return "who,time\n" + "".join(f"u,{time}\n" for time in times)


@pytest.mark.parametrize(
    ("applied", "paid", "zone", "expected"),
    [
        ("2024-01-05 10:00", "2024-01-05", "Europe/Prague", "2024-01-05 22:59:59.999"),
        ("2024-01-05 10:00", "2024-01-05 00:00:00", "UTC", "2024-01-05 23:59:59.999"),
        ("2024-01-05 10:00", "2024-01-05T00:00:00+09:00", "UTC", "2024-01-05 14:59:59.999"),
        ("2024-01-05", "Jan-2024", "UTC", "2024-01-31 23:59:59.999"),
        # The next midnight was skipped.
        ("2018-11-03 10:00", "2018-11-03", "America/Sao_Paulo", "2018-11-04 02:59:59.999"),
        # A window ends just before its application, so these need not move.
        ("2024-01-05", "2024-01-05", "UTC", "2024-01-05 00:00:00"),
        ("2024-01-05", "2024-01-05 09:00", "UTC", "2024-01-05 09:00:00"),
        # The history ends with its last application.
        ("2024-06-01 10:00", "2024-06-01", "UTC", "2024-06-01 10:00:00"),
    ],
)
def test_no_application_sees_an_event_that_may_have_followed_it(imported, applied, paid, zone, expected):
    files = {"loans.csv": timed(applied, "2024-06-01"), "payments.csv": timed(paid)}
    assert imported(PAYMENTS.format(zone=zone), files).rows("activity", "time") == [(expected,)]


def test_a_chance_midnight_among_real_times_stays(imported):
    times = ["2024-01-05 00:00:00", "2024-01-05 09:12:00"]
    files = {"loans.csv": timed("2024-01-05 10:00", "2024-06-01"), "payments.csv": timed(*times)}
    assert imported(PAYMENTS.format(zone="UTC"), files).table("activity")["time"].to_list() == times


def test_an_event_keeps_its_id_wherever_in_its_day_it_is_put(imported):
    first, second = (
        imported(PAYMENTS.format(zone="UTC"), {"loans.csv": timed(time), "payments.csv": timed("2024-01-05")})
        for time in ("2024-01-05", "2024-01-05 10:00")
    )
    assert first.rows("activity", "event_id") == second.rows("activity", "event_id")


def test_an_erasure_dated_by_day_covers_that_day(imported):
    mapping = PAYMENTS.format(zone="UTC")
    mapping += '\napplicants = { table = "loans", applicant_id = "who", time = "time", erase.value = "true" }'
    files = {"loans.csv": timed("2024-01-05"), "payments.csv": timed("2024-01-05 09:00", "2024-01-06 09:00")}
    assert len(History.open(imported(mapping, files).path).scan("activity").collect()) == 1


@pytest.mark.parametrize("nobody", ["NA", "n/a", "None", ""])
def test_rows_with_no_customer_stay_apart(imported, nobody):
    result = imported(LOANS, {"t.csv": BOOK.replace(",u,", f",{nobody},").replace("open", "NA")})
    assert result.rows("applications", "applicant_id") == [("a",), ("b",), ("v",)]
    assert "empty applicant_id, each a new person's unless another row links it: 2" in describe_import(
        result.findings, History.open(result.path)
    )


@pytest.mark.parametrize("nobody", ["undefined", "unknown", "00000000-0000-0000-0000-000000000000"])
def test_a_placeholder_for_the_customer_stops_the_import_until_it_is_declared(imported, nobody):
    files = {"t.csv": BOOK.replace(",u,", f",{nobody},")}
    with pytest.raises(UserError, match=f'row 2, column "person".*missing = "{nobody}"'):
        imported(LOANS, files)
    mended = imported(LOANS.replace('"person"', f'{{ column = "person", missing = "{nobody}" }}'), files)
    assert mended.rows("applications", "applicant_id") == [("a",), ("b",), ("v",)]


def test_a_zero_that_most_rows_share_is_no_customer(imported):
    text = BOOK + "".join(f"{loan},0,2024-04-01,open,\n" for loan in range(10))
    with pytest.raises(UserError, match=r"applicant '0' has 10 rows.*missing = \"0\""):
        imported(LOANS, {"t.csv": text})
    mended = imported(LOANS.replace('"person"', '{ column = "person", missing = "0" }'), {"t.csv": text})
    assert mended.table("applications")["applicant_id"].n_unique() == 12


def test_many_rows_that_make_few_applications_stop_the_import(imported):
    text = "loan,person,day,status\n" + "".join(f"{day % 2},u,2024-01-{day},open\n" for day in range(10, 22))
    with pytest.raises(UserError, match="12 different rows make only 2 applications"):
        imported(LOANS, {"t.csv": text})
    assert (
        len(imported(LOANS.replace('time = "day"', 'time = "day"\nonce = true'), {"t.csv": text}).rows("applications"))
        == 2
    )


def test_versions_of_one_day_keep_the_order_of_their_rows(imported):
    text = "loan,person,day,status,amount\n" + "".join(f"a,u,2024-01-01,open,{amount}\n" for amount in (5, 1, 9, 3))
    result = imported(LOANS.replace('time = "day"', 'time = "day"\nattributes.amount = "number"'), {"t.csv": text})
    assert History.open(result.path).scan("applications").sort("revision").collect()["number:amount"].to_list() == [
        5,
        1,
        9,
        3,
    ]


def test_missing_codes_match_by_meaning_and_reach_the_manifest(imported):
    mapping = """
    missing = ["-9999", "none given"]
    tables.t = { file = "t.csv", derive.zero = "CAST(0 AS INT)" }
    [applications]
    table = "t"
    application_id = "#row"
    time = { value = 2024-01-01T00:00:00Z, plus = "#row", unit = "minutes" }
    attributes = { score = "number", age = { kind = "number", missing = -1 }, job = "text", zero = "number" }
    """
    text = "score;age;job\n-9999.0;-1,0;None Given\n-9.999,00;-1.000;cook\n-1,0;30,5;-9999\n"
    result = imported(mapping, {"t.csv": text})
    assert result.table("applications")["attributes"].struct.unnest().drop("zero").rows() == [
        (None, None, None),
        (None, -1000, "cook"),
        (-1, 30.5, None),
    ]
    assert History.open(result.path).missing == {
        "applications": {
            "score": [-9999, "none given"],
            "age": [-1, -9999, "none given"],
            "job": ["-9999", "none given"],
        }
    }


def test_statuses_and_conditions_match_in_any_spelling(imported):
    mapping = LOANS.replace("bad =", '1 = "overdue", None =') + "where = { late = 2 }"
    text = "loan,person,day,status,late\na,u,2024-01-01,1.0,2.0\nb,u,2024-01-02,none,2\nc,u,2024-01-03,1,20\n"
    assert sorted(imported(mapping, {"t.csv": text}).rows("outcomes", "application_id")) == [("a",), ("b",)]
