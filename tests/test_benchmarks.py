"""The benchmarks are run by hand, so a rename in the source can break them unnoticed."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_benchmark_imports():
    # The peers are programs for other engines, which the tests do not install.
    files = [file.relative_to(ROOT) for file in (ROOT / "benchmarks").rglob("*.py") if "peers" not in file.parts]
    modules = [".".join(file.with_suffix("").parts) for file in files]
    done = subprocess.run([sys.executable, "-c", f"import {', '.join(modules)}"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
