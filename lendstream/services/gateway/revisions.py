"""One application's submissions and scores, and which of them stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from lendstream.events.values import Value, fold


class Position(NamedTuple):
    """Where a record is in its topic."""

    partition: int
    offset: int


class Patch(msgspec.Struct, frozen=True, gc=False):
    """Says how a gateway made a submission. It travels in a Kafka header, so that every gateway knows."""

    # The names of the fields that the caller sent. The other fields were copied.
    names: tuple[str, ...]
    # The application's last submission when they were copied.
    after: Position


class Submission(NamedTuple):
    """A record of the applications topic."""

    applicant_id: str
    time_ms: int
    fingerprint: bytes
    position: Position
    # The id that its score will have.
    score_id: str
    patch: Patch | None


class Score(NamedTuple):
    """A record of the credit scores topic."""

    applicant_id: str
    time_ms: int
    revision: int
    position: Position


class Verdict(NamedTuple):
    """A record of the outcomes topic that approves or rejects."""

    time_ms: int
    position: Position


@dataclass(slots=True)
class Revisions:
    """All that Kafka holds under one application id. The records of different topics may be added in any order."""

    # In the order of the log.
    submissions: list[Submission] = field(default_factory=list)
    scores: dict[str, Score] = field(default_factory=dict)
    # The workers' errors, by the position of the submission.
    refusals: dict[Position, str] = field(default_factory=dict)
    # The latest, by applicant.
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    def add(self, submission: Submission) -> None:
        """A gateway adds what it publishes at once, so earlier records, and the same one, may follow."""
        index = len(self.submissions)
        for at in reversed(range(index)):
            other = self.submissions[at].position
            if other == submission.position:
                return
            if other.partition == submission.position.partition:
                if other.offset < submission.position.offset:
                    break
                index = at
        self.submissions.insert(index, submission)

    @property
    def first(self) -> Submission | Score | None:
        """The record that says whose application it is. None if there is none, or the workers refused them all."""
        accepted = (each for each in self.submissions if each.position not in self.refusals)
        return next(accepted, None) or next(iter(self.scores.values()), None)

    def own_submissions(self) -> list[Submission]:
        """Without those of another applicant who used the same id."""
        owner = self.first
        return [each for each in self.submissions if owner and each.applicant_id == owner.applicant_id]

    def versions(self) -> list[Submission]:
        """The submissions that are revisions, or will be once the workers reach them. The last one stands."""
        versions: list[Submission] = []
        used_ids = set()
        for each in self.own_submissions():
            if each.position in self.refusals or each.score_id in used_ids:
                continue
            used_ids.add(each.score_id)
            if versions and each.fingerprint == versions[-1].fingerprint:
                # Workers put what arrives together in time order, so it may be the second copy that is scored.
                if self._revision(each) > self._revision(versions[-1]):
                    versions[-1] = each
            elif not versions or each.time_ms >= versions[-1].time_ms:
                versions.append(each)
        return versions

    def standing_score(self) -> Score | None:
        """None while the standing version has no score."""
        if (owner := self.first) is None:
            return None
        versions, known_ids = self.versions(), {each.score_id for each in self.submissions}
        # A score's own submission may be unread yet, or older than the gateway's memory.
        candidates = [
            score
            for score_id, score in self.scores.items()
            if score.applicant_id == owner.applicant_id
            and (
                not versions
                or score_id == versions[-1].score_id
                or (score_id not in known_ids and score.time_ms >= versions[-1].time_ms)
            )
        ]
        return max(candidates, key=lambda score: score.revision, default=None)

    def to_merge(self) -> list[Submission]:
        """The last submission that lacks no earlier field, and then the patches that were made without seeing it all.

        The application's fields should be those of the first, with the named fields of each later one.
        """
        submissions, versions = self.own_submissions(), set(self.versions())
        patches: list[Submission] = []
        for at in reversed(range(len(submissions))):
            each = submissions[at]
            if each.patch is None:
                if each in versions:
                    return [each, *patches]
            elif not at or each.patch.after != submissions[at - 1].position:
                # It counts even if it was refused, since the patch that got ahead of it may be dated later.
                patches.insert(0, each)
            elif each.position not in self.refusals:
                return [each, *patches]
        return patches

    def _revision(self, submission: Submission) -> int:
        score = self.scores.get(submission.score_id)
        return score.revision if score else 0


def with_fields(attributes: Mapping[str, Value], added: Mapping[str, Value]) -> dict[str, Value]:
    """Names match in any letter case, and keep the spelling that the application had."""
    spelling = {fold(name): name for name in attributes}
    replaced = set(map(fold, added))
    kept = {name: value for name, value in attributes.items() if fold(name) not in replaced}
    return kept | {spelling.get(fold(name), name): value for name, value in added.items()}
