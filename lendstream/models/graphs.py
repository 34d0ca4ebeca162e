"""Runs an exported graph on one thread, with results that do not depend on the batch."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

# Keeps a block's intermediate values in the processor's cache, and bounds their memory.
_BLOCK_ROWS = 256


class Graph:
    """An ONNX graph, loaded for inference.

    ONNX Runtime rounds differently for a lone row, and for the values left over after its last full vector. Rows are
    therefore padded to a multiple of `row_multiple`. With 16 no tensor has such a remainder, whatever its width; a
    graph whose widths allow it can use less.
    """

    def __init__(self, path: Path, row_multiple: int = 16) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Errors are raised, so they need not be logged too.
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])
        self._inputs = [port.name for port in self._session.get_inputs()]
        self._outputs = [port.name for port in self._session.get_outputs()]
        self._row_multiple = row_multiple

    def run(self, **inputs: NDArray[Any]) -> list[NDArray[Any]]:
        """Takes at least one row of each input, by name. Gives the outputs in their exported order."""
        rows = len(next(iter(inputs.values())))
        if rows > _BLOCK_ROWS:
            blocks = [
                self.run(**{name: values[start : start + _BLOCK_ROWS] for name, values in inputs.items()})
                for start in range(0, rows, _BLOCK_ROWS)
            ]
            return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
        # The exporter drops an input that nothing reads.
        feed = {name: inputs[name] for name in self._inputs}
        if spare := -rows % self._row_multiple:
            padded = np.arange(rows + spare)
            feed = {name: values.take(padded, axis=0, mode="clip") for name, values in feed.items()}
        return [output[:rows] for output in self._session.run(self._outputs, feed)]
