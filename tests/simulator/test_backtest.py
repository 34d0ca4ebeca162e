import json
from dataclasses import astuple, replace

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from lendstream.analysis.backtest import backtest, describe_backtest
from lendstream.analysis.backtest.interventions import ContactSwap, RuleResult
from lendstream.analysis.backtest.sides import Side
from lendstream.analysis.backtest.swaps import Swap, decision_changes, paired_decisions
from lendstream.cli import main
from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.history.labels import credit_labels
from lendstream.history.reader import History
from lendstream.history.writer import write_history
from lendstream.models.bundle import Bundle
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS
from tests.engine.cases import dictated_bundle

START_MS = 1_600_000_000_000
NO_MODELS = Bundle(version="rules-only", features={})


def write(folder, **rows_by_topic):
    """Rows are (person, milliseconds from the start, further fields). Each application has its person's id."""
    write_history(folder, {}, START_MS + 400 * DAY_MS)
    for topic, rows in rows_by_topic.items():
        id_field = "id" if topic == "interventions" else "event_id"
        events = [
            {id_field: f"{topic}{number}", "applicant_id": who, "application_id": who, "time": START_MS + after_ms}
            | fields
            for number, (who, after_ms, fields) in enumerate(rows)
        ]
        (folder / f"{topic}.jsonl").write_text("\n".join(map(json.dumps, events)))
    return History.open(folder)


def stalled_after(silence):
    rules = {"stalled": {"trigger": "stalled", "silence": silence}}
    policy = {"rules": rules, "holdout": 0, "quiet_hours": ["00:00", "00:00"]}
    return NO_MODELS, Config.model_validate({"policy": policy})


def journeys(folder, interventions=()):
    """quick never pauses, lunch pauses for 1 hour and night for 10. gone and private leave; private gave no consent."""
    submitted_ms = {"quick": MINUTE_MS, "lunch": HOUR_MS, "night": 10 * HOUR_MS}
    return write(
        folder,
        applicants=[(who, -DAY_MS, {"consent": {"email": True}}) for who in (*submitted_ms, "gone")],
        activity=[(who, 0, {"action": "start"}) for who in (*submitted_ms, "gone", "private")],
        applications=[(who, after_ms, {}) for who, after_ms in submitted_ms.items()],
        interventions=interventions,
    )


def test_two_policies_are_compared_by_volume_precision_and_who_they_reach(tmp_path):
    report, _ = backtest(journeys(tmp_path), candidate=stalled_after("2h"), baseline=stalled_after("30m"))
    assert report.interventions.rules == {
        "baseline": [RuleResult("stalled", 4, 3, 0, {"no consent": 1}, 2 / 4, 1 / 3, 1)],
        "candidate": [RuleResult("stalled", 3, 2, 0, {"no consent": 1}, 2 / 3, 1 / 2, 1)],
    }
    assert report.interventions.swaps == [
        ContactSwap("dropoff", "baseline", 1, 0),
        ContactSwap("dropoff", "both", 2, 0.5),
    ]
    assert "No application has a decision" in describe_backtest(report)


def test_the_holdout_stands_in_for_people_whom_a_real_nudge_may_have_saved(tmp_path):
    nudges = [("night", HOUR_MS, {"status": "send"}), ("gone", HOUR_MS, {"status": "holdout"})]
    report, _ = backtest(journeys(tmp_path, nudges), stalled_after("30m"))
    # gone counts twice, for night too; with private that is 3 who leave, against lunch.
    assert report.interventions.rules["candidate"][0].precision == 3 / 4
    assert report.interventions.rules["baseline"] == [RuleResult("unnamed", 2, 1, 1, {}, 1, 1, 2 / 3)]
    assert report.interventions.swaps == [
        ContactSwap("dropoff", "both", 2, 1),
        ContactSwap("dropoff", "candidate", 1, 0),
    ]
    assert "1 applications were really contacted" in report.notes[-1]


