"""Exports a torch module as an ONNX graph, so that serving needs no torch."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

OPSET = 18


def export_graph(
    module: torch.nn.Module, path: Path, inputs: Mapping[str, torch.Tensor], outputs: Sequence[str]
) -> None:
    """Traces `module(*inputs.values())`. The first axis of every input and output is the row, and may be any length."""
    with warnings.catch_warnings(), torch.no_grad():
        # The tracing exporter is deprecated, but the newer one takes seconds and records source paths in the graph.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "rows"} for name in [*inputs, *outputs]},
            opset_version=OPSET,
            dynamo=False,
        )
