"""Lendstream installed outside its checkout."""

import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lendstream.cli import TASKS, commands

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


def test_help_loads_nothing_heavy(tmp_path):
    script = "import sys, lendstream.cli as cli; cli.main(['--help']); print(*sys.modules)"
    shown = run(sys.executable, "-c", script, cwd=tmp_path).stdout.split()
    assert {"worker", "train", "demo"} <= set(shown)
    assert not {"torch", "faust", "polars", "numpy", "pydantic", "kafka"} & set(shown)


def test_every_command_is_under_one_task():
    modules = [module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__)]
    assert sorted(name for names in TASKS.values() for name in names) == sorted(modules)


def test_the_wheel_holds_every_file_and_a_subscriber_needs_no_extra(tmp_path):
    if not (uv := shutil.which("uv", path=Path(sys.executable).parent)):
        pytest.skip("needs uv, which `make test` installs")
    for command in (
        ("build", "--wheel", "--out-dir", tmp_path, ROOT),
        ("venv", "--python", sys.executable, "env"),
        ("pip", "install", "--python", "env", "--no-index", "--no-deps", "--find-links", tmp_path, "lendstream"),
        ("pip", "install", "--python", "env", "--constraint", ROOT / "constraints.txt", "-r", ROOT / "pyproject.toml"),
    ):
        assert (done := run(uv, *command, cwd=tmp_path)).returncode == 0, done.stderr
    (site,) = (tmp_path / "env/lib").glob("*/site-packages")
    sources = [path.relative_to(ROOT) for path in (ROOT / "lendstream").rglob("*.*") if "__pycache__" not in path.parts]
    assert [path for path in sources if not (site / path).exists()] == []
    assert not {"torch", "faust", "polars"} & {path.name for path in site.iterdir()}

    python, lendstream = tmp_path / "env/bin/python", tmp_path / "env/bin/lendstream"
    assert run(python, "-c", "from lendstream.streams.subscriber import Subscriber", cwd=tmp_path).returncode == 0
    assert '"applicant_id"' in run(lendstream, "schema", cwd=tmp_path).stdout
    refused = run(lendstream, "simulate", "--applicants", 9, "--out", "history", cwd=tmp_path)
    assert refused.returncode == 1 and "pip install" in refused.stderr and "Traceback" not in refused.stderr
