"""Exports networks and boosted trees as ONNX graphs, so that serving needs neither torch nor XGBoost."""

import json
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import xgboost
from onnx import TensorProto, helper

OPSET = 18
_LEAF = -1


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


def export_trees(boosters: Sequence[xgboost.Booster], path: Path) -> None:
    """Exports boosted trees, since XGBoost's own predictor takes longer for one row than a whole score may.

    The graph takes `values`, and gives `margins` with a column for each booster.
    """
    attributes: dict[str, Any] = defaultdict(list)
    trees = (
        (column, tree)
        for column, booster in enumerate(boosters)
        for tree in json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    )
    for number, (column, tree) in enumerate(trees):
        for node in range(len(tree["left_children"])):
            for name, value in _node_attributes(tree, number, node, column).items():
                attributes[name].append(value)
    ensemble = helper.make_node(
        "TreeEnsembleRegressor", ["values"], ["margins"], domain="ai.onnx.ml", n_targets=len(boosters), **attributes
    )
    graph = helper.make_graph(
        [ensemble],
        "trees",
        [helper.make_tensor_value_info("values", TensorProto.FLOAT, ["rows", boosters[0].num_features()])],
        [helper.make_tensor_value_info("margins", TensorProto.FLOAT, ["rows", len(boosters)])],
    )
    operators = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", 3)]
    path.write_bytes(helper.make_model_gen_version(graph, opset_imports=operators).SerializeToString())


def _node_attributes(tree: dict[str, Any], number: int, node: int, column: int) -> dict[str, Any]:
    yes, no = tree["left_children"][node], tree["right_children"][node]
    mode, value, missing_is_yes = "BRANCH_LT", tree["split_conditions"][node], tree["default_left"][node]
    leaf = {}
    if yes == _LEAF:
        leaf = {"target_treeids": number, "target_nodeids": node, "target_ids": column, "target_weights": float(value)}
        mode, value, yes, no = "LEAF", 0, 0, 0
    elif tree["split_type"][node]:
        # XGBoost sends the named category to the right.
        value = tree["categories"][tree["categories_segments"][tree["categories_nodes"].index(node)]]
        mode, yes, no, missing_is_yes = "BRANCH_EQ", no, yes, not missing_is_yes
    return {
        "nodes_treeids": number,
        "nodes_nodeids": node,
        "nodes_featureids": tree["split_indices"][node],
        "nodes_modes": mode,
        "nodes_values": float(value),
        "nodes_truenodeids": yes,
        "nodes_falsenodeids": no,
        "nodes_missing_value_tracks_true": int(missing_is_yes),
        **leaf,
    }
