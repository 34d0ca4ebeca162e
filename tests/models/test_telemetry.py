import subprocess
import sys


def test_loading_the_models_runtime_starts_no_telemetry(tmp_path):
    """Its telemetry begins by storing a device id and a session file."""
    script = "import os, lendstream.models; assert os.environ['ORT_DISABLE_TELEMETRY']; import lendstream.models.graphs"
    subprocess.run([sys.executable, "-c", script], env={"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []
