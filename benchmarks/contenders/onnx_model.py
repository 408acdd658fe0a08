"""A case as an ONNX model, for ONNX Runtime and OpenVINO."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ..cases import Case
from ..data import Data
from ..graph import nodes


def onnx_model(case: Case, d: Data) -> bytes:
    rank = len(case.shape) - 2
    made: list[Any] = []
    constants: list[Any] = []
    if case.op.endswith("training") or case.group == "unprepared":
        raise NotImplementedError

    def emit(op: str, inputs: list[Any], extra_output: bool = False, **attrs: Any) -> str:
        for i, value in enumerate(inputs):
            if isinstance(value, np.ndarray):
                inputs[i] = f"c{len(constants)}"
                constants.append(numpy_helper.from_array(value, inputs[i]))
        name = f"v{len(made)}"
        made.append(helper.make_node(op, inputs, [name] + ["indices"] * extra_output, **attrs))
        return name

    values = [emit("Transpose", ["x"], perm=[0, rank + 1, *range(1, rank + 1)]) if case.channels_last else "x"]
    for op, inputs, a in nodes(case, d):
        xs: list[Any] = [values[i] for i in inputs]
        window: dict[str, Any] = {}
        if "stride" in a:
            window = {"strides": [a["stride"]] * rank, "pads": [a["pad"]] * 2 * rank}
        if op == "conv":
            window |= {"dilations": [a["dilation"]] * rank, "group": a["groups"]}
            y = emit("Conv", [*xs, a["weight"], a["bias"]], **window)
        elif op == "fc":
            y = emit("Gemm", [*xs, a["weight"], a["bias"]])
        elif op in ("relu", "add", "flatten"):
            y = emit(op.title(), xs)
        elif op.startswith("adaptive"):
            if a["size"] != 1:
                raise NotImplementedError
            y = emit("GlobalMaxPool" if "max" in op else "GlobalAveragePool", xs)
        elif "pool" in op:
            pool = "MaxPool" if "max" in op else "AveragePool"
            y = emit(pool, xs, op.endswith("index"), kernel_shape=[a["k"]] * rank, **window)
        elif op == "instance_norm":
            y = emit("InstanceNormalization", [*xs, a["scale"], a["bias"]])
        elif op == "batch_norm":
            y = emit("BatchNormalization", xs + [a[key] for key in ("scale", "bias", "mean", "var")])
        else:
            shape = (-1,) + (1,) * rank
            y = emit("Add", [emit("Mul", [*xs, a["scale"].reshape(shape)]), a["bias"].reshape(shape)])
        values.append(y)
    y = emit("Transpose", values[-1:], perm=[0, *range(2, rank + 2), 1]) if case.channels_last else values[-1]
    kind = helper.np_dtype_to_tensor_dtype(d.x.dtype)
    outputs = [helper.make_tensor_value_info(y, kind, None)]
    if case.op.endswith("index"):
        outputs.append(helper.make_tensor_value_info("indices", helper.np_dtype_to_tensor_dtype(np.dtype("i8")), None))
    graph = helper.make_graph(made, "case", [helper.make_tensor_value_info("x", kind, d.x.shape)], outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9).SerializeToString()
