"""Exports networks and boosted trees as ONNX graphs, so that serving needs neither torch nor XGBoost."""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any

import torch
import xgboost
from onnx import ModelProto, TensorProto, helper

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
    """Exports boosted trees, since XGBoost's own predictor takes longer for one row than a whole score may."""
    path.write_bytes(trees_graph(boosters).SerializeToString())


def trees_graph(boosters: Sequence[xgboost.Booster]) -> ModelProto:
    """The graph takes `values`, and gives `margins` with a column for each booster, without its base score."""
    attributes: dict[str, Any] = defaultdict(list)
    trees = (
        (column, tree)
        for column, booster in enumerate(boosters)
        for tree in json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
    )
    for number, (column, tree) in enumerate(trees):
        for node in _nodes(tree, number, column):
            for name, value in node.items():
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
    return helper.make_model_gen_version(graph, opset_imports=operators)


def _nodes(tree: dict[str, Any], number: int, column: int) -> Iterator[dict[str, Any]]:
    """Each node's attributes. A split on several categories becomes a chain of nodes that test one each."""
    spare = count(len(tree["left_children"]))
    for node, (left, right) in enumerate(zip(tree["left_children"], tree["right_children"], strict=True)):
        value, missing_goes_left = float(tree["split_conditions"][node]), tree["default_left"][node]
        attributes = partial(_node, number, tree["split_indices"][node])
        if left == _LEAF:
            leaf = {"target_treeids": number, "target_nodeids": node, "target_ids": column, "target_weights": value}
            yield attributes(node, "LEAF", 0, 0, 0, missing_goes_left) | leaf
        elif not tree["split_type"][node]:
            yield attributes(node, "BRANCH_LT", value, left, right, missing_goes_left)
        else:
            # XGBoost sends the named categories to the right.
            at = tree["categories_nodes"].index(node)
            named = tree["categories"][tree["categories_segments"][at] :][: tree["categories_sizes"][at]]
            chain = pairwise([node, *islice(spare, len(named) - 1), left])
            for category, (test, following) in zip(named, chain, strict=True):
                yield attributes(test, "BRANCH_EQ", category, right, following, not missing_goes_left)


def _node(
    tree: int, feature: int, node: int, mode: str, value: float, yes: int, no: int, missing_is_yes: bool
) -> dict[str, Any]:
    return {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": feature,
        "nodes_modes": mode,
        "nodes_values": float(value),
        "nodes_truenodeids": yes,
        "nodes_falsenodeids": no,
        "nodes_missing_value_tracks_true": int(missing_is_yes),
    }
