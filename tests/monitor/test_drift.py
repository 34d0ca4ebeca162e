from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from lendstream.history.columns import attributes_among
from lendstream.history.reader import History
from lendstream.history.slices import slices
from lendstream.models.bundle import Bundle
from lendstream.services.monitor.drift import change_points
from lendstream.services.monitor.hosts import add_replay
from lendstream.services.monitor.row_batch import INPUTS, Arrival
from lendstream.simulator.lender import simulate
from lendstream.simulator.lender.truth import read_truth
from lendstream.stats import psi
from lendstream.times import DAY_MS, now_ms
from tests.support.monitoring import START_MS, Loan, feed, plain_bundle

INCOMES = np.random.default_rng(0).lognormal(8, 0.4, 6000).tolist()
CHANCES = np.random.default_rng(1).beta(2, 8, 6000).tolist()


def named(assessment, name):
    return next(one for one in assessment.drift if one.name == name)


def drifted(assessment):
    return {one.name for one in assessment.drift if one.status == "drifted"}


def applications(numbers, change=lambda income: income):
    return [Loan(number).application(income=change(INCOMES[number])) for number in numbers]


def test_psi_of_large_samples_is_the_textbook_figure():
    live, trained = np.array([0.2, 0.3, 0.5]), np.array([0.4, 0.3, 0.3])
    shift, floor = psi(live * 1e7, trained * 1e7)
    assert shift == pytest.approx(-0.2 * np.log(0.5) + 0.2 * np.log(0.5 / 0.3), rel=1e-4)
    assert floor < 1e-5


@pytest.mark.parametrize(("live_rows", "trained_rows"), [(30, 5000), (200, 200), (5000, 300), (5000, 50_000)])
@pytest.mark.parametrize("shares", [[0.1] * 10, [0.9, 0.07, 0.02, 0.009, 0.001, 0]])
def test_chance_seldom_passes_the_noise_floor_but_comes_near_it(live_rows, trained_rows, shares):
    rng = np.random.default_rng(2)
    samples = zip(*(rng.multinomial(rows, shares, 2000) for rows in (live_rows, trained_rows)), strict=True)
    shift, floor = np.array([psi(live, trained) for live, trained in samples]).T
    assert (shift > floor).mean() < 0.005
    # It errs on the high side where a small sample leaves most bins empty.
    if np.median(shares) * live_rows >= 1:
        assert (shift > floor / 3).mean() > 0.01


def test_changes_are_placed_where_they_happened():
    chances = np.repeat([0.2, 0.6, 0.3], [1500, 1500, 1500])
    found = change_points((np.random.default_rng(3).random(len(chances)) < chances).astype(float))
    assert found == pytest.approx([1500, 3000], abs=30)


@pytest.mark.parametrize("breakage", [lambda _: None, "{:,.2f} EUR".format, lambda income: income * 100, lambda _: 0])
def test_a_broken_field_is_found_soon_and_clears_once_mended(new_monitor, breakage):
    monitor = new_monitor(plain_bundle(fields={"income": INCOMES[3000:]}))
    assert named(feed(monitor, applications(range(99))), "income").status == "waiting"
    assert named(feed(monitor, applications(range(99, 2000))), "income").status == "steady"
    broken = named(feed(monitor, applications(range(2000, 2100), breakage)), "income")
    assert broken.status == "drifted"
    assert broken.changed_ms == pytest.approx(Loan(2000).time_ms, abs=5000)
    feed(monitor, applications(range(2100, 2500), breakage))
    assert named(feed(monitor, applications(range(2500, 2700))), "income").status == "steady"


def test_fields_are_read_as_the_model_reads_them(new_monitor):
    trained = plain_bundle(fields={"income": [*INCOMES[3000:], *[None] * 3000], "purpose": ["car", "home"] * 100})
    trained = replace(trained, missing={"applications": {"income": [-999]}})
    plain = [Loan(n).application(income=None if n % 2 else INCOMES[n], purpose="car") for n in range(200)]
    respelt = [Loan(n).application(Income=-999 if n % 2 else f" {INCOMES[n]}", PURPOSE="Car ") for n in range(200)]
    assert feed(new_monitor(trained), respelt).drift == feed(new_monitor(trained), plain).drift


