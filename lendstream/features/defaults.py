"""Chooses a history's features: the config's, or else a default set that is derived without looking at labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lendstream.config import Config
from lendstream.config.credit import CreditSettings
from lendstream.config.features import APPLICANT, FeatureSet, Ratio, Velocity
from lendstream.config.fields import missing_codes
from lendstream.events.topics import ACTIVITY, APPLICATIONS, OUTCOMES
from lendstream.features.naming import name_for, unused
from lendstream.features.offline.formula_kinds import with_kinds
from lendstream.features.survey import TopicProfile, learnt_placeholders, shared_identifiers, survey_topic
from lendstream.history.reader import History
from lendstream.times import DAY_MS, parse_duration

# How many of the commonest actions, numeric attributes and so on get features.
_ACTIONS, _NUMBERS, _TOTALS, _TEXTS, _IDENTIFIERS = 8, 3, 5, 2, 3
# An attribute this many times rarer than the commonest seldom occurs twice in a window.
_RARE = 10
# Longer windows make the worker keep every event for that long.
_LONGEST_WINDOW_MS = 365 * DAY_MS


class _Builder:
    def __init__(self) -> None:
        self.features: FeatureSet = {}

    def add(self, aggregate: str, window: str, **slots: Any) -> str:
        feature = Velocity.model_validate({"aggregate": aggregate, "window": window, **slots})
        name = unused(name_for(feature), self.features)
        self.features[name] = feature
        return name

    def add_burst(self, recent: str, overall: str) -> None:
        self.features[unused(f"{recent}_share", self.features)] = Ratio(ratio=(recent, overall))


class Prepared(NamedTuple):
    # Its `missing` has the config's codes and the learnt placeholders as well as its own codes.
    history: History
    features: FeatureSet


def prepare_features(history: History, config: Config, features: FeatureSet | None = None) -> Prepared:
    """The features to compute, and the history to compute them on. `features` takes the place of the config's."""
    history = history.with_missing(missing_codes(config.fields)).with_days_ended()
    if features is None:
        features = default_features(history, config.credit.excludes) if config.features is None else config.features
    history = history.with_missing(learnt_placeholders(history, features))
    return Prepared(history, with_kinds(history, features, config.fields))


def default_features(history: History, exclude: Callable[[str], bool] | None = None) -> FeatureSet:
    """Derives a feature set. `exclude` says which attributes no feature may read; by default, the protected ones."""
    exclude = exclude or CreditSettings().excludes
    builder = _Builder()
    activity = survey_topic(history, ACTIVITY, exclude)
    windows = [window for window in activity.windows if parse_duration(window) <= _LONGEST_WINDOW_MS]
    short, middle, long = windows[(len(windows) - 1) // 4], windows[len(windows) * 2 // 3 - 1], windows[-1]
    if activity.events:
        _add_activity(builder, activity, list(dict.fromkeys([short, middle, long])))

    # Earlier applications matter over weeks, however brief the activity before one is.
    memory = max(long, "30d", key=parse_duration)
    builder.add("count", memory, on=APPLICATIONS)
    builder.add("since_last", memory, on=APPLICATIONS)
    for profile in survey_topic(history, OUTCOMES, exclude).fields:
        for outcome in ("rejected", "overdue", "repaid") if profile.name == "outcome" else ():
            if outcome in dict(profile.categories):
                builder.add("count", memory, on=OUTCOMES, where={"outcome": outcome})
    # Only over applications: every event that a `by` feature reads is forwarded between partitions.
    for identifier in shared_identifiers(history, exclude)[:_IDENTIFIERS]:
        builder.add("distinct", memory, on=APPLICATIONS, field=APPLICANT, by=identifier)
        builder.add("count", "7d", on=APPLICATIONS, by=identifier)
    return builder.features


def _add_activity(builder: _Builder, activity: TopicProfile, windows: list[str]) -> None:
    recent, long = windows[len(windows) // 2 - (len(windows) == 2)], windows[-1]
    counts = {window: builder.add("count", window) for window in windows}
    if recent != long:
        builder.add_burst(counts[recent], counts[long])
    builder.add("since_first", long)
    builder.add("since_last", long)
    attributes = [profile for profile in activity.fields if profile.name != "action"]
    for profile in activity.fields:
        if profile.name == "action" and profile.distinct > 1:
            builder.add("distinct", long, field="action")
            for action, _ in profile.categories[:_ACTIONS]:
                builder.add("count", long, where={"action": action})
    numbers = [profile for profile in attributes if profile.numeric][:_NUMBERS]
    for profile in numbers:
        is_common = profile.events * _RARE >= numbers[0].events
        for aggregate in ("mean", "min", "max", "last") if is_common else ("last",):
            builder.add(aggregate, long, field=profile.name)
    # Money in and money out mean nothing added together, so totals go action by action.
    for profile in numbers[:1]:
        for carrier in profile.carriers[:_TOTALS]:
            builder.add("sum", recent, field=profile.name, where={"action": carrier})
    for profile in [profile for profile in attributes if not profile.numeric][:_TEXTS]:
        builder.add("distinct", long, field=profile.name)
