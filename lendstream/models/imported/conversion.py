"""Turns an XGBoost, scikit-learn or ONNX model into one ONNX graph. Nothing is ever unpickled."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import xgboost
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnx.external_data_helper import uses_external_data

from lendstream.errors import UserError, suggest
from lendstream.models.imported.serving import MISSING_TEXT, Port, PortType
from lendstream.models.onnx_export import OPSET, trees_graph

_PORT_TYPES: dict[int, PortType] = {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.INT64: "int64",
    TensorProto.BOOL: "bool",
    TensorProto.STRING: "object",
}


@dataclass(frozen=True)
class Converted:
    """A model as a graph with one output, and the original to check that against."""

    library: str
    graph: onnx.ModelProto
    columns: list[str]
    """The training table's columns that the graph reads. Its ports refer to them by place."""
    ports: list[Port]
    original: Callable[[pl.DataFrame], NDArray[Any]]
    """The original's probability of default for each row of a training table."""
    base_log_odds: float | None = None
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    """By column, the texts that the graph takes as their numbers."""

    def reordered(self, columns: list[str]) -> "Converted":
        """The same, with its columns in this order."""
        places = [columns.index(name) for name in self.columns]
        ports = [port.model_copy(update={"columns": [places[at] for at in port.columns]}) for port in self.ports]
        return replace(self, columns=columns, ports=ports)


def convert(model: object, table: pl.DataFrame, columns: Sequence[str] | None) -> Converted:
    """`columns` are the model's inputs in order. They are needed only if the model does not name them itself."""
    if isinstance(model, Path | str):
        model = _read(Path(model))
    if isinstance(model, onnx.ModelProto):
        return _from_onnx(model, table, columns)
    if isinstance(model, xgboost.Booster | xgboost.XGBModel):
        return _from_xgboost(model, table, columns)
    if hasattr(model, "predict_proba"):
        return _from_scikit_learn(model, table, columns)
    raise UserError(f"expected an XGBoost, scikit-learn or ONNX classifier, found {type(model).__name__}.")


def _read(path: Path) -> object:
    if path.suffix.lower() not in (".onnx", ".json", ".ubj"):
        raise UserError(
            f"{path}: expected an .onnx file, or XGBoost's .json or .ubj. A pickle can run any code, so it is never "
            "opened: load it yourself, and pass the model to `lendstream.import_model`."
        )
    data = path.read_bytes()
    try:
        return onnx.load_from_string(data) if path.suffix.lower() == ".onnx" else xgboost.Booster(model_file=path)
    except Exception:  # Each parser has errors of several types.
        raise UserError(f"{path} is not an ONNX or XGBoost model, or it is damaged.") from None


def _named(own: Sequence[str] | None, given: Sequence[str] | None, count: int, table: pl.DataFrame) -> list[str]:
    if own is not None and given is not None and list(own) != list(given):
        raise UserError(f"the model names its own inputs ({', '.join(own)}), and `inputs` differs. Leave that out.")
    names = list(own if own is not None else given or ())
    if len(names) != count or len(set(names)) != count:
        raise UserError(
            f"the model has {count} inputs with no names, and `inputs` names {len(set(names))}. "
            "List the training table's columns that it was fitted on, in order."
        )
    for name in names:
        if name not in table.columns:
            raise UserError(
                f"the model reads {name!r}, which is not in the training table. {suggest(name, table.columns)} "
                "Use the config that the table was made with, and define any column that you added as a feature."
            )
    return names


