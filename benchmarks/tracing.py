"""Stands in for ndnn while an example runs, and writes its calls down as nodes for the peers and the reference.

It has the calls that examples/ makes, with channels last. Where an example is written in a way that suits only ndnn,
the nodes have the form that PyTorch's own models have, which the peers' optimisers know. A layer's
`precision` is no part of them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ndnn import ConvBN as ConvBN  # a plain record

from .graph import EPSILON, Array, Graph, Shape, folded


@dataclass
class Value:
    """What the example takes for an array."""

    graph: Graph
    number: int

    @property
    def shape(self) -> Shape:
        batch, channels, *plane = self.graph.shapes[self.number]
        return (batch, *plane, channels)


def _number(value: Value | None) -> int | None:
    return None if value is None else value.number


def _result(x: Value, number: int, out: Value | None = None) -> Value:
    if out is None:
        return Value(x.graph, number)
    out.number = number
    return out


def _require_channels_last(data_format: str) -> None:
    if data_format != "NHWC":
        raise ValueError(f"data_format is {data_format!r}; only NHWC is traced")


class Conv:
    def __init__(
        self, weight: Array, bias: Array | None = None, *, data_format: str, precision: str, **options: Any
    ) -> None:
        _require_channels_last(data_format)
        self._arrays = {"weight": np.ascontiguousarray(weight)} | ({} if bias is None else {"bias": bias})
        options.pop("groups", None)  # the weight's shape tells them
        padding = options.pop("padding", 0)
        self._options = options | {"padding": weight.shape[-1] // 2 if padding == "same" else padding}

    @classmethod
    def from_conv_bn(cls, unit: ConvBN, **options: Any) -> Conv:
        arrays = folded(unit.weight, unit.scale, unit.bias, unit.mean, unit.var)
        window: dict[str, Any] = {"stride": unit.stride, "padding": unit.padding, "dilation": unit.dilation}
        return cls(arrays["weight"], arrays["bias"], **window, **options)

    def __call__(self, x: Value, residual: Value | None = None) -> Value:
        g = x.graph
        if self._is_linear_layer(x):
            matrix = np.ascontiguousarray(self._arrays["weight"][:, :, 0, 0].T)
            epilogue: dict[str, Any] = {"activation": self._options.get("activation"), "residual": _number(residual)}
            return Value(g, g.fc(x.number, self._arrays | {"weight": matrix}, **epilogue))
        if residual is not None and self._is_other_half(residual):
            return self._of_concatenation(x)
        return Value(g, g.conv(x.number, self._arrays, **self._options, residual=_number(residual)))

    def _is_linear_layer(self, x: Value) -> bool:
        """A 1x1 convolution after a layer norm is one, so that a peer keeps the channels last from the norm on."""
        is_pointwise = self._arrays["weight"].shape[2:] == (1, 1) and self._options.get("stride", 1) == 1
        return is_pointwise and x.number > 0 and x.graph.nodes[x.number - 1].op in ("layer_norm", "fc")

    def _is_other_half(self, residual: Value) -> bool:
        """Whether the residual was just made by a bare convolution, with a kernel like this one."""
        nodes = residual.graph.nodes
        if residual.number != len(nodes) or not nodes or nodes[-1].op != "conv":
            return False
        arrays = nodes[-1].arrays
        return "bias" not in arrays and arrays["weight"].shape == self._arrays["weight"].shape

    def _of_concatenation(self, x: Value) -> Value:
        """In place of the sum of two convolutions."""
        g = x.graph
        other = g.pop()
        batch, channels, *plane = other.x_shape
        both = g.add("concatenate", x.number, others={"other": other.x}, shape=(batch, 2 * channels, *plane), axis=1)
        weight = np.concatenate([self._arrays["weight"], other.arrays["weight"]], axis=1)
        return Value(g, g.conv(both, self._arrays | {"weight": weight}, **self._options))


class ConvTranspose:
    def __init__(self, weight: Array, bias: Array, *, stride: int, data_format: str, precision: str) -> None:
        _require_channels_last(data_format)
        self._arrays, self._stride = {"weight": weight, "bias": bias}, stride

    def __call__(self, x: Value) -> Value:
        return _result(x, x.graph.conv_transpose(x.number, self._arrays, self._stride))


class FC:
    def __init__(
        self, weight: Array, bias: Array, *, in_num_col_dims: int, precision: str, activation: str | None = None
    ) -> None:
        self._arrays, self._activation = {"weight": np.ascontiguousarray(weight), "bias": bias}, activation

    def __call__(self, x: Value) -> Value:
        return _result(x, x.graph.fc(x.number, self._arrays, flatten=len(x.shape) > 2, activation=self._activation))


def affine_channel(x: Value, gate: Value, *, data_format: str, out: Value | None = None) -> Value:
    """The linear layers that made the gate are written again for images of one pixel, which a peer broadcasts."""
    _require_channels_last(data_format)
    g = x.graph
    layers = []
    while g.nodes[-1].op == "fc":
        layers.append(g.pop())
    scale = layers[-1].x
    for layer in reversed(layers):
        scale = g.fc(scale, layer.arrays, activation=layer.options.get("activation"))
    assert scale == gate.number
    return _result(x, g.add("affine_channel", x.number, others={"scale": scale}), out)


def instance_norm(
    x: Value,
    scale: Array,
    bias: Array,
    *,
    data_format: str,
    activation: str | None = None,
    residual: Value | None = None,
    out: Value | None = None,
) -> Value:
    _require_channels_last(data_format)
    arrays = {"scale": scale, "bias": bias}
    return _result(
        x, x.graph.add("instance_norm", x.number, arrays, activation=activation, residual=_number(residual)), out
    )


def layer_norm(x: Value, scale: Array, bias: Array, *, epsilon: float = EPSILON) -> Value:
    return _result(x, x.graph.add("layer_norm", x.number, {"scale": scale, "bias": bias}, axis=1, epsilon=epsilon))


def max_pool(x: Value, kernel_size: int, *, data_format: str) -> Value:
    _require_channels_last(data_format)
    return _result(x, x.graph.pool("max_pool", x.number, kernel_size, stride=kernel_size))


def adaptive_avg_pool(x: Value, output_size: int, *, data_format: str) -> Value:
    _require_channels_last(data_format)
    return _result(x, x.graph.adaptive_pool("adaptive_avg_pool", x.number, output_size))


def resize(x: Value, output_size: tuple[int, int], *, mode: str, data_format: str) -> Value:
    _require_channels_last(data_format)
    return _result(x, x.graph.resize(x.number, output_size[0] / x.shape[1], mode))
