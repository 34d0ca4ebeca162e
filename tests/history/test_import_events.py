import pytest
from pydantic import ValidationError

from lendstream.errors import UserError
from lendstream.events import Intervention
from lendstream.history.mapping import shares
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
        ("u", "2024-01-31 00:00:00", {"bill": 1, "card": "gold"}),
        ("v", "2024-02-01 00:00:00", {"bill": 3, "card": "blue"}),
        ("u", "2024-02-29 00:00:00", {"bill": 2, "card": "gold"}),
    ]


@pytest.mark.parametrize("share_cells", [shares.SHARE_CELLS, 12])
def test_visitors_join_their_applicants(imported, monkeypatch, share_cells):
    monkeypatch.setattr(shares, "SHARE_CELLS", share_cells)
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
    clicks = ["listed,", "learnt,", "learnt,v", "shared,", "shared,u", "stranger,"]
    text = "cookie,user,time,action\n" + "".join(f"{who},2024-01-0{day},a\n" for day, who in enumerate(clicks, 1))
    result = imported(ACTIONS + mapping, {"t.csv": text, "links.csv": "cookie,user\nlisted,u\nshared,v\nunseen,w\n"})
    assert result.table("activity")["applicant_id"].to_list() == [
        "u",
        "v",
        "v",
        "visitor:shared",
        "u",
        "visitor:stranger",
    ]
    assert [result.findings.counts[name] for name in ("visitors", "matched_visitors", "shared_visitors")] == [4, 2, 1]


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
    return imported(ACTIONS + mapping, files).table("activity")["application_id"].to_list()


def test_journeys_by_a_gap_of_silence(imported):
    clicks = [("", time) for time in ("08:00", "08:30", "10:00", "10:10", "10:21", "12:00", "12:10", "15:00")]
    submitted = [("", "10:20", "a"), ("", "12:05", "b"), ("", "12:15", "c"), ("", "15:31", "d")]
    left, also_left, *middle, last = journeys(imported, 'journey.gap = "30m"', clicks, submitted)
    assert middle == ["a", "a", None, "b", "c"]
    assert left == also_left != last
    assert left.startswith("visit:u:") and last.startswith("visit:u:")


def test_journeys_by_session(imported):
    clicks = [("s1", "08:00"), ("s2", "09:00"), ("s2", "11:00"), ("s3", "11:05")]
    submitted, setting = [("s2", "11:10", "a")], 'journey.session = "session"'
    assert journeys(imported, setting, clicks, submitted) == ["visit:u:s1", "a", "a", "a"]
    assert journeys(imported, setting, clicks, submitted, 'session = "session"') == [
        "visit:u:s1",
        "a",
        "a",
        "visit:u:s3",
    ]


def test_cut_leaves_out_the_end_of_a_journey(imported):
    clicks = [("a", time) for time in ("09:58", "09:59", "10:01")]
    submitted = [("", "10:05", "a"), ("", "10:00", "a")]
    assert journeys(imported, 'application_id = "session"\ncut = "1m"', clicks, submitted, "once = true") == ["a"]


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
    assert imported(ACTIONS + 'applicant_id = "who"\nevent_id = "id"', {"t.csv": text}).findings.counts["clashes"] == 1
