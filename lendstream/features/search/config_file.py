"""Names the chosen candidates, adds them to the present features, and writes the whole as a config file."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import tomli_w

from lendstream.config import Config
from lendstream.config.features import MAX_NAME_LENGTH, Feature, FeatureSet, Ratio
from lendstream.features.naming import describe, name_for, ratio_name, unused
from lendstream.features.search.selection import members
from lendstream.features.search.space import Candidate


def named_features(
    candidates: Sequence[Candidate], present: FeatureSet, searched_until: datetime | None = None
) -> tuple[FeatureSet, dict[Candidate, str]]:
    """The present features followed by the candidates, each ratio after its parts; and each candidate's name.

    A definition is kept once, and a present name never changes its meaning.
    """
    features, names = dict(present), dict[Candidate, str]()
    for member in dict.fromkeys(member for candidate in candidates for member in members(candidate)):
        definition: Feature
        if member.versus is None:
            definition = member.part.definition()
            name = name_for(definition)
        else:
            top, bottom = (names[Candidate(part)] for part in member.parts)
            definition, name = Ratio(ratio=(top, bottom)), ratio_name(top, bottom)[: MAX_NAME_LENGTH - 5]
        same = (known for known in present if present[known].model_copy(update={"searched_until": None}) == definition)
        names[member] = next(same, None) or unused(name, features)
        features.setdefault(names[member], definition.model_copy(update={"searched_until": searched_until}))
    return features, names


def config_text(config: Config, notes: Sequence[str]) -> str:
    """The features, each under a sentence that says what it is, followed by the other sections that are set."""
    features = config.features or {}
    blocks = ["".join(map(_comment, notes)), *(["[features]\n"] if config.features == {} else [])]
    for name, feature in features.items():
        sentence = describe(name, features)
        keys = feature.model_dump(exclude_defaults=True, exclude={"kinds"})
        lines = "".join(f"{_line(key, keys[key])}\n" for key in sorted(keys, key=lambda key: key == "searched_until"))
        blocks.append(
            _comment(f"{sentence[0].upper()}{sentence[1:]}.") + tomli_w.dumps({"features": {name: {}}}) + lines
        )
    blocks.append(tomli_w.dumps(config.model_dump(mode="json", exclude_unset=True, exclude={"features"})))
    return "\n".join(filter(None, blocks))


def _line(key: str, value: Any) -> str:
    """TOML on one line, as people write a `where`."""
    if isinstance(value, dict):
        return f"{key} = {{ {', '.join(_line(*entry) for entry in value.items())} }}"
    return tomli_w.dumps({key: value}).replace("[\n    ", "[").replace(",\n]", "]").replace("\n    ", " ").rstrip("\n")


def _comment(text: str) -> str:
    """A lender's action may hold a line break, which must not end the comment."""
    return f"# {''.join(character if character.isprintable() else ' ' for character in text)}\n"
