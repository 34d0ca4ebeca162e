import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lendstream.config import Config
from lendstream.errors import UserError
from lendstream.events.inputs import EARLIEST_MS, LATEST_MS
from lendstream.models.dropoff.action_encoder import Encoder
from lendstream.models.dropoff.calibrated_model import fit_model, save_model
from lendstream.models.dropoff.dropoff_scorer import DropoffScorer
from lendstream.models.dropoff.examples import read_examples
from lendstream.models.dropoff.gru import MEMBERS, Network
from lendstream.models.dropoff.gru_fitting import encode_steps, member_logits
from lendstream.models.dropoff.trail_kernel import STEP
from tests.models.dropoff.forms import form_journeys, history_of, score_journeys

JOURNEYS = [events[:30] for events, _ in form_journeys(300, seed=9)]
FIRST, SECOND, THIRD = JOURNEYS[0][:3]


def scores_of(scorer, *events):
    return score_journeys(scorer, [events])[1]


def test_serving_step_by_step_equals_the_network_on_whole_sequences(trained, tmp_path):
    config, vocabulary = Config(), trained.scorer.vocabulary
    model = fit_model(read_examples(trained.history, config.labels), vocabulary, config.dropoff, seed=0)
    save_model(tmp_path / "model", model.network, model.calibration, vocabulary)
    scorer = DropoffScorer.load(tmp_path / "model")
    unseen = history_of(tmp_path / "history", form_journeys(300, seed=9))
    prefixes = encode_steps(read_examples(unseen, config.labels).steps, Encoder(vocabulary))
    rows, logits = member_logits(model.network, prefixes, np.arange(300))
    whole = model.calibration.probabilities(prefixes.codes[rows, STEP], logits.mean(dim=0).numpy())[rows.argsort()]

    served = []
    for events in JOURNEYS:
        memories = [b""]
        for event in events:
            memories, [score] = scorer.score(memories, [0], [event])
            served.append(score)
    assert vocabulary.numbers and vocabulary.categories
    np.testing.assert_allclose(served, whole, atol=1e-4)


def test_each_member_is_a_standard_gru():
    torch.manual_seed(0)
    network, cell = Network(3, torch.zeros(4, 256, 6), 0, units=5), torch.nn.GRUCell(22, 5, bias=False)
    inputs, state = torch.randn(MEMBERS, 4, 22), torch.rand(MEMBERS, 4, 5)
    for member, advanced in enumerate(network.advance(inputs.bmm(network.input_gates), state)):
        cell.weight_ih.data, cell.weight_hh.data = network.input_gates[member].T, network.state_gates[member].T
        torch.testing.assert_close(advanced, cell(inputs[member], state[member]))


@pytest.mark.parametrize("model", ["scorer", "other_scorer"])
@pytest.mark.parametrize("size", [1, 2, 3, 5, 17, 100, 257, 700])
def test_any_batch_split_gives_the_same_bits(model, size, request):
    scorer = request.getfixturevalue(model)
    expected_memories, expected = score_journeys(scorer, JOURNEYS)
    owners = np.repeat(range(len(JOURNEYS)), list(map(len, JOURNEYS)))
    upcoming = [iter(events) for events in JOURNEYS]
    mixed = np.random.default_rng(size).permutation(owners)

    memories, scores = np.array([b""] * len(JOURNEYS), object), []
    for start, end in pairwise([*range(0, len(mixed), size), len(mixed)]):
        present, indices = np.unique(mixed[start:end], return_inverse=True)
        events = [next(upcoming[owner]) for owner in mixed[start:end]]
        memories[present], batch = scorer.score(list(memories[present]), indices.tolist(), events)
        scores += batch
    assert np.array(scores)[mixed.argsort(kind="stable")].tolist() == expected
    assert list(memories) == expected_memories


def test_memories_stay_small_and_actions_past_the_last_step_add_nothing(scorer):
    sizes = [len(score_journeys(scorer, [[FIRST] * count])[0][0]) for count in (1, 30, 100)]
    assert sizes[0] < sizes[1] == sizes[2] <= 400


def test_a_memory_without_an_action_in_the_batch_goes_on_as_before(scorer):
    [memory], _ = score_journeys(scorer, [[FIRST]])
    memories, _ = scorer.score([memory, b"", b""], [2], [FIRST])
    assert memories[0] == memories[2] == memory
    assert scorer.score(memories, [1], [FIRST])[1] == scores_of(scorer, FIRST)
    assert scorer.score([memory], [], []) == ([memory], [])