def test_decisions_are_compared_with_what_happened(tmp_path):
    people = {"good": (500, "repaid"), "bad": (9000, "overdue"), "unlucky": (500, "overdue"), "refused": (500, None)}
    history = write(
        tmp_path,
        applications=[(who, 0, {"attributes": {"amount": amount}}) for who, (amount, _) in people.items()]
        + [("undecided", 2 * DAY_MS, {"attributes": {"amount": 1}})],
        outcomes=[(who, DAY_MS, {"outcome": end or "rejected"}) for who, (_, end) in people.items()],
    )
    policy = {
        "cutoffs": {"approve_below": 0.1, "decline_from": 0.2},
        "knockouts": {"large": {"attribute": "amount", "above": 5000}},
    }
    candidate = NO_MODELS, Config.model_validate({"policy": policy})
    report, swapped = backtest(history, candidate)
    assert report.decisions.swaps == [
        Swap("approve", "refer", 2, 2, 0.5, None),
        Swap("approve", "decline", 1, 1, 1, None),
        Swap("decline", "refer", 1, 0, None, None),
    ]
    assert report.decisions.volumes["candidate"] == {"approve": 0, "refer": 3, "decline": 1}
    assert set(swapped["application_id"]) == set(people)
    assert "1 applications are left out" in report.notes[0]
    assert backtest(history, candidate, since_ms=START_MS + DAY_MS)[1].is_empty()
    with pytest.raises(UserError, match="--since"):
        backtest(history, candidate, since_ms=START_MS + 500 * DAY_MS)


def test_bands_show_volumes_default_rates_expected_loss_and_profit(tmp_path):
    people = {
        "a": ({"default": 0.02, "draw": 0.5, "Amount": 1000}, "repaid"),
        "b": ({"default": 0.04, "draw": 1.0, "Amount": "2000"}, "overdue"),
        "c": ({"default": 0.10, "draw": 1.0, "Amount": 1000}, "repaid"),
        "d": ({"default": 0.50, "draw": 1.0, "Amount": 1000}, "rejected"),
    }
    history = write(
        tmp_path,
        applications=[(who, 0, {"attributes": fields}) for who, (fields, _) in people.items()],
        outcomes=[(who, DAY_MS, {"outcome": end}) for who, (_, end) in people.items()],
    )
    bands = [{"name": "prime", "when": "p_default < 0.05", "decision": "approve"}, {"decision": "decline"}]
    config = Config.model_validate({"policy": {"bands": bands}, "profit": {"margin": 0.2, "loss_rate": 0.6}})

    report, _ = backtest(history, (dictated_bundle({}), config))

    prime, others = report.bands
    assert astuple(prime)[:6] == ("prime", "approve", 2, 0.5, 2, 0.5)
    assert astuple(prime)[6:] == pytest.approx((0.03, 2500, 6 + 48, 98 + 384 - 54))
    assert (others.band, others.decision, others.known_loans) == ("band 2", "decline", 1)
    assert [row.profit for row in report.profit] == pytest.approx([92, 428, 548, 348])
    assert [row.cutoff for row in report.profit if row.is_best] == [0.1]
    assert "Expected profit by cut-off" in describe_backtest(report)


def test_an_application_counts_once_as_it_stood_when_it_was_decided(tmp_path):
    amounts = {0: 100, HOUR_MS: 9000, 2 * DAY_MS: 200}
    history = write(
        tmp_path,
        applications=[("ann", after_ms, {"attributes": {"amount": amount}}) for after_ms, amount in amounts.items()],
        outcomes=[("ann", DAY_MS, {"outcome": "approved"})],
    )
    policy = {
        "cutoffs": {"approve_below": 0.1, "decline_from": 0.2},
        "knockouts": {"large": {"attribute": "amount", "above": 5000}},
    }
    report, _ = backtest(history, (NO_MODELS, Config.model_validate({"policy": policy})))
    assert report.decisions.volumes["candidate"] == {"approve": 0, "refer": 0, "decline": 1}


