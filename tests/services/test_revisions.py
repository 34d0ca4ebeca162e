import pytest

from lendstream.services.gateway.revisions import Position, Revisions, Score, Submission, with_fields


def revisions_of(*rows):
    """Each row is the fields, the time, and what the workers did: a revision's number, "refused" or None."""
    revisions = Revisions()
    for offset, (fields, time_ms, fate) in reversed(list(enumerate(rows))):
        position = Position(0, offset)
        for _ in range(2):
            revisions.add(Submission("u", time_ms, fields.encode(), position, f"s{offset}", None))
        if fate == "refused":
            revisions.refusals[position] = "no"
        elif fate:
            revisions.scores[f"s{offset}"] = Score("u", time_ms, fate, position)
    return revisions


@pytest.mark.parametrize(
    ("rows", "standing"),
    [
        pytest.param([("a", 1, None)], None, id="not scored yet"),
        pytest.param([("a", 1, 1), ("a", 2, None)], 0, id="sent again unchanged"),
        pytest.param([("a", 1, 1), ("b", 2, None)], None, id="a newer one waits"),
        pytest.param([("a", 1, 1), ("b", 2, 2)], 1, id="revised"),
        pytest.param([("a", 1, 1), ("b", 2, 2), ("a", 3, None)], None, id="changed back, and waits"),
        pytest.param([("a", 1, 1), ("b", 2, "refused")], 0, id="the newer one was refused"),
        pytest.param([("a", 5, 1), ("b", 2, None)], 0, id="dated before the standing one"),
        pytest.param([("a", 5, 2), ("b", 2, 1)], 0, id="put in time order by the worker"),
        pytest.param([("a", 5, None), ("a", 2, 1)], 1, id="the second copy was scored"),
        pytest.param([("a", 1, 1), ("a", 9, None), ("b", 5, 2)], 2, id="a copy does not move the time"),
        pytest.param([("a", 1, 1), ("a", 2, 1)], 0, id="a copy scored by an earlier release"),
    ],
)
def test_the_standing_score(rows, standing):
    score = revisions_of(*rows).standing_score()
    assert (score and score.position.offset) == standing


def test_another_applicant_cannot_take_over_an_id():
    revisions = revisions_of(("a", 1, 1))
    revisions.add(Submission("other", 2, b"b", Position(1, 0), "theirs", None))
    revisions.scores["theirs"] = Score("other", 2, 7, Position(1, 0))
    assert revisions.standing_score().applicant_id == "u"


def test_added_fields_replace_every_spelling_of_their_name():
    assert with_fields({"income": 1, "INCOME": 2, "age": 30}, {" Income": 3, "New": 4}) == {
        "age": 30,
        "INCOME": 3,
        "New": 4,
    }
