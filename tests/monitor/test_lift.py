import json
from itertools import count

import numpy as np
import polars as pl
import pytest

from lendstream.analysis.lift import measure_lift
from lendstream.analysis.lift.estimate import Arm, Stratum, compare, people_needed
from lendstream.cli import main
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.models.bundle import Bundle
from lendstream.simulator.local_replay import replay_in_process
from lendstream.times import DAY_MS, HOUR_MS

START_MS = 1_700_000_000_000
END_DAY = 100


class Trial:
    """A history, written a few people at a time. Each person's application has their own id."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, count()
        self.rows = {"interventions": [], "applications": [], "outcomes": [], "applicants": []}

    def add(self, topic, person, day, **fields):
        ids = {"id" if topic == "interventions" else "event_id": f"e{next(self._numbers)}", "applicant_id": person}
        self.rows[topic].append(ids | {"application_id": person, "time": START_MS + int(day * DAY_MS)} | fields)

    def enter(self, arm, people, successes, day=0, after_days=1, **fields):
        names = [f"u{next(self._numbers)}" for _ in range(people)]
        usual = {"arm": arm, "status": "send" if arm == "contact" else "holdout", "rule": "nudge", "trigger": "stalled"}
        for name in names:
            self.add("interventions", name, day, **usual | fields)
        for name in names[:successes]:
            self.add("applications", name, day + after_days)
        return names

    def write(self):
        write_history(self.folder, {}, START_MS + END_DAY * DAY_MS)
        for topic, rows in self.rows.items():
            (self.folder / f"{topic}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return self.folder

    def report(self, **options):
        return measure_lift(History.open(self.write()), Config(), **options)

    def completion(self):
        return self.report().goals["completion"]


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path / "history")


def rates(comparison):
    return comparison.contact_people, comparison.contact_rate, comparison.holdout_people, comparison.holdout_rate


def test_variants_are_compared_among_the_people_who_were_sent_one(trial, capsys):
    trial.enter("holdout", 50, 10)
    trial.enter("contact", 400, 100, variant="plain")
    trial.enter("contact", 400, 200, variant="warm")
    trial.enter("contact", 30, 0, variant="warm", status="suppressed")

    (found,) = trial.report().variants
    main(["lift", str(trial.folder)])

    assert (found.rule, found.variant, found.baseline) == ("nudge", "warm", "plain")
    assert rates(found.comparison) == (400, 0.5, 400, 0.25)
    assert found.comparison.verdict == "raises"
    assert "nudge: warm against plain" in capsys.readouterr().out


def test_a_revision_of_an_earlier_application_is_no_completion(trial):
    trial.enter("holdout", 4, 1, day=10)
    for name in trial.enter("contact", 4, 0, day=10):
        for day in 5, 11:
            trial.add("applications", name, day, application_id=f"earlier-{name}", attributes={"day": day})
    assert rates(trial.completion().assigned) == (4, 0, 4, 0.25)


def test_the_command_reproduces_the_hillstrom_trial(public_data, tmp_path, capsys):
    customers = (
        pl.read_csv(public_data / "hillstrom" / "hillstrom.csv.gz", columns=["segment", "visit"])
        .with_columns(applicant_id=pl.format("c{}", pl.int_range(pl.len())))
        .with_columns(application_id="applicant_id", time=pl.lit(START_MS))
        .filter(pl.col("segment") != "Womens E-Mail")
    )
    status = pl.col("segment").replace({"Mens E-Mail": "send", "No E-Mail": "holdout"})
    visits = customers.filter(visit=1).select(
        "applicant_id", "application_id", event_id="applicant_id", time=pl.col("time") + HOUR_MS
    )
    write_history(tmp_path / "visits", {"applications": visits}, START_MS + 14 * DAY_MS)
    customers.select("applicant_id", "application_id", "time", status=status).write_ndjson(tmp_path / "mail.jsonl")
    main(["lift", str(tmp_path / "visits"), "--interventions", str(tmp_path / "mail.jsonl")])
    printed = " ".join(capsys.readouterr().out.split())
    assert "all assigned 21,307 18.28% 21,306 10.62% +7.66 +7.00 to +8.32" in printed
    assert "contact raises the completion rate, by 7.66 points" in printed


def test_the_engines_own_arms_are_alike_when_nobody_is_contacted(history, tmp_path):
    opened = History.open(history)
    replay_in_process(opened, Bundle(version="rules-only", features={}), Config(), tmp_path / "replay")
    file = tmp_path / "replay" / "interventions.jsonl"
    result = measure_lift(opened, Config(), file, include_replayed=True).goals["completion"]
    counted = result.assigned.contact_people + result.assigned.holdout_people
    assert counted + result.too_recent == pl.read_ndjson(file)["applicant_id"].n_unique()
    assert result.past_gate.contact_people < result.assigned.contact_people
    assert result.past_gate.holdout_people < result.assigned.holdout_people
    assert result.assigned.low < 0 < result.assigned.high


def test_the_interval_is_newcombes():
    result = compare([Stratum(Arm(70, 56), Arm(80, 48))], 0.03, 0.1)
    assert (result.lift, result.low, result.high) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


@pytest.mark.parametrize(("contacted", "held_out", "base_rate"), [(900, 100, 0.8), (2000, 2000, 0.3), (300, 30, 0.05)])
def test_the_interval_covers_the_truth(contacted, held_out, base_rate):
    rng = np.random.default_rng(0)
    draws = zip(rng.binomial(contacted, base_rate + 0.03, 3000), rng.binomial(held_out, base_rate, 3000), strict=True)
    results = [compare([Stratum(Arm(contacted, x), Arm(held_out, y))], 0.03, 0.1) for x, y in draws]
    assert 0.935 < np.mean([result.low <= 0.03 <= result.high for result in results]) < 0.98


def test_the_number_needed_gives_the_promised_power():
    assert people_needed(0.3, 0.03, 0.1) == pytest.approx(20_500, rel=0.01)
    half, rng = people_needed(0.3, 0.03, 0.5) // 2, np.random.default_rng(0)
    draws = zip(rng.binomial(half, 0.33, 2000), rng.binomial(half, 0.3, 2000), strict=True)
    found = [compare([Stratum(Arm(half, x), Arm(half, y))], 0.03, 0.1).low > 0 for x, y in draws]
    assert np.mean(found) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("contact", "holdout", "verdict"),
    [
        (Arm(3, 3), Arm(3, 0), "not enough data"),
        (Arm(70, 56), Arm(80, 48), "not enough data"),
        (Arm(500, 300), Arm(500, 150), "raises"),
        (Arm(9000, 2850), Arm(9000, 2700), "raises"),
        (Arm(9000, 2550), Arm(9000, 2700), "lowers"),
        (Arm(9000, 2720), Arm(9000, 2700), "no clear effect"),
        (Arm(9000, 0), Arm(9000, 0), "no clear effect"),
        (Arm(9000, 9000), Arm(9000, 9000), "no clear effect"),
    ],
)
def test_verdicts(contact, holdout, verdict):
    assert compare([Stratum(contact, holdout)], 0.03, 0.1).verdict == verdict


def test_too_few_people_are_told_how_many_are_needed(trial, capsys):
    trial.enter("contact", 100, 33)
    trial.enter("holdout", 100, 30, rule="[bold]odd[/bold]")
    main(["lift", str(trial.write())])
    printed = capsys.readouterr().out
    assert "not enough data. About 7,6" in printed
    assert "there are 200" in printed
    assert "[bold]odd[/bold]" in printed
    main(["lift", str(trial.folder), "--json", "--detect", "20"])
    assert json.loads(capsys.readouterr().out)["goals"]["completion"]["assigned"]["verdict"] == "no clear effect"


def test_suppressed_people_count_in_their_arm(trial):
    for arm, successes in ("contact", 6), ("holdout", 4):
        trial.enter(arm, 10, successes)
        trial.enter(arm, 10, 9, status="suppressed")
    result = trial.completion()
    assert rates(result.assigned) == (20, 0.75, 20, 0.65)
    assert rates(result.past_gate) == (10, 0.6, 10, 0.4)


def test_no_comparison_past_a_gate_that_only_one_arm_met(trial):
    trial.enter("contact", 10, 5)
    trial.enter("contact", 10, 1, status="suppressed")
    trial.enter("holdout", 20, 6)
    result = trial.completion()
    assert (result.assigned.lift, result.past_gate) == (0, None)


def test_a_nudge_that_only_hurries_people_shows_no_lift(trial):
    trial.enter("contact", 10, 5, after_days=0.1)
    trial.enter("holdout", 10, 5, after_days=20)
    trial.enter("contact", 10, 5, day=END_DAY - 1, after_days=0.1)
    trial.enter("holdout", 10, 0, day=END_DAY - 1)
    result = trial.completion()
    assert (rates(result.assigned), result.too_recent) == ((10, 0.5, 10, 0.5), 20)


def test_recent_people_count_once_all_have_submitted_or_abandoned(trial):
    people = trial.enter("contact", 4, 3, day=END_DAY - 2)[3:] + trial.enter("holdout", 4, 2, day=END_DAY - 2)[2:]
    assert (trial.completion().assigned.lift, trial.completion().assigned.verdict) == (None, "not enough data")
    for person in people:
        trial.add("outcomes", person, END_DAY - 1, outcome="abandoned")
    assert trial.completion().assigned.lift == 0.25


def test_a_person_counts_once_in_their_first_arm_and_may_start_afresh(trial):
    nagged, restarts, returns_much_later, _ = trial.enter("contact", 4, 1)
    trial.enter("holdout", 2, 1)
    trial.add("interventions", nagged, 0.5, arm="holdout", status="holdout", rule="again", application_id="second")
    trial.add("applications", restarts, 2, application_id="afresh")
    trial.add("applications", returns_much_later, 60, application_id="unrelated")
    report = trial.report()
    assert rates(report.goals["completion"].assigned) == (4, 0.5, 2, 0.5)
    assert list(report.goals["completion"].by_first_rule) == ["nudge"]
    assert "1 people are in both arms" in report.notes[0]


def test_a_change_of_the_holdouts_size_is_not_taken_for_an_effect(trial):
    trial.enter("contact", 100, 20, policy="half")
    trial.enter("holdout", 100, 20, policy="half")
    trial.enter("contact", 180, 144, day=30, policy="tenth")
    trial.enter("holdout", 20, 16, day=30, policy="tenth")
    trial.enter("contact", 50, 50, day=60, policy="none")
    result = trial.completion()
    assert result.assigned.lift == pytest.approx(0)
    assert result.unmatched == 50


def test_draws_are_compared_only_among_people_whom_no_earlier_nudge_brought_in(trial):
    for arm, draws in ("contact", 3), ("holdout", 1):
        for person in trial.enter(arm, 4, 0, trigger="undrawn")[:draws]:
            trial.add("outcomes", person, 5, outcome="drawn")
    for person in trial.enter("contact", 5, 5):
        trial.add("interventions", person, 4, arm="contact", status="send", trigger="undrawn")
    trial.enter(None, 7, 7, status="send", trigger="review")
    goals = trial.report().goals
    assert rates(goals["draw"].assigned) == (4, 0.75, 4, 0.25)
    assert goals["completion"].unmatched == 5


def test_erased_people_are_left_out_of_a_named_file_too(trial, tmp_path):
    erased = trial.enter("contact", 3, 3)[0]
    trial.enter("holdout", 2, 1)
    trial.add("applicants", erased, 50, erase=True)
    file = (trial.write() / "interventions.jsonl").rename(tmp_path / "elsewhere.jsonl")
    report = measure_lift(History.open(trial.folder), Config(), file)
    assert rates(report.goals["completion"].assigned) == (2, 1, 2, 0.5)


def test_a_replay_has_no_lift_to_measure(trial):
    trial.enter("contact", 2, 1, replayed=True)
    trial.enter("holdout", 2, 1, replayed=True)
    with pytest.raises(UserError, match="contacts nobody"):
        trial.report()
    assert trial.report(include_replayed=True).goals["completion"].assigned.lift == 0
    trial.enter("contact", 1, 1, replayed=False)
    trial.enter("holdout", 1, 0, replayed=False)
    assert rates(trial.completion().assigned) == (1, 1, 1, 0)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"status": "sent"}, "a status of send"), ({"arm": "b"}, "an arm of contact"), ({"time": None}, "a time")],
)
def test_bad_interventions_are_refused(trial, fields, message):
    trial.add("interventions", "u", 0, **{"status": "send"} | fields)
    with pytest.raises(UserError, match=message):
        trial.report()


def test_missing_interventions_are_refused(trial, tmp_path):
    with pytest.raises(UserError, match="found none"):
        trial.report()
    with pytest.raises(UserError, match=r"nowhere\.jsonl"):
        trial.report(interventions=tmp_path / "nowhere.jsonl")