def _as_pandas(table: pl.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """As `to_pandas` gives the table, but a flag with gaps is a number, not an object."""
    columns = (table.get_column(name) for name in names)
    numbered = [each.cast(pl.Float64) if each.dtype == pl.Boolean and each.has_nulls() else each for each in columns]
    return pl.DataFrame(numbered).to_pandas()


def _from_xgboost(
    model: xgboost.Booster | xgboost.XGBModel, table: pl.DataFrame, given: Sequence[str] | None
) -> Converted:
    if isinstance(model, xgboost.XGBModel) and not model.__sklearn_is_fitted__():
        raise UserError("the model is not fitted yet.")
    booster = model if isinstance(model, xgboost.Booster) else model.get_booster()
    learner = json.loads(booster.save_config())["learner"]
    kinds = learner["gradient_booster"]["name"], learner["objective"]["name"]
    if kinds not in (("gbtree", "binary:logistic"), ("gbtree", "reg:logistic")):
        raise UserError(f"expected an XGBoost model of gbtree and binary:logistic, found {' and '.join(kinds)}.")
    names = _named(booster.feature_names, given, booster.num_features(), table)
    stored = booster.get_categories(export_to_arrow=True).to_arrow() or ()
    categories = {name: texts.to_pylist() for name, (_, texts) in zip(names, stored, strict=False) if texts is not None}
    # As XGBClassifier predicts after early stopping.
    rounds = int(booster.attr("best_iteration") or booster.num_boosted_rounds() - 1) + 1

    def original(rows: pl.DataFrame) -> NDArray[Any]:
        frame = _as_pandas(rows, names)
        for name, known in categories.items():
            frame[name] = pd.Categorical(frame[name].where(frame[name].isin(known)), known)
        if isinstance(model, xgboost.XGBClassifier):
            return model.predict_proba(frame, validate_features=False)[:, 1]
        risks: NDArray[Any] = booster.inplace_predict(frame, iteration_range=(0, rounds), validate_features=False)
        return risks

    base = float(learner["learner_model_param"]["base_score"].strip("[]"))
    port = Port(name="values", dtype="float32", columns=list(range(len(names))))
    graph = trees_graph([booster[:rounds]])
    return Converted("XGBoost", graph, names, [port], original, float(np.log(base / (1 - base))), categories)


def _from_scikit_learn(model: Any, table: pl.DataFrame, given: Sequence[str] | None) -> Converted:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import ColumnTransformer

    if list(getattr(model, "classes_", ())) != [0, 1]:
        raise UserError("expected a classifier that is fitted on labels of 0 and 1, where 1 is a default.")
    own = getattr(model, "feature_names_in_", None)
    names = _named(None if own is None else list(own), given, model.n_features_in_, table)
    first = model
    while hasattr(first, "steps"):
        first = first[0]
    types = [("values", FloatTensorType([None, len(names)]))]
    if isinstance(first, ColumnTransformer):
        types = [
            (name, (StringTensorType if table[name].dtype == pl.String else FloatTensorType)([None, 1]))
            for name in names
        ]
    _spell_missing_text(spelt := copy.deepcopy(model))
    try:
        graph = _with_one_output(convert_sklearn(spelt, initial_types=types, target_opset={"": OPSET, "ai.onnx.ml": 3}))
    except Exception as error:
        raise UserError(
            f"skl2onnx cannot convert this model: {str(error).splitlines()[0]:.300} "
            "Move the step that it lacks into a feature, or convert the model yourself and pass the ONNX graph."
        ) from error

    def original(rows: pl.DataFrame) -> NDArray[Any]:
        frame = _as_pandas(rows, names)
        risks: NDArray[Any] = model.predict_proba(frame.to_numpy(np.float64) if own is None else frame)[:, 1]
        return risks

    columns, ports = _ports(graph, table, None if isinstance(first, ColumnTransformer) else names)
    return Converted("scikit-learn", graph, columns, ports, original)


def _spell_missing_text(step: Any) -> None:
    """skl2onnx converts an imputer of text only if that takes some text for the missing value."""
    if any(isinstance(fill, str) for fill in getattr(step, "statistics_", ())):
        step.missing_values = MISSING_TEXT
    for _, inner, *_ in getattr(step, "steps", None) or getattr(step, "transformers_", ()):
        _spell_missing_text(inner)


def _from_onnx(model: onnx.ModelProto, table: pl.DataFrame, given: Sequence[str] | None) -> Converted:
    if any(map(uses_external_data, model.graph.initializer)):
        raise UserError("the ONNX model keeps its weights in other files. Save it as one file.")
    graph = _with_one_output(model)
    columns, ports = _ports(graph, table, given)

    def original(rows: pl.DataFrame) -> NDArray[Any]:
        feed = {}
        for port in ports:
            sent = pl.DataFrame([rows.get_column(columns[place]) for place in port.columns])
            values = (sent.fill_null(MISSING_TEXT) if port.dtype == "object" else sent.cast(pl.Float64)).to_numpy()
            feed[port.name] = (values.ravel() if port.is_flat else values).astype(port.dtype)
        session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
        risks: NDArray[Any] = session.run(None, feed)[0].reshape(len(rows), -1)[:, -1]
        return risks

    return Converted("ONNX", graph, columns, ports, original)


def _with_one_output(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph with just its probabilities as a tensor, and without the inputs that nothing reads."""
    source = model.graph
    mapped = [
        helper.make_tensor_value_info(node.input[0], TensorProto.FLOAT, None)
        for node in source.node
        if node.op_type == "ZipMap"
    ]
    real = [
        each for each in source.output if each.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.DOUBLE)
    ]
    if len(outputs := mapped or real) != 1:
        raise UserError(f"expected a graph with one output of probabilities, found {len(outputs)}.")
    nodes, needed = list[onnx.NodeProto](), {outputs[0].name}
    for node in reversed(source.node):
        if needed.intersection(node.output):
            nodes.insert(0, node)
            needed.update(node.input)
    weights = {each.name for each in source.initializer}
    inputs = [each for each in source.input if each.name in needed - weights]
    graph = helper.make_graph(nodes, "imported", inputs, outputs, source.initializer)
    return helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
    )


def _ports(model: onnx.ModelProto, table: pl.DataFrame, given: Sequence[str] | None) -> tuple[list[str], list[Port]]:
    """The columns that the graph reads, and its ports. A port is named after a column, or takes the next of `given`."""
    ports, count = [], 0
    for port in model.graph.input:
        tensor = port.type.tensor_type
        if tensor.elem_type not in _PORT_TYPES or len(tensor.shape.dim) not in (1, 2):
            raise UserError(f"the graph's input {port.name!r} must be rows of floats, int64, booleans or text.")
        is_flat = len(tensor.shape.dim) == 1
        width = 1 if is_flat else tensor.shape.dim[1].dim_value or len(given or ())
        places = list(range(count, count := count + width))
        ports.append(Port(name=port.name, dtype=_PORT_TYPES[tensor.elem_type], columns=places, is_flat=is_flat))
    if given is None and count == len(ports):
        # Converters replace the characters that a name in C may not have.
        spellings = {re.sub(r"^(?=[0-9])|\W", "_", name): name for name in table.columns}
        given = [port.name if port.name in table.columns else spellings.get(port.name, port.name) for port in ports]
    return _named(None, given, count, table), ports
