import re

import httpx
import pytest
from playwright.sync_api import expect

from lendstream.errors import UserError
from lendstream.http_server import Listener, serving_in_thread
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.hosts import live_page, replay_page
from lendstream.services.monitor.web import page_app
from tests.support.browser import find, go_to
from tests.support.kafka import produce
from tests.support.monitoring import Loan, feed, plain_bundle

MARKUP = '<img src=x onerror="document.title=1"></script>&amp; ../?#%'
TOKEN = "a-token-for-the-test"


def test_a_replay_fills_every_part_of_the_page(visit, bundle, newcomers):
    history, outputs = newcomers
    with replay_page(history, outputs, Bundle.load(bundle), Listener(port=0)) as url:
        page = visit(url)
        expect(page.locator("#state")).to_have_text("Replay")
        expect(page.locator("#figures dd").first).to_contain_text(f"{len(history.scan('applications').collect()):,}")
        expect(page.locator(".empty")).to_have_count(0)
        whole_funnel = page.locator("#funnel .body").text_content()
        page.get_by_role("link", name="30 days", exact=True).click()
        expect(page.locator("#funnel .body")).not_to_have_text(whole_funnel)
        assert not re.search("NaN|undefined|null", page.locator("body").inner_html())
        page.locator("#latest a").first.click()
        expect(page.locator(".timeline")).to_contain_text("Journey started")
        expect(page.locator(".fields")).to_contain_text("income")
        assert not re.search("NaN|undefined|null", page.locator("body").inner_html())
        go_to(page, "Models")
        expect(page.locator("#scores canvas")).to_have_count(4)
        drawn = page.locator("#scores canvas").first.evaluate(
            "(canvas) => Chart.getChart(canvas).data.datasets[0].data"
        )
        assert sum(bar["y"] for bar in drawn) == len(history.scan("applications").collect())
        page.locator("#accuracy").get_by_role("link", name="Drop-off").click()
        page.locator("#drift").get_by_role("link", name="purpose").click()
        expect(page.locator("#drift .detail")).to_contain_text("medical")
        scrolled = page.locator("#drift .scroll").evaluate("(list) => (list.scrollTop = 120)")
        with page.expect_response("**/api/overview"):
            expect(page.locator("#accuracy h3")).to_have_text("Drop-off")
        assert page.locator("#drift .scroll").evaluate("(list) => list.scrollTop") == scrolled
        assert not re.search("NaN|undefined|null", page.locator("body").inner_html())


def test_the_policys_decisions_are_shown_apart_from_the_final_ones(visit, new_monitor):
    monitor, loans = new_monitor(), [Loan(number) for number in range(10)]
    decisions = ["approve"] * 5 + ["refer"] * 2 + ["decline"] * 3
    pairs = [loan.score(decision=decision, rule="a rule") for loan, decision in zip(loans, decisions, strict=True)]
    pairs += [loan.outcome("approved") for loan in (*loans[:3], loans[5])]
    feed(monitor, [*pairs, loans[9].outcome("approved", attributes={"decided_by": "desk 2", "reason": MARKUP})])
    with serving_in_thread(page_app(monitor, None), Listener(port=0)) as url:
        page = visit(url)
        expect(page.locator("#figures")).to_contain_text("Approved by the policy50%20% referred, 30% declined, of 10")
        expect(page.locator("#figures")).to_contain_text("Overrides25%1 of 4 final decisions")
        expect(page.locator("#figures")).to_contain_text("Final approval rate100%of 5 outcomes")
        find(page, "person-9")
        expect(page.locator(".final")).to_have_text(f"approved Overridden by desk 2: {MARKUP}")
        assert "lendstream_monitor_override_ratio 0.25" in httpx.get(f"{url}/metrics", trust_env=False).text


def test_event_text_is_shown_as_text(visit, new_monitor):
    monitor = new_monitor(plain_bundle(MARKUP, fields={MARKUP: [MARKUP] * 200}))
    loan = Loan(200, applicant_id=MARKUP)
    loan.ids["application_id"] = MARKUP
    reasons = [{"feature": MARKUP, "text": MARKUP, "value": MARKUP, "effect": 1}]
    issues = [{"field": MARKUP, "problem": MARKUP}]
    pairs = [Loan(number).application(**{MARKUP: None}) for number in range(150)]
    pairs += loan.steps(action=MARKUP, bundle=MARKUP)
    pairs.append(loan.score(bundle=MARKUP, reasons=reasons, decision="refer", rule=MARKUP, input_issues=issues))
    feed(monitor, [*pairs, loan.intervention(rule=MARKUP, channel=MARKUP, reason=MARKUP)])
    with serving_in_thread(page_app(monitor, None), Listener(port=0)) as url:
        page = visit(url)
        for part in "#context", "#findings":
            expect(page.locator(part)).to_contain_text(MARKUP)
        for view, parts in {
            "Interventions": ["#interventions"],
            "Referrals": ["#referrals"],
            "Models": ["#issues", "#drift .bin"],
        }.items():
            go_to(page, view)
            for part in parts:
                expect(page.locator(part).first).to_contain_text(MARKUP)
        page.locator("#issues a").click()
        for part in "#applicant h2", ".reason", ".issue", ".timeline":
            expect(page.locator(part).first).to_contain_text(MARKUP)
        find(page, "<b>nobody</b>")
        expect(page.locator("#search")).to_contain_text("<b>nobody</b>The monitor holds no applicant or application")
        assert (page.locator("main img").count(), page.title()) == (0, "Search · Lendstream")


