"""What support agents and loan officers do with the page, while it follows Kafka."""

import re

import pytest
from playwright.sync_api import expect

from lendstream.config import ServingConfig
from lendstream.engine.deployment import Deployment, encode_deployment
from lendstream.http_server import Listener
from lendstream.services.monitor.hosts import live_page
from lendstream.times import HOUR_MS, MINUTE_MS, format_time, now_ms
from tests.support.browser import PHONE, find, go_to
from tests.support.kafka import produce
from tests.support.monitoring import Loan, plain_bundle, publish

pytestmark = pytest.mark.kafka

POLICY = {"policy": {"knockouts": {"poor": {"attribute": "income", "below": 1000}}}}


@pytest.fixture
def url(kafka_settings, tmp_path):
    bundle = plain_bundle(fields={"amount": range(100)})
    deployment = Deployment.first(plain_bundle(), ServingConfig.model_validate(POLICY))
    produce(kafka_settings, "control", encode_deployment(deployment))
    with live_page(kafka_settings, bundle, tmp_path, Listener(port=0)) as url:
        yield url


def referred(number, hours_ago):
    loan = Loan(number, now_ms() - hours_ago * HOUR_MS)
    return [loan.application(), loan.score(decision="refer", rule=f"cause {number}")]


def journey(number, minutes_ago, actions, risk):
    steps = Loan(number, now_ms() - minutes_ago * MINUTE_MS).steps(len(actions), p_dropoff=risk)
    return [(topic, step | {"action": action}) for (topic, step), action in zip(steps, actions, strict=True)]


def tab_to(page, text):
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("() => document.activeElement.textContent") == text:
            return
    pytest.fail(f"20 presses of Tab did not reach {text}")


def test_an_agent_finds_why_an_application_was_declined_and_what_was_sent(visit, url, kafka_settings):
    loan, newer = Loan(7), Loan(8, now_ms(), "person-7")
    reason = {"feature": "income", "text": "Income is low", "value": 900, "effect": 0, "code": "poor"}
    pairs = [loan.application(phone="555-0100"), loan.score(decision="refer", rule="income is missing")]
    pairs += loan.revised(2, 5, {"income": 900}, decision="decline", rule="poor", reasons=[reason])
    pairs += [loan.outcome("rejected", days=1, attributes={"decided_by": "desk 2"}), loan.intervention(channel="email")]
    publish(kafka_settings, pairs)
    page = visit(url)
    find(page, " LOAN-7\u00a0")
    expect(page.locator("#decision .verdict")).to_have_text("decline poor")
    expect(page.get_by_role("searchbox")).to_have_value(" LOAN-7\u00a0")
    expect(page.locator(".reason")).to_contain_text("Income is low")
    expect(page.locator(".final")).to_have_text("rejected Final decision by desk 2")
    expect(page.locator(".fields")).to_have_text("income900")
    expect(page.locator("#revisions tbody tr").last).to_contain_text("income: not sent → 900")
    expect(page.locator(".timeline li").first).to_have_text(
        re.compile("14 Nov 2023.*To send by email, with no receipt")
    )
    receipt = {"id": "loan-7-nudge", "attempts": 1, "time": format_time(loan.time_ms - 40)}
    produce(kafka_settings, "deliveries", receipt | {"status": "skipped", "reason": "opted_out"})
    expect(page.locator(".timeline")).to_contain_text("Not delivered by email: skipped, opted_out")
    produce(kafka_settings, "deliveries", receipt | {"status": "delivered", "reason": None})
    expect(page.locator(".timeline")).to_contain_text("Delivered by email")

    find(page, "person-7")
    expect(page).to_have_url(re.compile("id=person-7&application=loan-7$"))
    publish(kafka_settings, [newer.application()])
    expect(page.locator("#applicant .tabs a")).to_have_text(["loan-7", "loan-8"])
    page.reload()
    expect(page.locator("#applicant [aria-current]")).to_have_text("loan-7")
    go_to(page, "Interventions")
    page.get_by_role("link", name="loan-7").click()
    expect(page.locator("#decision .verdict")).to_have_text("decline poor")
    page.go_back()
    expect(page.locator("#interventions")).to_contain_text("Delivered by email")


