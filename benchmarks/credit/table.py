"""Compares the credit model with its rivals: `python -m benchmarks.credit.table --help`."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
from scipy import stats

from benchmarks.credit.contenders import STUDIES
from benchmarks.credit.results import Results
from benchmarks.credit.trials import make_trial
from lendstream._util.threads import one_thread
from lendstream.config import load_config
from lendstream.errors import UserError
from lendstream.stats import auc, auc_estimate

Study = Literal["targets", "scorecards", "rivals", "ablations", "sweeps", "ours"]


def main(
    *sources: str,
    study: tuple[Study, ...] = ("rivals", "ablations", "sweeps"),
    seeds: int = 5,
    config: Path | None = None,
    work: Path | None = None,
) -> None:
    """Print out-of-time results on mob6 as Markdown tables.

    Parameters
    ----------
    sources
        History folders, `simulator-N` for N applicants, `lendingclub`, or `gmsc-` or `taiwan-` followed by
        `scorecard`, `random` or `poor`. A lender's own history is judged on its drawn loans; the others on everyone.
    study
        A table to print; may be repeated.
    seeds
        How many runs to average.
    config
        A config file, for its features, labels and exclusions.
    work
        A folder that keeps finished runs. Empty it when the model or a history changes.
    """
    settings, data = load_config(config), os.environ.get("LENDSTREAM_DATA")
    with tempfile.TemporaryDirectory() as scratch, one_thread():
        for source in sources:
            trials = partial(make_trial, source, config=settings, data=Path(data) if data else None)
            results = Results(work or Path(scratch), f"{source} {config and config.read_text()}", trials)
            for name in study:
                print(f"\n### {source}: {name}\n\n{_table(results, name, range(seeds))}", flush=True)


def _table(results: Results, study: str, seeds: range) -> str:
    truths = [results.truth(seed)[:2] for seed in seeds]
    risks = {name: [results.risks(name, item, seed) for seed in seeds] for name, item in STUDIES[study].items()}
    baseline = next(iter(risks))
    lines = [
        f"| Model | AUC | Gain over {baseline}, 95% over seeds | Test rows' margin | Rejects' predicted / true risk |",
        "|---|---|---|---|---|",
    ]
    for name, runs in risks.items():
        if runs[0] is None:
            continue
        aucs = [auc(labels, run) for (labels, _), run in zip(truths, runs, strict=True)]
        gains = [
            auc_estimate(truth[0], run, other) for truth, run, other in zip(truths, runs, risks[baseline], strict=True)
        ]
        ratios = [
            run[rejected].mean() / labels[rejected].mean()
            for (labels, rejected), run in zip(truths, runs, strict=True)
            if rejected.any()
        ]
        cells = [
            name,
            f"{np.mean(aucs):.4f}" + (f" ± {np.std(aucs, ddof=1):.4f}" if len(aucs) > 1 else ""),
            "" if name == baseline else _paired([gain.value for gain in gains]),
            "" if name == baseline else f"{np.mean([gain.high - gain.value for gain in gains]):.4f}",
            f"{np.mean(ratios):.2f}" if ratios else "unknown",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _paired(gains: list[float]) -> str:
    mean = np.mean(gains)
    if len(gains) < 2:
        return f"{mean:+.4f}"
    margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
    return f"{mean:+.4f} ({mean - margin:+.4f} to {mean + margin:+.4f})"


if __name__ == "__main__":
    try:
        cyclopts.run(main)
    except UserError as error:
        sys.exit(f"error: {error}")
