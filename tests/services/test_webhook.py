from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lendstream.errors import UserError
from lendstream.services.dispatcher.webhook import FailedCall, Webhook, retry_after_s
from tests.support.services import WEBHOOK_SECRET

URL = "https://crm.example.com/hook?key=hidden"


@pytest.mark.parametrize(
    ("url", "secret", "complaint"),
    [
        ("crm.example.com/hidden", WEBHOOK_SECRET, "not a web address"),
        ("https://crm.example.com:port/hidden", WEBHOOK_SECRET, "not a web address"),
        ("http://crm.example.com/hidden", WEBHOOK_SECRET, "unencrypted"),
        (URL, "", "LENDSTREAM_WEBHOOK_SECRET is not set"),
        (URL, "hidden!", "LENDSTREAM_WEBHOOK_SECRET is not usable"),
    ],
)
def test_unsafe_settings_are_refused_without_quoting_secrets(url, secret, complaint):
    with pytest.raises(UserError, match=complaint) as refused:
        Webhook(url=url, secret=secret)
    assert "hidden" not in str(refused.value)


def test_waits_double_up_to_five_minutes_and_yield_to_retry_after():
    webhook = Webhook(url=URL, secret=WEBHOOK_SECRET)
    waits = [webhook.pause_s(attempt, FailedCall(""), 86_400) for attempt in (1, 2, 3, 5000)]
    assert waits == pytest.approx([1, 2, 4, 300], rel=0.25)
    assert webhook.pause_s(1, FailedCall("", retry_after_s=900), 60) == 900
    assert webhook.pause_s(5000, FailedCall(""), 60) == pytest.approx(30, rel=0.25)


def test_retry_after_may_be_a_date():
    in_an_hour = format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)
    assert retry_after_s(in_an_hour) == pytest.approx(3600, abs=60)


@given(st.text() | st.from_regex(r"\w{3}, \d{1,3} Jan \d{1,12} \d\d:\d\d:\d\d [+-]\d{1,12}", fullmatch=True))
def test_any_retry_after_gives_a_wait(header):
    assert retry_after_s(header) >= 0