def test_scores_and_features_drift_but_unfilled_windows_do_not_count(new_monitor):
    features = {"spend": INCOMES, "slow": INCOMES}
    monitor = new_monitor(plain_bundle(scores={"p_default": CHANCES, "p_dropoff": CHANCES}, features=features))

    def scored(numbers, scale):
        for number in numbers:
            values, chance = {"spend": INCOMES[number] * scale, "slow": 0}, CHANCES[number] * scale
            yield Loan(number).score(p_default=chance, features=values, incomplete_features=["slow"])
            yield from Loan(number).steps(p_dropoff=chance)

    assert not drifted(feed(monitor, scored(range(300), 1)))
    found = feed(monitor, scored(range(300, 600), 0.3))
    assert drifted(found) == {"p_default", "p_dropoff", "spend"}
    assert named(found, "slow").status == "waiting"


def test_drift_follows_the_bundle_that_scores(new_monitor):
    halved = [chance / 4 for chance in CHANCES]
    old = plain_bundle("old", scores={"p_default": CHANCES}, fields={"income": INCOMES})
    monitor = new_monitor(old, plain_bundle("new", scores={"p_default": halved}, fields={"age": INCOMES}))

    def traffic(numbers, version, chances):
        feed(monitor, [Loan(number).score(bundle=version, p_default=chances[number]) for number in numbers])
        found = feed(monitor, [Loan(n).application(income=INCOMES[n], age=INCOMES[n]) for n in numbers])
        return found.bundle, found.has_reference, {one.name: one.status for one in found.drift}

    assert traffic(range(300), "old", CHANCES) == ("old", True, {"p_default": "steady", "income": "steady"})
    assert traffic(range(300, 600), "new", halved) == ("new", True, {"p_default": "steady", "age": "steady"})
    assert traffic(range(600, 900), "unpublished", halved) == ("unpublished", False, {"income": "steady"})
    assert traffic(range(900, 1200), "old", CHANCES) == ("old", True, {"p_default": "steady", "income": "steady"})


def decisions(numbers, rate):
    chances = np.random.default_rng(numbers[0]).random(len(numbers))
    return [Loan(n).outcome("approved" if c < rate else "rejected") for n, c in zip(numbers, chances, strict=True)]


def test_an_old_change_of_the_approval_rate_stands_until_the_model_expects_it(new_monitor):
    monitor = new_monitor()
    assert feed(monitor, decisions(range(1500), 0.7) + decisions(range(1500, 4000), 0.4)).approvals.drifted
    assert feed(monitor, [Loan(0, START_MS + 40 * DAY_MS).score(p_approve=0.7)]).approvals.drifted
    assert not feed(monitor, [Loan(1, START_MS + 41 * DAY_MS).score(bundle="new", p_approve=0.41)]).approvals.drifted


def test_a_small_step_in_many_decisions_is_not_reported(new_monitor):
    found = feed(new_monitor(), decisions(range(30_000), 0.52) + decisions(range(30_000, 60_000), 0.48))
    assert len(found.approvals.regimes) == 1
    assert not found.approvals.drifted


@pytest.fixture(scope="module")
def field_bundle(history):
    table = History.open(history).scan("applications").collect()
    return plain_bundle(fields={name: table[f"{kind}:{name}"] for kind, name in attributes_among(table.columns)})


def watch_simulation(monitor, folder, seed, steady):
    """An assessment after about every 800 applications."""
    simulate(2500 if steady else 3000, seed, folder, steady=steady)
    for piece in slices(History.open(folder), rows=80_000):
        monitor.add(
            Arrival(topic, message, now_ms()) for topic in INPUTS for message in piece.messages[topic]["message"]
        )
        yield monitor.assess()


def test_the_simulators_policy_change_shows_in_approvals_alone(new_monitor, field_bundle, tmp_path):
    *_, found = watch_simulation(new_monitor(field_bundle), tmp_path / "history", 20, steady=False)
    before, since = found.approvals.regimes
    assert (before.rate, since.rate) == pytest.approx((0.60, 0.46), abs=0.03)
    assert since.from_ms == pytest.approx(read_truth(tmp_path / "history").policy_change_ms, abs=45 * DAY_MS)
    assert found.approvals.drifted
    assert not drifted(found)


@pytest.mark.parametrize("seed", [21, 22, 23])
def test_a_steady_lender_raises_no_alarm(new_monitor, field_bundle, tmp_path, seed):
    for found in watch_simulation(new_monitor(field_bundle), tmp_path / "history", seed, steady=True):
        assert not drifted(found)
        assert len(found.approvals.regimes) == 1
    assert [one.status for one in found.drift] == ["steady"] * 32


def test_a_real_bundle_is_steady_on_people_it_never_saw(new_monitor, bundle, newcomers):
    monitor = new_monitor(Bundle.load(bundle))
    add_replay(monitor, *newcomers)
    statuses = pl.DataFrame(monitor.latest.drift).select("kind", "status").unique()
    assert sorted(statuses.rows()) == [("feature", "steady"), ("field", "steady"), ("score", "steady")]
