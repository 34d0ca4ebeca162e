"""The credit and drop-off models, their bundle and their reports."""

import os

# ONNX Runtime would otherwise report to its makers, from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
