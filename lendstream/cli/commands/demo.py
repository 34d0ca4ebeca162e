import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators


def run(
    *,
    kafka: bool = False,
    applicants: Annotated[int, Parameter(validator=validators.Number(gte=200, lte=100_000))] = 4000,
    seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 240,
    out: Path | None = None,
) -> None:
    """Simulate a lender, train its models, score new applicants, and show the results.

    Parameters
    ----------
    kafka
        Stream through a local Apache Kafka and a worker, until Ctrl-C. Needs Java 17 or later.
    applicants
        How many past applicants to train on. Half as many are scored.
    seconds
        With --kafka, how long the two simulated years take.
    out
        A new folder for the files. By default, one among the system's temporary files.
    """
    import tempfile

    from lendstream.cli.demo import runs
    from lendstream.cli.demo.lender import set_up
    from lendstream.errors import UserError
    from lendstream.simulator.broker import find_java

    if kafka:
        # Before the training, which a missing Java would waste.
        find_java()
    folder = out or Path(tempfile.mkdtemp(prefix="lendstream-demo-"))
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder with --out.")
    lender, at_terminal = set_up(folder, applicants), sys.stdin.isatty() and sys.stdout.isatty()
    if kafka:
        with suppress(KeyboardInterrupt):
            runs.on_kafka(lender, at_terminal, seconds)
    else:
        runs.in_process(lender, at_terminal)
