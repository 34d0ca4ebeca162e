"""A real browser, for the monitor's page."""

from contextlib import ExitStack

import pytest

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    from tests.support.monitoring import program

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a page, which must throw no error and ask no other host for anything."""
    from playwright.sync_api import expect

    problems = []

    def open_page(url, address="", **options):
        page = contexts.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "ERR_CONNECTION" in message.text or problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(f"{url}/{address}")
        expect(page.locator("#context")).to_contain_text("Bundle")
        return page

    with ExitStack() as contexts:
        yield open_page
    assert not problems


def find(page, text):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")


def go_to(page, view):
    page.locator("#views").get_by_role("link", name=view).click()
