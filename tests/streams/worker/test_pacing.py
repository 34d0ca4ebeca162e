from types import SimpleNamespace

import pytest

from lendstream.streams.worker import pacing


@pytest.fixture
def run_polls(monkeypatch):
    """Polls that each use the given processor time, for events that come so far apart. Gives each one's rest."""
    clock = SimpleNamespace(wall_s=0.0, cpu_s=0.0, polled_at=0.0)
    monkeypatch.setattr(
        pacing, "time", SimpleNamespace(monotonic=lambda: clock.wall_s, thread_time=lambda: clock.cpu_s)
    )
    pacer = pacing.Pacer()

    def run(count, cpu_s, apart_s=0.0, rate=0):
        rests_s = []
        for _ in range(count):
            polled_at = clock.wall_s
            messages, clock.polled_at = max(round(rate * (polled_at - clock.polled_at)), 1), polled_at
            clock.wall_s, clock.cpu_s = clock.wall_s + cpu_s, clock.cpu_s + cpu_s
            rests_s.append(max(pacer.rest_s(polled_at, messages), 0))
            clock.wall_s = max(clock.wall_s + rests_s[-1], polled_at + apart_s)
        return rests_s

    return run


def test_steady_traffic_is_held_to_the_share(run_polls):
    assert 0.002 / (0.002 + run_polls(500, 0.002, rate=1000)[-1]) == pytest.approx(pacing.CPU_SHARE)


def test_the_share_gives_way_to_the_longest_spacing(run_polls):
    assert 0.015 + run_polls(100, 0.015, rate=1000)[-1] == pytest.approx(pacing.MAX_SPACING_S)
    assert not any(run_polls(5, 0.05, rate=1000))


def test_heavy_traffic_waits_only_for_a_full_poll(run_polls):
    assert 0.006 + run_polls(500, 0.006, rate=20_000)[-1] == pytest.approx(pacing.FULL_POLL / 20_000, rel=0.02)
    assert not any(run_polls(500, 0.006, rate=40_000)[-100:])


def test_sparse_events_never_wait_even_on_a_slow_core(run_polls):
    assert not any(run_polls(500, 0.005, apart_s=0.01))


def test_a_short_burst_after_a_quiet_spell_does_not_wait(run_polls):
    run_polls(100, 0.002, rate=1000)
    assert not any(run_polls(100, 0.002, apart_s=0.05)[1:])
    burst = run_polls(100, 0.002, rate=5000)
    assert not any(burst[:20])
    assert burst[-1] > 0
