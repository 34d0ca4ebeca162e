"""Turns the chosen candidates into a config file."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from lendstream.config.features import MAX_NAME_LENGTH, FeatureSet, Ratio
from lendstream.features.naming import describe, name_for, ratio_name, unused
from lendstream.features.search.selection import members
from lendstream.features.search.space import Candidate


def named_features(candidates: Sequence[Candidate]) -> tuple[FeatureSet, dict[Candidate, str]]:
    """The candidates as a feature set, each ratio after its parts, and the name that each got."""
    features: FeatureSet = {}
    names: dict[Candidate, str] = {}
    for member in dict.fromkeys(member for candidate in candidates for member in members(candidate)):
        if member.versus is None:
            definition = member.part.definition()
            names[member] = unused(name_for(definition), features)
            features[names[member]] = definition
        else:
            top, bottom = (names[Candidate(part)] for part in member.parts)
            names[member] = unused(ratio_name(top, bottom)[: MAX_NAME_LENGTH - 5], features)
            features[names[member]] = Ratio(ratio=(top, bottom))
    return features, names


def config_text(features: FeatureSet, notes: Sequence[str], settings: Mapping[str, Any]) -> str:
    """The features, each under a sentence that says what it is, followed by the other sections of `settings`."""
    blocks = ["".join(map(_comment, notes)), *([] if features else ["[features]\n"])]
    for name, feature in features.items():
        sentence = describe(name, features)
        lines = "".join(f"{_line(*slot)}\n" for slot in feature.model_dump(exclude_defaults=True).items())
        blocks.append(
            _comment(f"{sentence[0].upper()}{sentence[1:]}.") + tomli_w.dumps({"features": {name: {}}}) + lines
        )
    blocks.append(tomli_w.dumps({section: values for section, values in settings.items() if section != "features"}))
    return "\n".join(filter(None, blocks))


def _line(key: str, value: Any) -> str:
    """TOML on one line, as people write a `where`."""
    if isinstance(value, dict):
        return f"{key} = {{ {', '.join(_line(*entry) for entry in value.items())} }}"
    return tomli_w.dumps({key: value}).replace("[\n    ", "[").replace(",\n]", "]").replace("\n    ", " ").rstrip("\n")


def _comment(text: str) -> str:
    """A lender's action may hold a line break, which must not end the comment."""
    return f"# {''.join(character if character.isprintable() else ' ' for character in text)}\n"