def test_without_cutoffs_the_safest_are_approved_at_the_baselines_volume():
    ids = list("abcde")
    labels = pl.DataFrame(
        {
            "application_id": ids,
            "applicant_id": ids,
            "time": 0,
            "credit": [1, 1, 0, 0, None],
            "mob6": [0, 1, *[None] * 3],
        }
    )

    def side(risks, decisions, decides):
        scores = pl.DataFrame(
            {"applicant_id": ids, "application_id": ids, "p_default": risks, "decision": decisions}, strict=False
        )
        return Side("", scores.cast({"p_default": pl.Float64}), pl.DataFrame(), decides)

    happened = side([None] * 5, ["approve", "approve", "decline", "decline", None], True)
    candidate = side([0.2, 0.5, 0.3, 0.1, 0.0], [None, None, None, "decline", None], False)
    paired, target = paired_decisions(happened, candidate, labels, [])
    assert paired["candidate"].to_list() == ["approve", "decline", "approve", "decline"]
    assert decision_changes(paired, target).auc == {"candidate": 1}


@pytest.mark.parametrize(
    ("trained_days", "since_ms", "fired", "in_sample"),
    [(-1, None, 2, False), (10, None, 1, False), (400, None, 2, True), (10, START_MS, 2, True)],
)
def test_what_a_bundle_was_trained_on_counts_only_with_a_warning(tmp_path, trained_days, since_ms, fired, in_sample):
    history = write(tmp_path, activity=[("early", 0, {"action": "start"}), ("late", 20 * DAY_MS, {"action": "start"})])
    trained = replace(NO_MODELS, trained_until_ms=START_MS + trained_days * DAY_MS)
    report, _ = backtest(history, (NO_MODELS, Config()), baseline=(trained, Config()), since_ms=since_ms)
    assert report.interventions.rules["candidate"][0].fired == fired
    assert report.in_sample == ("Warning" in describe_backtest(report)) == in_sample


def test_an_empty_history_changes_nothing(tmp_path):
    report, swapped = backtest(write(tmp_path), (NO_MODELS, Config()))
    assert swapped.is_empty()
    assert "No rule fires" in describe_backtest(report)


def test_the_command_agrees_with_a_replay(history, bundle, tmp_path, capsys):
    config, swaps = tmp_path / "policy.toml", tmp_path / "swaps.parquet"
    config.write_text("[policy.cutoffs]\napprove_below = 0.12\ndecline_from = 0.2\n")
    arguments = [str(history), "--bundle", str(bundle), "--config", str(config)]
    main(["replay", *arguments, "--out", str(tmp_path / "replay")])
    capsys.readouterr()
    main(["backtest", *arguments, "--swaps", str(swaps), "--json"])
    report = json.loads(capsys.readouterr().out)

    scores = pl.read_ndjson(tmp_path / "replay" / "credit-scores.jsonl", infer_schema_length=None)
    labels = credit_labels(History.open(history), Config().labels).table
    decided = labels.drop_nulls("credit").join(scores, on="application_id")
    loans = decided.drop_nulls("mob6")
    changed = decided.filter(pl.col("decision") != pl.col("credit").replace_strict({1: "approve", 0: "decline"}))
    assert report["decisions"]["volumes"]["candidate"] == {
        decision: (decided["decision"] == decision).sum() for decision in ("approve", "refer", "decline")
    }
    assert report["decisions"]["auc"] == {"candidate": pytest.approx(roc_auc_score(loans["mob6"], loans["p_default"]))}
    assert set(pl.read_parquet(swaps)["application_id"]) == set(changed["application_id"]) != set()
    fired = pl.read_ndjson(tmp_path / "replay" / "interventions.jsonl", infer_schema_length=None)["rule"]
    assert {rule["rule"]: rule["fired"] for rule in report["interventions"]["rules"]["candidate"]} == dict(
        fired.value_counts().rows()
    )
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["backtest", *arguments, "--swaps", str(swaps)])
