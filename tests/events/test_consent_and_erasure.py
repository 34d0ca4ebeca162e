import pytest

from lendstream.events.consent import updated
from lendstream.events.erasure import erased_until

YES, NO = True, False


@pytest.mark.parametrize(
    ("answers", "live", "replayed"),
    [
        ([(YES, 10), (NO, 5)], NO, YES),
        ([(YES, 10), (NO, 5), (YES, 10)], NO, YES),
        ([(YES, 10), (NO, 5), (YES, 11)], YES, YES),
        ([(NO, 10), (YES, 5)], NO, NO),
        ([(NO, 10), (YES, 10)], NO, NO),
        ([(YES, 10), (NO, 10)], NO, NO),
        ([(NO, 10), (NO, 5), (YES, 7)], NO, NO),
        ([(NO, 10), (YES, 11)], YES, YES),
    ],
)
def test_the_standing_answer(answers, live, replayed):
    for is_live, expected in (True, live), (False, replayed):
        known = None
        for allowed, given_ms in answers:
            known = updated(known, allowed, given_ms, live=is_live)
        assert known.allowed is expected


def test_a_live_erasure_covers_all_before_its_arrival_and_a_replayed_one_only_its_own_past():
    assert erased_until(5, 10, live=True) == 10
    assert erased_until(15, 10, live=True) == 15
    assert erased_until(5, 10, live=False) == 5
