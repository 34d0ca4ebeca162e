"""Runs contenders, and keeps each result, so that a long comparison can be stopped and resumed."""

import hashlib
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.credit.contenders import CEILING, Contender
from benchmarks.credit.trials import Trial
from lendstream._util.atomic_write import atomic_write
from lendstream._util.progress import notice


class Results:
    def __init__(self, work: Path, identity: str, make_trial: Callable[[int], Trial]) -> None:
        """`identity` is whatever tells this source and config from another."""
        self._folder = work / hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._trial = cache(make_trial)

    def truth(self, seed: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """The test's labels, which of its rows were rejected, and whether the source knows every outcome."""

        def describe():
            trial = self._trial(seed)
            return [trial.test_labels.tolist(), trial.test_rejected.tolist(), trial.hidden_labels is not None]

        labels, rejected, knows_all = self._kept(f"truth {seed}", describe)
        return np.array(labels), np.array(rejected), knows_all

    def risks(self, name: str, contender: Contender, seed: int) -> np.ndarray | None:
        if name == CEILING and not self.truth(seed)[2]:
            return None

        def fit():
            settings = self._kept(f"settings {contender.tuned_as or name}", lambda: self._tune(contender))
            return contender.fit(self._trial(seed), settings)[0].tolist()

        return np.array(self._kept(f"{name} {seed}", fit))

    def _tune(self, contender: Contender) -> dict:
        """On the first seed's held-back folds. The test rows play no part."""
        if len(contender.grid) == 1:
            return contender.grid[0]
        return min(contender.grid, key=lambda settings: contender.fit(self._trial(0), settings)[1])

    def _kept(self, name: str, make):
        path = self._folder / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)}.json"
        if not path.exists():
            text = json.dumps(make())
            with atomic_write(path) as draft:
                draft.write_text(text)
            notice(f"Done: {name}")
        return json.loads(path.read_text())