@pytest.mark.kafka
def test_the_live_page_starts_empty_follows_kafka_and_tells_when_it_is_cut_off(visit, kafka_settings, tmp_path):
    with live_page(kafka_settings, plain_bundle(), tmp_path, Listener(port=0)) as url:
        page = visit(url)
        expect(page.locator("#state")).to_have_text("Live")
        expect(page.locator("#context")).to_contain_text("No events yet")
        produce(kafka_settings, *Loan(0).application(), timestamp_ms=(sent_ms := Loan(0).time_ms))
        expect(page.locator("#state")).to_have_text(re.compile("Workers .* behind"))
        find(page, "person-0")
        expect(page.locator("#decision")).to_contain_text("Submitted, and not scored yet")
        go_to(page, "Overview")
        produce(kafka_settings, *Loan(0).score(), timestamp_ms=sent_ms + 42)
        expect(page.locator("#figures")).to_contain_text("Application to score42 ms")
        expect(page.locator("#figures")).to_contain_text("1 message waiting")
        expect(page.locator("#lag tbody tr")).to_have_count(2)
        page.go_back()
        expect(page.locator("#decision")).to_contain_text("12.5%")
    expect(page.locator("#state")).to_have_text("Monitor not answering")
    find(page, "person-1")
    expect(page.locator("main .cards")).to_have_text("Cannot look up person-1: the monitor is not answering.")


def test_input_issues_are_counted_and_the_standing_revision_is_shown(visit, new_monitor):
    unreadable, absent = {"field": "income", "problem": "not a number"}, {"field": "bureau", "problem": "missing"}
    pairs = []
    for number in range(40):
        issues = [unreadable] * (number < 10) + [absent] * (number == 9)
        pairs += [Loan(number).application(), Loan(number).score(decision="refer", rule="r", input_issues=issues)]
    pairs += Loan(9).revised(2, 1, decision="decline", rule="too risky", input_issues=[unreadable])
    feed(monitor := new_monitor(), pairs)
    with serving_in_thread(page_app(monitor, None), Listener(port=0)) as url:
        page = visit(url, "#/models")
        expect(page.locator("#findings")).to_have_text("Many applications have input issues: income (25%).")
        expect(page.locator("#issues tbody td")).to_have_text(["income", "25.0%", "10", "not a number", "person-9"])
        page.locator("#issues a").click()
        expect(page.locator("#decision")).to_contain_text("Decision, revision 2")
        expect(page.locator("#decision .pill")).to_have_text("decline")
        expect(page.locator("#decision .issue")).to_have_text("income not a number")
        expect(page.locator(".timeline span")).to_have_text(
            ["Submitted revision 1: refer", "Sent again revision 2: decline"]
        )
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    assert 'lendstream_monitor_input_issues{field="income"} 10.0' in metrics
    assert 'lendstream_monitor_input_issue_ratio{field="income"} 0.25' in metrics


@pytest.mark.parametrize(
    ("expected", "advice"), [(0.8, "80%. If the policy changed, retrain."), (0.49, "49%, which is close.")]
)
def test_retraining_is_advised_only_if_the_model_expects_another_rate(visit, new_monitor, expected, advice):
    pairs = [Loan(n).outcome("approved" if n % (5 if n < 1000 else 2) else "rejected") for n in range(2000)]
    feed(monitor := new_monitor(), [*pairs, Loan(0).score(p_approve=expected)])
    with serving_in_thread(page_app(monitor, None), Listener(port=0)) as url:
        expect(visit(url).locator("#findings")).to_contain_text(f"The model expects {advice}")


def test_a_token_guards_everything_but_health(visit, new_monitor):
    feed(monitor := new_monitor(), Loan(0).story())
    with serving_in_thread(page_app(monitor, None), Listener(port=0, token=TOKEN)) as url:
        paths = "/", "/page.js", "/api/overview", "/api/applicant?id=person-0", "/api/referrals", "/metrics", "/healthz"
        assert [httpx.get(url + path, trust_env=False).status_code for path in paths] == [401] * 6 + [200]
        page = visit(url, http_credentials={"username": "anyone", "password": TOKEN})
        expect(page.locator("#latest a")).to_have_text("person-0")


def test_a_port_in_use_is_a_clear_error(new_monitor):
    app = page_app(new_monitor(), None)
    with serving_in_thread(app, Listener(port=0)) as url, pytest.raises(UserError, match="cannot listen"):
        serving_in_thread(app, Listener(port=httpx.URL(url).port)).__enter__()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give either --data-dir"),
        (["--history", "h"], "give either"),
        (["--data-dir", "d", "--host", "0.0.0.0"], "token"),
    ],
)
def test_a_wrong_command_line_is_explained(lendstream, monkeypatch, arguments, complaint):
    monkeypatch.delenv("LENDSTREAM_TOKEN", raising=False)
    with pytest.raises(SystemExit, match=complaint):
        lendstream("monitor", "--bundle", "no-such-bundle", *arguments)
