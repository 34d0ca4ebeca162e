"""How often the input checks flag clean applications, and how many broken values they catch.

    python -m benchmarks.input_checks [DATA_SET ...]

The checks are learnt from the earlier applications and tried on the later ones. No model is trained.
The public sets need LENDSTREAM_DATA.
"""

import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from lendstream._util.terminal import text_table
from lendstream.cli import main as lendstream
from lendstream.config import Config
from lendstream.events.values import Value
from lendstream.history.reader import History
from lendstream.models.credit.input_selection import profile_of, select_inputs
from lendstream.models.credit.training_set import TrainingSet, read_training_set
from lendstream.models.input_checks import InputChecker, InputProfile
from lendstream.models.profiling import profile_of_inputs
from lendstream.simulator.lender import simulate

DATA_SETS = ("berka", "bpic2012", "bpic2012-offers", "gmsc", "lendingclub", "taiwan", "simulator")
LEARNT_SHARES = (0.5, 0.75)
_MAPPINGS = Path(__file__).parents[1] / "examples" / "mappings"
_SIMULATED_APPLICANTS, _BROKEN_APPLICATIONS = 5000, 300


def read_applications(name: str) -> TrainingSet:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "history")
        if name == "simulator":
            simulate(_SIMULATED_APPLICANTS, 0, folder)
        else:
            data = os.environ["LENDSTREAM_DATA"]
            lendstream(["import", str(_MAPPINGS / f"{name}.toml"), "--data", data, "--out", str(folder)])
        return read_training_set(History.open(folder), Config(), {})


def faults(value: Value) -> Iterator[tuple[str, Value]]:
    """Mistakes that producers make. They are chosen with no regard to what was learnt, so some cannot be caught."""
    yield "left out", None
    if isinstance(value, str):
        yield "misspelt", f"{value}x"
    elif isinstance(value, bool):
        yield "unreadable", "maybe"
    elif value is not None:
        yield from {"unreadable": "1,200", "-999": -999, "-1": -1, "5,000,000": 5_000_000}.items()
        if value:
            yield "times 100", value * 100


def measure(name: str, dataset: TrainingSet, share: float, caught: dict[str, Counter[bool]]) -> list[str]:
    split = int(len(dataset) * share)
    earlier, later = (
        dataset.part(slice(split)),
        pl.DataFrame(dataset.part(slice(split, None)).fields).to_dicts(),
    )
    selection = select_inputs(earlier, Config().credit)
    inputs = selection.sample.encoder.inputs if selection.sample else []
    read = [item.name for item in inputs if item.source == "field"]

    def problems(profile: InputProfile) -> list[dict[str, str]]:
        return [checked.problems for checked in map(InputChecker(profile, read).check, later) if checked.problems]

    profile = profile_of(earlier, selection)
    flagged, by_format_1 = problems(profile), problems(profile_of_inputs(inputs, split))
    if share == LEARNT_SHARES[-1]:
        checker = InputChecker(profile, read)
        for attributes in random.Random(0).choices(later, k=_BROKEN_APPLICATIONS):
            for field in (field for field in read if attributes[field] is not None):
                for fault, value in faults(attributes[field]):
                    caught.setdefault(fault, Counter())[
                        field in checker.check(attributes | {field: value}).problems
                    ] += 1
    commonest = Counter(f"{field} is {problem}" for each in flagged for field, problem in each.items()).most_common(1)
    return [
        name,
        "".join(text for text, _ in commonest),
        f"{split:,}",
        f"{len(later):,}",
        f"{len(flagged) / len(later):.2%}",
        f"{len(by_format_1) / len(later):.2%}",
    ]


def main(names: list[str]) -> None:
    clean: list[list[str]] = []
    caught: dict[str, dict[str, Counter[bool]]] = {name: {} for name in names}
    for name in names:
        dataset = read_applications(name)
        clean += [measure(name, dataset, share, caught[name]) for share in LEARNT_SHARES]
    headers = ["data", "commonest issue", "learnt from", "later", "flagged", "by a format 1 bundle"]
    print(text_table("Clean applications with an issue", headers, clean, text_columns=2), end="\n\n")
    kinds = list(dict.fromkeys(fault for found in caught.values() for fault in found))
    rows = [
        [name, *(f"{found[kind][True] / found[kind].total():.0%}" if kind in found else "" for kind in kinds)]
        for name, found in caught.items()
    ]
    print(text_table("Broken values caught, in the fields that a model would read", ["data", *kinds], rows))


if __name__ == "__main__":
    main(sys.argv[1:] or list(DATA_SETS))
