from random import Random

import pytest

from lendstream.history.reader import History
from tests.faults.audit import expected_outputs
from tests.faults.fleet import FAULTS, RANDOM_TIME
from tests.faults.trial import new_broker, run_trial
from tests.support.kafka import start_or_skip

pytestmark = [pytest.mark.kafka, pytest.mark.xdist_group("faults")]

FREEZE_BEFORE_BEGIN = ("freeze", "before_begin")


@pytest.fixture(scope="module")
def trial(tmp_path_factory, history, bundle):
    broker = new_broker(tmp_path_factory.mktemp("kafka"))
    start_or_skip(broker)
    opened = History.open(history)
    expected = expected_outputs(opened, bundle)

    def run(faults, **options):
        return run_trial(broker, tmp_path_factory.mktemp("fleet"), opened, bundle, expected, faults, **options)

    yield run
    broker.kill()


def assert_exact(verdict):
    assert not verdict.wrong_counts, {kind: found[:2] for kind, found in verdict.wrong.items()}
    assert verdict.outputs > 1000
    assert verdict.stores >= 4


@pytest.mark.timeout(600)
def test_every_kind_of_fault_with_standbys(trial):
    # A freeze takes seconds, so the short form has one before the transaction and one inside it.
    faults = [fault for fault in FAULTS if fault[0] != "freeze"] + [FREEZE_BEFORE_BEGIN, ("freeze", "before_commit")]
    Random(1).shuffle(faults)
    assert_exact(trial(faults, seed=1, partitions=6, standbys=1))


def test_three_workers_joining_and_leaving_without_standbys(trial):
    faults = [("join_or_leave",), ("kill", RANDOM_TIME), ("join_or_leave",)]
    assert_exact(trial(faults, seed=2, partitions=3, standbys=0))


def test_the_suite_fails_with_the_fencing_taken_out(trial):
    verdict = trial([FREEZE_BEFORE_BEGIN], seed=3, partitions=2, standbys=1, fencing=False)
    assert verdict.wrong["repeated"]