def test_another_model_takes_over_as_if_it_had_seen_the_whole_journey(scorer, other_scorer):
    starts, ends = [events[:-1] for events in JOURNEYS], [events[-1:] for events in JOURNEYS]
    theirs, own = score_journeys(scorer, starts)[0], score_journeys(other_scorer, starts)[0]
    mixed = [pair[index % 2] for index, pair in enumerate(zip(theirs, own, strict=True))]
    assert score_journeys(other_scorer, ends, mixed) == score_journeys(other_scorer, ends, own)


def test_after_a_takeover_attributes_that_were_not_kept_are_missing(scorer, other_scorer):
    memories, _ = score_journeys(other_scorer, [[FIRST, SECOND]])
    device_only = replace(FIRST, attributes={"device": FIRST.attributes["device"]})
    assert scorer.score(memories, [0], [THIRD])[1] == scores_of(scorer, device_only, SECOND, THIRD)[2:]


def test_a_memory_of_a_newer_format_is_refused(scorer):
    [memory], _ = score_journeys(scorer, [[FIRST]])
    with pytest.raises(UserError, match="format 2"):
        scorer.score([b"\2" + memory[1:]], [0], [SECOND])


def test_a_respelt_action_scores_the_same(scorer):
    def respelt(event):
        attributes = {f"{name.upper()} ": f" {value}".upper() for name, value in (event.attributes or {}).items()}
        return replace(event, action=f" {event.action.upper()}", attributes=attributes)

    assert score_journeys(scorer, [list(map(respelt, events)) for events in JOURNEYS]) == score_journeys(
        scorer, JOURNEYS
    )


def test_unknown_actions_all_score_alike(scorer):
    one, other = (scores_of(scorer, FIRST, replace(SECOND, action=action)) for action in ("new", "nová"))
    assert one == other != scores_of(scorer, FIRST, replace(SECOND, action="error"))


@pytest.mark.parametrize(
    "attributes", [{}, {"device": "watch"}, {"amount": "9,00"}, {"amount": True}, {"amount": None}, {"device": 7}]
)
def test_unknown_and_mistyped_values_score_as_missing(scorer, attributes):
    missing = scores_of(scorer, replace(FIRST, attributes=None))
    assert scores_of(scorer, replace(FIRST, attributes=attributes)) == missing
    assert scores_of(scorer, replace(FIRST, attributes={"amount": 0})) != missing


def test_a_mistyped_value_leaves_the_earlier_one_in_force(scorer):
    mistyped = replace(SECOND, attributes={"amount": "lots", "device": " "})
    assert scores_of(scorer, FIRST, mistyped) == scores_of(scorer, FIRST, SECOND)


def test_huge_values_score_like_the_largest_seen(scorer):
    scores = [scores_of(scorer, replace(FIRST, attributes={"amount": amount})) for amount in (6000, 2**53, 1.7e308)]
    assert scores[0] == scores[1] == scores[2]


def test_a_late_action_counts_as_immediate_and_does_not_lengthen_the_next_gap(scorer):
    late, immediate = replace(SECOND, time=FIRST.time - 86_400_000), replace(SECOND, time=FIRST.time)
    assert scores_of(scorer, FIRST, late, THIRD) == scores_of(scorer, FIRST, immediate, THIRD)


VALUES = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats() | st.text()
CHANGES = st.fixed_dictionaries(
    {
        "time": st.integers(EARLIEST_MS, LATEST_MS),
        "action": st.sampled_from(["name", "error"]) | st.text(min_size=1),
        "attributes": st.dictionaries(st.sampled_from(["amount", "device", "other"]), VALUES),
    }
)


@given(st.lists(CHANGES, min_size=1, max_size=8))
def test_any_events_give_probabilities_under_changing_models(scorer, other_scorer, changes):
    memories = [b""]
    for index, change in enumerate(changes):
        memories, [score] = (other_scorer if index % 3 else scorer).score(memories, [0], [replace(FIRST, **change)])
        assert 0 < score < 1


def test_serving_needs_no_training_library(trained):
    script = (
        "import sys, pathlib; from lendstream.models.dropoff.dropoff_scorer import DropoffScorer;"
        "DropoffScorer.load(pathlib.Path(sys.argv[1])); assert not {'torch', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, trained.folder], check=True)