def test_referrals_are_worked_by_keyboard_while_the_list_changes(visit, url, kafka_settings):
    decided, revised = Loan(3), Loan(4)
    pairs = [
        *referred(1, hours_ago=3),
        *referred(2, hours_ago=5),
        decided.score(decision="refer"),
        decided.outcome("approved"),
    ]
    publish(kafka_settings, [*pairs, revised.score(decision="refer"), *revised.revised(2, 1, decision="approve")])
    page = visit(url)
    tab_to(page, "Referrals")
    page.keyboard.press("Enter")
    names = page.locator("#referrals tbody a")
    expect(names).to_have_text(["loan-2", "loan-1"])
    expect(page.locator("#referrals tbody tr").first).to_contain_text(re.compile("cause 2.*5 h"))
    tab_to(page, "loan-1")
    publish(kafka_settings, [*referred(5, hours_ago=9), Loan(2).outcome("rejected")])
    expect(names).to_have_text(["loan-2", "loan-1", "loan-5"])
    expect(page.locator(".gone a")).to_have_text("loan-2")
    expect(names.nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#decision .verdict")).to_have_text("refer cause 1")
    page.go_back()
    expect(names).to_have_text(["loan-5", "loan-1"])


def test_an_officer_sees_who_is_stuck_and_rows_stay_under_the_pointer(visit, url, kafka_settings):
    form = ["start", "income", "upload", "review"]
    pairs = [*journey(1, 1, form[:3], 0.7), *journey(2, 1, form[:2], 0.05), *journey(3, 45, form[:2], 0.1)]
    pairs += [*journey(4, 50, form, 0.9), Loan(4, now_ms() - 49 * MINUTE_MS).application()]
    publish(kafka_settings, [*pairs, *journey(5, 3000, form[:3], 0.8), *journey(6, 0, form[:1], 0.01)])
    page = visit(url, "#/journeys")
    stuck = page.locator("#journeys [data-label='Stuck at'] b")
    expect(stuck).to_have_text(["upload", "income"])
    stuck.first.hover()
    publish(kafka_settings, journey(7, 0, form, 0.95))
    expect(stuck).to_have_text(["upload", "income", "review"])
    page.mouse.move(0, 0)
    expect(stuck).to_have_text(["review", "upload", "income"])
    page.get_by_role("link", name="7 days").click()
    expect(page.locator("#journeys tbody a")).to_have_text(["loan-7", "loan-5", "loan-1", "loan-3"])
    go_to(page, "Form")
    expect(page.locator("#form tbody .name")).to_have_text(form)
    expect(page.locator("#form [data-label='Reached']")).to_have_text(["3", "3", "2", "1"])
    expect(page.locator("#form [data-label='Left here']")).to_have_text(["0", "1", "1", "0"])


def test_an_officer_sees_where_a_long_journey_is_stuck(visit, url, kafka_settings):
    publish(kafka_settings, Loan(1, now_ms() - HOUR_MS).actions([*["edit"] * 40, "upload"]))
    page = visit(url, "#/journeys")
    expect(page.locator("#journeys [data-label='Stuck at']")).to_have_text("uploadafter action 30")
    page.get_by_role("link", name="loan-1").click()
    expect(page.locator(".timeline li").last).to_contain_text("Last action upload")
    go_to(page, "Form")
    expect(page.locator("#form [data-label='Left here']")).to_have_text(["0", "1"])


def test_a_phone_shows_every_value_and_has_targets_for_a_finger(visit, url, kafka_settings):
    pairs = [Loan(number, now_ms()).application(amount=number % 100) for number in range(200, 350)]
    publish(kafka_settings, [*pairs, *referred(1, 3), *journey(2, 45, ["start"], 0.5), Loan(1).intervention()])
    page = visit(url, **PHONE)
    faults = """() => [...document.querySelectorAll("a, button, input, td, dd")].filter((one) => {
        const box = one.getBoundingClientRect();
        return box.right > 390 || (one.matches("a, button, input") && box.height < 44);
    }).map((one) => one.outerHTML)"""
    for view in "Referrals", "Journeys at risk", "Form", "Interventions", "Models":
        go_to(page, view)
        expect(page.locator(f"main:has(h1:text-is('{view}')) tbody tr").first).to_be_visible()
        assert page.evaluate(faults) == []
    expect(page.locator("#drift [data-label='Status']")).to_be_visible()
    go_to(page, "Referrals")
    page.get_by_role("link", name="loan-1").tap()
    expect(page.locator("#decision .verdict")).to_have_text("refer cause 1")
    assert page.evaluate(faults) == []
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390
