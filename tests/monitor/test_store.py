import json
import random
import sqlite3
from contextlib import closing
from dataclasses import astuple, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lendstream.errors import UserError
from lendstream.services.monitor import business, windows
from lendstream.services.monitor.database import FILE, FORMAT, KEEP_MS, export_person, person_of
from lendstream.services.monitor.figures import Monitor
from lendstream.services.monitor.latest import FieldIssues
from lendstream.services.monitor.row_batch import WATCHED_TOPICS, Arrival
from lendstream.services.monitor.trimming import count_rows
from lendstream.services.monitor.worklists import PAGE_ROWS, AtRisk, journeys_at_risk, referrals
from lendstream.times import DAY_MS, now_ms
from tests.support.messages import event
from tests.support.monitoring import ALL_MATURE_MS, START_MS, Loan, arrivals, feed, plain_bundle


def open_monitor(folder):
    return Monitor(plain_bundle(fields={"amount": range(100)}), folder)


def lending(count):
    rng = random.Random(0)
    for number in range(count):
        loan = Loan(number, START_MS + number * DAY_MS // 100)
        yield from (*loan.actions(["start", "income"]), loan.application(amount=rng.randrange(100)))
        yield loan.score(targets={"mob6": rng.random()})
        yield loan.outcome("approved" if number % 2 else "rejected")
        if number % 2:
            yield loan.outcome("drawn", days=5)
        if number % 10 == 1:
            yield loan.outcome("overdue", days=60, period=1)


def holds(folder, applicant_id):
    return any(export_person(folder, applicant_id).values())


def test_order_repeats_and_restarts_change_no_figure(tmp_path):
    pairs = list(lending(300))
    with open_monitor(tmp_path / "once") as monitor:
        expected = feed(monitor, pairs, ALL_MATURE_MS)
    jumbled = random.Random(1).sample(pairs * 2, 2 * len(pairs))
    for start in range(0, len(jumbled), 1000):
        with open_monitor(tmp_path / "twice") as monitor:
            found = feed(monitor, jumbled[start : start + 1000], ALL_MATURE_MS)
    assert expected.accuracy and expected.drift[0].rows == 300
    assert replace(found, store_bytes=0, latency=None) == replace(expected, store_bytes=0, latency=None)


def test_an_erased_person_leaves_no_byte_and_a_replay_does_not_bring_them_back(tmp_path):
    gone = Loan(0, applicant_id="forget-me")
    gone.ids["application_id"] = "forget-my-loan"
    with open_monitor(tmp_path) as monitor:
        feed(monitor, [*gone.story(), *lending(300)])
        assert all(export_person(tmp_path, "forget-me").values())
        found = feed(monitor, [gone.erasure(days=1)])
        assert "forget" not in repr(found)
        assert found.store_rows == count_rows(monitor.store)
        assert not any(b"forget" in path.read_bytes() for path in tmp_path.iterdir())
    with open_monitor(tmp_path) as monitor:
        feed(monitor, gone.story())
        assert not any(b"forget" in path.read_bytes() for path in tmp_path.iterdir())
        assert holds(tmp_path, "person-0")
        feed(monitor, [Loan(1, START_MS + 2 * DAY_MS, "forget-me").application()])
        assert [row["application_id"] for row in export_person(tmp_path, "forget-me")["applications"]] == ["loan-1"]


def test_an_erasure_holds_if_it_is_read_first_and_the_next_is_scrubbed_on_closing(tmp_path):
    early, late = Loan(0, applicant_id="forget-early"), Loan(1, applicant_id="forget-late")
    with open_monitor(tmp_path) as monitor:
        feed(monitor, [early.erasure(days=1), *late.story()])
        feed(monitor, [*early.story(), late.erasure(days=1)])
        assert not holds(tmp_path, "forget-early") and not holds(tmp_path, "forget-late")
    assert not any(b"forget" in path.read_bytes() for path in tmp_path.iterdir())


def test_an_erasure_in_a_store_of_format_1_still_holds_and_its_hash_is_salted(tmp_path):
    with open_monitor(tmp_path) as monitor:
        feed(monitor, Loan(1).story())
        monitor.store.database.executescript(
            f"INSERT INTO erased VALUES ({person_of('person-0')}, {ALL_MATURE_MS});"
            "DELETE FROM facts WHERE name = 'salt'; PRAGMA user_version = 1;"
            "ALTER TABLE outcomes DROP decided_by; ALTER TABLE outcomes DROP reason;"
            "ALTER TABLE credit_scores DROP revision; ALTER TABLE credit_scores DROP input_issues;"
            "DROP TABLE erased_totals; DROP TABLE erased_pools; DROP TABLE journeys;"
            "ALTER TABLE credit_scores DROP default_target; ALTER TABLE outcomes DROP days_past_due;"
            "DROP INDEX referrals; DROP INDEX interventions_to_send;"
            "ALTER TABLE applications DROP fields; ALTER TABLE credit_scores DROP points;"
            "ALTER TABLE credit_scores DROP terms; ALTER TABLE interventions DROP delivery;"
            "ALTER TABLE interventions DROP delivery_reason; ALTER TABLE interventions DROP delivery_time;"
        )
    with open_monitor(tmp_path) as monitor:
        feed(monitor, [*Loan(0).story(), *Loan(1).revised(2, 1)])
    assert not holds(tmp_path, "person-0")
    assert [score["revision"] for score in export_person(tmp_path, "person-1")["credit_scores"]] == [1, 2]
    with closing(sqlite3.connect(tmp_path / FILE)) as database:
        assert database.execute("SELECT person = ? FROM erased", [person_of("person-0")]).fetchall() == [(0,)]


def test_an_export_is_readable_and_no_field_that_nothing_reads_is_stored(tmp_path):
    reason = {"feature": "amount", "text": "Amount is high", "value": 1, "effect": 0.5}
    with open_monitor(tmp_path) as monitor:
        feed(monitor, [Loan(0).application(amount=95, phone="555-0100"), Loan(0).score(reasons=[reason])])
    exported = json.loads(json.dumps(export_person(tmp_path, "person-0")))
    assert exported["applications"][0].items() >= {"time": "2023-11-14T22:13:20.000Z", "bins": [9]}.items()
    assert exported["credit_scores"][0]["reasons"] == [{"text": "Amount is high", "effect": 0.5}]
    assert b"555-0100" not in (tmp_path / FILE).read_bytes()


def test_a_full_store_keeps_the_latest_people_and_a_fair_sample(new_monitor):
    monitor = new_monitor(max_rows=10_000)
    delays = {"drawn": 500, "overdue": 6000}
    pairs = sorted(
        lending(8000), key=lambda pair: int(pair[1]["applicant_id"][7:]) + delays.get(pair[1].get("outcome"), 0)
    )
    for start in range(0, len(pairs), 2000):
        monitor.add(arrivals(pairs[start : start + 2000]))
        assert count_rows(monitor.store) <= 10_000
    found = feed(monitor, [], ALL_MATURE_MS)
    assert 0.05 < found.sample_share < 0.25
    assert all(holds(monitor.store.folder, f"person-{number}") for number in range(7901, 8000, 10))
    assert found.funnels[-1].with_journey == pytest.approx([8000, 8000, 4000, 4000], rel=0.12)
    assert found.accuracy[0].observed_rate == pytest.approx(0.2, abs=0.05)
    assert [regime.rate for regime in found.approvals.regimes] == [pytest.approx(0.5, abs=0.05)]


def test_a_bot_does_not_crowd_out_the_sample(new_monitor):
    monitor = new_monitor(max_rows=3000)
    found = feed(monitor, [*lending(200), *(Loan(number, applicant_id="bot").application() for number in range(3000))])
    assert found.sample_share == 1
    assert found.funnels[-1].with_journey[1] == 200


def test_people_are_forgotten_in_time(new_monitor):
    monitor = new_monitor()
    feed(monitor, [*Loan(0).story(), *Loan(1, START_MS + 2 * DAY_MS).story()], START_MS + KEEP_MS + DAY_MS)
    assert [holds(monitor.store.folder, f"person-{number}") for number in (0, 1)] == [False, True]


def test_expiry_biases_no_figure(new_monitor):
    def three_years():
        for number in range(3300):
            loan = Loan(number, START_MS + number * DAY_MS // 3)
            yield from (loan.application(), loan.outcome("approved" if number % 2 else "rejected"))
            # Borrowers stay active for longer, so they outlast those who were rejected on the same day.
            if number % 2 and number < 2400:
                yield loan.outcome("repaid", days=300)

    found = feed(new_monitor(), three_years())
    assert [regime.rate for regime in found.approvals.regimes] == [pytest.approx(0.5, abs=0.001)]
    _, submitted, approved, _ = found.funnels[-1].without_journey
    assert submitted == pytest.approx(760 * 3, abs=2)
    assert approved == pytest.approx(submitted / 2, abs=1)


@pytest.mark.parametrize("max_rows", [100_000, 6000])
def test_erasure_biases_neither_the_approval_rate_nor_the_funnel(new_monitor, max_rows):
    monitor = new_monitor(max_rows=max_rows)
    for start in range(0, 3000, 500):
        loans = {n: Loan(n, START_MS + n * DAY_MS // 300) for n in range(start, start + 500)}
        pairs = [pair for n, loan in loans.items() for pair in (*loan.steps(2), loan.application())]
        pairs += [loan.outcome("approved" if n % 2 else "rejected") for n, loan in loans.items()]
        # From halfway, all the rejected ask. Each batch comes twice, as in a second replay.
        pairs += [loan.erasure(days=0) for n, loan in loans.items() if n >= 1500 and n % 2 == 0]
        monitor.add(arrivals(pairs))
        monitor.add(arrivals(pairs))
    found = feed(monitor, [])
    tolerance = 0 if found.sample_share == 1 else 0.1
    assert not holds(monitor.store.folder, "person-2000")
    assert [regime.rate for regime in found.approvals.regimes] == [pytest.approx(0.5, rel=tolerance)]
    assert found.funnels[-1].with_journey == pytest.approx([3000, 3000, 1500, 0], rel=tolerance)


def varied_lending(count, days):
    """Yields each applicant's loan and messages, and whether they were rejected, left the form or defaulted."""
    rng = random.Random(2)
    for number in range(count):
        loan, amount = Loan(number, START_MS + number * days * DAY_MS // count), rng.randrange(100)
        risk, has_left = 0.005 + amount / 101, rng.random() < 0.3
        form = ["start", *["edit"] * 31, "upload", "review"][: rng.choice([32, 33]) if has_left else None]
        pairs = [
            (topic, one | {"p_dropoff": round(0.2 + 0.5 * rng.random() + 0.2 * has_left, 3)} if "step" in one else one)
            for topic, one in loan.actions(form)
        ]
        is_rejected, is_bad = rng.random() < risk, rng.random() < risk / 2
        if not has_left:
            score = loan.score(
                decision="decline" if amount > 60 else "approve",
                p_default=risk,
                features={"spend": amount},
                targets={"credit": 1 - risk, "mob1": risk / 2, "draw_30": 0.5},
                input_issues=[{"field": "amount", "problem": f"is {amount}"}] * (amount > 80),
            )
            pairs += [loan.application(amount=amount), score, loan.outcome("rejected" if is_rejected else "approved")]
            if not is_rejected and number % 3:
                pairs += [loan.outcome("drawn"), *[loan.outcome("overdue", days=60, period=1)] * is_bad]
        yield loan, pairs, has_left or is_rejected or is_bad or not number % 3


def test_erasure_biases_no_figure(new_monitor):
    values = [number * 37 % 100 for number in range(1000)]
    scores = {"p_default": [0.005 + value / 101 for value in values]}
    bundle = plain_bundle(fields={"amount": values}, features={"spend": values}, scores=scores)
    people = list(varied_lending(1000, days=20))
    everything = [pair for _, pairs, _ in people for pair in pairs]
    expected = feed(new_monitor(bundle), everything, ALL_MATURE_MS)
    monitor = new_monitor(bundle)
    monitor.add(arrivals(everything))
    # Most of those for whom it went badly ask, borrowers after their first instalment and the others at once.
    erasures = [
        loan.erasure(days=90 if any(one.get("outcome") == "drawn" for _, one in pairs) else 0)
        for at, (loan, pairs, is_unhappy) in enumerate(people)
        if is_unhappy and at % 10
    ]
    for start in (0, 0, 200, 400, 600):
        monitor.add(arrivals(erasures[start : start + 200]))
    found = feed(monitor, [], ALL_MATURE_MS)

    assert found.store_rows < expected.store_rows / 3
    assert found.decisions == expected.decisions
    assert found.form == expected.form
    assert found.funnels[-1] == expected.funnels[-1]
    assert found.input_issues[0].share == expected.input_issues[0].share
    assert [one.target for one in found.accuracy] == ["credit", "draw_30", "mob1", "dropoff"]
    for one, other in zip(found.accuracy, expected.accuracy, strict=True):
        assert (one.rows, one.observed_rate) == (other.rows, pytest.approx(other.observed_rate))
        assert (one.auc, one.predicted_rate) == pytest.approx((other.auc, other.predicted_rate), abs=0.003)
    assert [one.status for one in found.drift] == ["steady"] * 3
    for one, other in zip(*(sorted(each.drift, key=lambda one: one.name) for each in (found, expected)), strict=True):
        assert one.rows == other.rows
        assert one.live_shares == pytest.approx(other.live_shares, abs=0.025)
    assert [one.mean for one in found.histograms] == pytest.approx([one.mean for one in expected.histograms], abs=0.015)


def test_erased_people_count_only_within_a_full_window(new_monitor, monkeypatch):
    for module in windows, business:
        monkeypatch.setattr(module, "WINDOW_ROWS", 100)
    loans = [Loan(number, START_MS + number * DAY_MS // 150) for number in range(600)]
    # A quarter of the latest are declined, and half of those before.
    declined = [loan for at, loan in enumerate(loans) if at % (2 if at < 450 else 4) == 0]
    pairs = [loan.score(decision="decline" if loan in declined else "approve") for loan in loans]
    found = feed(new_monitor(), [*pairs, *(loan.erasure(days=0) for loan in declined)])
    assert found.decisions.counts == pytest.approx({"approve": 75, "refer": 0, "decline": 25}, abs=2)


def test_the_first_erased_person_does_not_stand_out_in_what_is_kept(tmp_path):
    gone = Loan(7, applicant_id="gone")
    score = gone.score(p_default=0.987654, input_issues=[{"field": "amount", "problem": "is secret"}])
    with open_monitor(tmp_path) as monitor:
        feed(monitor, [*lending(300), *gone.actions(["open secret page"]), gone.application(amount=99), score])
        feed(monitor, [gone.erasure(days=0)])
        totals = monitor.store.database.execute("SELECT day_ms, key FROM erased_totals").fetchall()
        pool = monitor.store.value("SELECT pool FROM erased_pools WHERE figure = 'applications bins b'")
    assert {day_ms % DAY_MS for day_ms, _ in totals} == {0}
    assert "0.987" not in repr(totals)
    assert len(np.frombuffer(pool, np.float32)) == 10
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_an_erasure_in_the_middle_of_a_journey_leaves_only_the_later_actions(new_monitor):
    loan, monitor = Loan(0), new_monitor()
    topic, erasure = loan.erasure(days=0)
    feed(monitor, [*loan.actions(["before", "after"]), (topic, erasure | {"time": loan.time_ms - 99})])
    (journey,) = export_person(monitor.store.folder, "person-0")["journeys"]
    assert list(journey["reached"]) == ["after"]


def test_the_form_and_the_list_at_risk_see_beyond_the_scored_actions(new_monitor):
    form = ["start", *["edit"] * 34, "upload", "review"]
    submitter, leaver, unread = Loan(1), Loan(2), Loan(3)
    pairs = [*submitter.actions(form), submitter.application(), *leaver.actions(form[:-1])]
    pairs += [(topic, one) for topic, one in unread.actions(form) if topic != "activity"]
    pairs += [("activity", event("late", time=START_MS + DAY_MS, action="see offer", **submitter.ids))]
    random.Random(0).shuffle(pairs)
    monitor = new_monitor()
    for start in range(0, len(pairs), 20):
        monitor.add(arrivals(pairs[start : start + 20]))
    found = feed(monitor, []).form
    assert [astuple(step) for step in found.steps] == [
        ("start", 3, 0),
        ("edit", 3, 0),
        ("upload", 2, 1),
        ("review", 1, 0),
    ]
    assert (found.left, found.left_unseen) == (2, 1)
    rows = journeys_at_risk(monitor.store.folder, AtRisk(0.1, DAY_MS), START_MS + DAY_MS, 2 * DAY_MS, page=1).rows
    assert [(row["action"], row["last_ms"], row["is_last"]) for row in rows] == [
        ("upload", leaver.time_ms - 64, True),
        ("edit", unread.time_ms - 70, False),
    ]


def test_a_journey_that_goes_on_after_its_last_score_is_not_judged_as_dropped(new_monitor):
    pairs = []
    for number in range(60):
        loan = Loan(number)
        pairs += [*loan.steps(), *[loan.application()] * (number < 20)]
        pairs += [("activity", event("on", time=START_MS + 6 * DAY_MS, action="edit", **loan.ids))] * (number >= 40)
    (found,) = feed(new_monitor(), pairs, START_MS + 8 * DAY_MS).accuracy
    assert (found.rows, found.observed_rate) == (40, 0.5)


def test_a_long_list_of_referrals_comes_in_pages(new_monitor):
    feed(monitor := new_monitor(), [Loan(number).score(decision="refer") for number in range(PAGE_ROWS + 2)])
    second = referrals(monitor.store.folder, page=2)
    assert second.total == PAGE_ROWS + 2
    assert [row["application_id"] for row in second.rows] == ["loan-100", "loan-101"]


def test_a_live_erasure_covers_all_that_came_before_it_arrived(new_monitor):
    monitor = new_monitor()
    feed(monitor, Loan(0).story())
    monitor.add(arrivals([Loan(0).erasure(days=-1)], headers=()))
    assert not holds(monitor.store.folder, "person-0")


def test_an_application_counts_once_by_its_standing_revision(new_monitor):
    def revised_loans():
        for number in range(200):
            loan, is_bad = Loan(number), number % 4 == 0
            right, wrong = (0.8, 0.2) if is_bad else (0.2, 0.8)
            issues = [{"field": "bureau", "problem": "missing"}, {"field": "amount", "problem": "not a number"}]
            yield from (loan.application(), loan.score(p_default=0.5, targets={"mob1": wrong}, input_issues=issues))
            left = issues[1:] if is_bad else []
            yield from loan.revised(2, 1, {"amount": number * 37 % 100}, targets={"mob1": right}, input_issues=left)
            yield from (
                loan.outcome("rejected", days=1),
                loan.outcome("approved", days=2),
                loan.outcome("drawn", days=2),
            )
            yield from [loan.outcome("overdue", days=60, period=1)] * is_bad

    monitor = new_monitor(plain_bundle(fields={"amount": range(100)}))
    found = feed(monitor, revised_loans(), ALL_MATURE_MS)
    assert found.funnels[-1].without_journey == [0, 200, 200, 200]
    assert [(one.decisions, one.rate) for one in found.approvals.regimes] == [(200, 1)]
    assert [(sum(one.counts), one.mean) for one in found.histograms if one.name == "p_default"] == [(200, 0.125)]
    assert [(one.rows, one.auc) for one in found.accuracy] == [(200, 1)]
    assert [(one.rows, one.live_shares[-1]) for one in found.drift] == [(200, 0)]
    assert found.input_issues == [FieldIssues("amount", 50, 0.25, "not a number", "person-196")]

    after_the_decision = [pair for n in range(200) for pair in Loan(n).revised(3, 5000, targets={"mob1": 0.5})]
    assert [(one.rows, one.auc) for one in feed(monitor, after_the_decision, ALL_MATURE_MS).accuracy] == [(200, 1)]


def test_two_applicants_may_use_one_application_id(new_monitor):
    one, other = Loan(0, applicant_id="one"), Loan(0, applicant_id="other")
    pairs = [one.application(), one.outcome("approved"), other.application(), other.outcome("rejected")]
    assert feed(new_monitor(), pairs).funnels[-1].without_journey == [0, 2, 1, 0]


def test_any_message_is_stored_or_skipped(new_monitor):
    monitor = new_monitor(plain_bundle(fields={"amount": range(100)}, features={"spend": range(100)}))
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
    values = scalars | st.sampled_from(["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z", 10**400])
    values |= st.dictionaries(st.sampled_from(["amount", "spend", "mob6"]), values, max_size=2) | st.lists(values)

    receipt = "deliveries", {"id": "n", "status": "failed", "reason": "", "attempts": 1, "time": "2024-01-01T00:00:00Z"}

    @settings(max_examples=300)
    @given(st.sampled_from([*Loan(0).story(), Loan(1).erasure(0), receipt]), st.binary(max_size=20), st.data())
    def check(pair, noise, data):
        topic, message = pair
        changed = message | {data.draw(st.sampled_from(sorted(message))): data.draw(values)}
        skipped = monitor.skipped.total()
        monitor.add([*arrivals([(topic, changed)]), Arrival(topic, noise, now_ms()), Arrival(topic, None, 0)])
        assert monitor.skipped.total() - skipped in (2, 3)

    check()
    assert set(+monitor.skipped) == set(WATCHED_TOPICS)
    assert monitor.assess().store_rows == count_rows(monitor.store)


def test_a_folder_in_use_damaged_or_newer_is_refused(tmp_path):
    with open_monitor(tmp_path), pytest.raises(UserError, match="another monitor"):
        open_monitor(tmp_path)
    with closing(sqlite3.connect(tmp_path / FILE)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(UserError, match="Upgrade Lendstream"):
        open_monitor(tmp_path)
    (tmp_path / FILE).write_text("not a database " * 100)
    with pytest.raises(UserError, match="cannot be read"):
        open_monitor(tmp_path)
    with pytest.raises(UserError, match="--data-dir"):
        export_person(tmp_path / "elsewhere", "u1")


def test_a_full_disk_is_a_clear_error_and_loses_only_the_batch_with_its_offsets(tmp_path):
    with pytest.raises(UserError, match="disk is full"), open_monitor(tmp_path) as monitor:
        feed(monitor, Loan(0).story())
        monitor.store.database.execute("PRAGMA max_page_count = 30")
        batch = arrivals(lending(1000))
        monitor.add(batch, {("outcomes", 0): 1000})
    with open_monitor(tmp_path) as monitor:
        assert (monitor.latest.store_rows, monitor.store.positions()) == (8, {})


def test_a_visit_counts_once_and_with_the_application_that_ended_it(new_monitor):
    anonymous, visit, loan = (Loan(n, START_MS, who) for n, who in ((1, "visitor:c"), (1, "u"), (2, "u")))
    pairs = [*anonymous.steps(2), anonymous.outcome("identified"), *visit.steps(3), visit.outcome("submitted")]
    pairs += [loan.application(), loan.outcome("approved"), *Loan(3).steps(2), Loan(4).outcome("approved", days=1)]
    found = feed(new_monitor(), pairs)
    assert found.funnels[-1].with_journey == [2, 1, 1, 0]
    assert found.funnels[-1].without_journey == [0, 0, 0, 0]
    assert found.form.journeys == 2
    assert found.form.left == 1
