"""A case as an ONNX model, for ONNX Runtime and OpenVINO, in the forms that their optimisers know."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..graph import EPSILON, Array, Node
from ..workload import Workload
from . import require_plain_inference

_OPSET, _IR_VERSION = 20, 9  # the first with Gelu
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "hardswish": ("HardSwish", {}),
    "elu": ("Elu", {}),
    "softplus": ("Softplus", {}),
    "mish": ("Mish", {}),
}
_RESIZE_MODES: dict[str, dict[str, Any]] = {
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic"},
    "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
}
_AS_PILLOW = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}


class Writer:
    """A method for each operator takes the node, the name of its `x`, and the node's other arguments."""

    def __init__(self, dtype: Any) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._dtype = dtype
        self._before_transposing: dict[str, str] = {}

    def emit(self, op: str, *inputs: Any, more_outputs: Any = (), **attributes: Any) -> str:
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                self.constants.append(numpy_helper.from_array(value, f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name, *more_outputs], **attributes))
        return name

    def to_first(self, x: str, ndim: int) -> str:
        y = self.emit("Transpose", x, perm=[0, ndim - 1, *range(1, ndim - 1)])
        self._before_transposing[y] = x
        return y

    def to_last(self, x: str, ndim: int) -> str:
        """It undoes `to_first` with no node, as an exporter would."""
        return self._before_transposing.get(x) or self.emit("Transpose", x, perm=[0, *range(2, ndim), 1])

    def activation(self, x: str, name: str | None) -> str:
        if name == "silu":
            return self.emit("Mul", x, self.emit("Sigmoid", x))
        if name == "quick_gelu":
            return self.emit("Mul", x, self.emit("Sigmoid", self.emit("Mul", x, np.array(1.702, self._dtype))))
        if name == "relu6":
            return self.emit("Clip", x, np.array(0, self._dtype), np.array(6, self._dtype))
        return self.emit(_ACTIVATIONS[name][0], x, **_ACTIVATIONS[name][1]) if name else x

    def write(self, node: Node, x: str, others: dict[str, str]) -> str:
        arguments = node.arrays | node.options | others
        residual, activation = arguments.pop("residual", None), arguments.pop("activation", None)
        method: Callable[..., str] | None = getattr(self, f"_{node.op}", None)
        if method is None:
            raise NotImplementedError
        # As in torchvision's ConvNeXt, a linear layer of an image runs channels last, and so does its activation.
        if node.op == "fc" and len(node.shape) > 2 and max(node.shape[2:]) > 1:
            y = self.emit("MatMul", self.to_last(x, len(node.shape)), arguments["weight"])
            y = self.to_first(self.activation(self.emit("Add", y, arguments["bias"]), activation), len(node.shape))
            return self.emit("Add", y, residual) if residual else y
        y = method(node, x, **arguments)
        return self.activation(self.emit("Add", y, residual) if residual else y, activation)

    def _activate(self, node: Node, x: str) -> str:
        return x

    def _conv(self, node: Node, x: str, weight: Array, stride: int, padding: int, **rest: Any) -> str:
        rank = weight.ndim - 2
        if "padding_mode" in rest:
            x, padding = self.emit("Pad", x, np.array(([0, 0] + [padding] * rank) * 2), mode=rest["padding_mode"]), 0
        window = _window(node, stride, padding) | {"dilations": [rest["dilation"]] * rank, "group": rest["groups"]}
        return self.emit("Conv", x, *node.arrays.values(), **window)

    def _conv_transpose(self, node: Node, x: str, stride: int, padding: int, output_padding: int, **rest: Any) -> str:
        window = _window(node, stride, padding) | {"output_padding": [output_padding] * (len(node.shape) - 2)}
        return self.emit("ConvTranspose", x, *node.arrays.values(), group=rest["groups"], **window)

    def _fc(self, node: Node, x: str, weight: Array, bias: Array, in_num_col_dims: int | None = None) -> str:
        if len(node.shape) > 2:  # in a gate, which then stays in the convolutions' own memory format
            return self.emit("Conv", x, weight.T[:, :, None, None].copy(), bias)
        return self.emit("Gemm", self.emit("Flatten", x) if in_num_col_dims else x, weight, bias)

    def _max_pool(self, node: Node, x: str, kernel_size: int, return_indices: bool = False, **window: int) -> str:
        more = ("indices",) if return_indices else ()
        kernel = [kernel_size] * (len(node.shape) - 2)
        return self.emit("MaxPool", x, more_outputs=more, kernel_shape=kernel, **_window(node, **window))

    def _avg_pool(self, node: Node, x: str, kernel_size: int, **window: int) -> str:
        return self.emit(
            "AveragePool", x, kernel_shape=[kernel_size] * (len(node.shape) - 2), **_window(node, **window)
        )

    def _adaptive_avg_pool(self, node: Node, x: str, output_size: int) -> str:
        if output_size != 1:
            raise NotImplementedError
        return self.emit("GlobalMaxPool" if "max" in node.op else "GlobalAveragePool", x)

    _adaptive_max_pool = _adaptive_avg_pool

    def _resize(self, node: Node, x: str, output_size: tuple[int, ...], mode: str, antialias: bool = False) -> str:
        attributes = _RESIZE_MODES[mode] | (_AS_PILLOW if antialias else {})
        factors = np.divide(node.shape, node.x_shape).astype(np.float32)
        if (factors % 1).any():
            return self.emit("Resize", x, "", "", np.array(node.shape), **attributes)
        return self.emit("Resize", x, "", factors, **attributes)

    def _prelu(self, node: Node, x: str, slope: Array) -> str:
        """With channels last, it needs no transposition."""
        if x in self._before_transposing:
            return self.to_first(self.emit("PRelu", self.to_last(x, len(node.shape)), slope), len(node.shape))
        return self.emit("PRelu", x, slope.reshape((-1,) + (1,) * (len(node.shape) - 2)))

    def _rms_norm(self, node: Node, x: str, scale: Array, axis: int, epsilon: float) -> str:
        """As PyTorch exports it. Both peers fuse this."""
        mean = self.emit("ReduceMean", self.emit("Pow", x, np.array(2, self._dtype)), np.array([axis]))
        root = self.emit("Sqrt", self.emit("Add", mean, np.array(epsilon, self._dtype)))
        return self.emit("Mul", self.emit("Div", x, root), scale)

    def _softmax(self, node: Node, x: str, axis: int) -> str:
        return self.emit("Softmax", x, axis=axis)

    def _log_softmax(self, node: Node, x: str, axis: int) -> str:
        return self.emit("LogSoftmax", x, axis=axis)

    def _concatenate(self, node: Node, x: str, other: str, axis: int) -> str:
        return self.emit("Concat", x, other, axis=axis)

    def _affine_channel(self, node: Node, x: str, scale: Array | str, bias: Array | None = None) -> str:
        if isinstance(scale, str) or bias is None:
            return self.emit("Mul", x, scale)
        shape = (-1,) + (1,) * (len(node.shape) - 2)
        return self.emit("Add", self.emit("Mul", x, scale.reshape(shape)), bias.reshape(shape))

    def _batch_norm(self, node: Node, x: str, scale: Array, bias: Array, mean: Array, var: Array) -> str:
        return self.emit("BatchNormalization", x, scale, bias, mean, var)

    def _instance_norm(self, node: Node, x: str, scale: Array, bias: Array) -> str:
        return self.emit("InstanceNormalization", x, scale, bias)

    def _group_norm(self, node: Node, x: str, scale: Array, bias: Array, groups: int) -> str:
        """As PyTorch exports it. OpenVINO fuses this, and ONNX Runtime has no kernel for the whole on the CPU."""
        grouped, ones = self.emit("Reshape", x, np.array([0, groups, -1])), np.ones(groups, self._dtype)
        normalised = self.emit("Reshape", self._instance_norm(node, grouped, ones, 0 * ones), np.array(node.shape))
        return self._affine_channel(node, normalised, scale, bias)

    def _layer_norm(self, node: Node, x: str, scale: Array, bias: Array, axis: int, epsilon: float = EPSILON) -> str:
        if axis == -1:
            return self.emit("LayerNormalization", x, scale, bias, epsilon=epsilon)
        ndim = len(node.shape)
        return self.to_first(self.emit("LayerNormalization", self.to_last(x, ndim), scale, bias, epsilon=epsilon), ndim)


def _window(node: Node, stride: int, padding: int) -> dict[str, Any]:
    rank = len(node.shape) - 2
    return {"strides": [stride] * rank, "pads": [padding] * 2 * rank}


def onnx_model(w: Workload) -> bytes:
    require_plain_inference(w)
    if w.case.group == "unprepared":
        raise NotImplementedError
    x, writer = w.x, Writer(w.x.dtype)
    values = [writer.to_first("x", x.ndim) if w.case.channels_last else "x"]
    for node in w.nodes:
        values.append(writer.write(node, values[node.x], {name: values[i] for name, i in node.others.items()}))
    y = writer.to_last(values[-1], x.ndim) if w.case.channels_last else values[-1]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs, outputs = (
        [helper.make_tensor_value_info("x", kind, x.shape)],
        [helper.make_tensor_value_info(y, kind, None)],
    )
    if "return_indices" in w.nodes[-1].options:
        outputs.append(helper.make_tensor_value_info("indices", TensorProto.INT64, None))
    used = {y, *(name for made in writer.nodes for name in made.input)}
    graph = helper.make_graph(
        [made for made in writer.nodes if made.output[0] in used], "case", inputs, outputs, writer.constants
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
