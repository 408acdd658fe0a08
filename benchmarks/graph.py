"""A case as a list of nodes, from which ndnn, each peer and the reference build their own programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
Shape: TypeAlias = tuple[int, ...]
Function: TypeAlias = Callable[..., Any]
State: TypeAlias = dict[str, Array]  # under torchvision's or timm's names

EPSILON = 1e-5  # the norms' default in ndnn, PyTorch and ONNX
INPUT = 0  # the number of the graph's input; node i writes value i + 1
NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}  # in a state dict


class Node(NamedTuple):
    """A call of the ndnn function `op`, under that function's names for its arguments.

    Shapes and `axis` are written for channels first. An `fc` of an image acts on its channels.
    transformers.py has three more kinds of node.
    """

    op: str
    x: int
    others: dict[str, int]  # further arguments that are values, such as a residual
    arrays: dict[str, Any]
    options: dict[str, Any]
    x_shape: Shape
    shape: Shape

    @property
    def trained(self) -> list[str]:
        """The names of the arrays that have gradients."""
        return [name for name in self.arrays if name.endswith(("weight", "scale", "slope", "bias", "key", "value"))]

    @property
    def operations(self) -> int:
        """Of the direct algorithm."""
        if self.op.endswith("attention"):
            return self._attention_operations()
        if "weight" not in self.arrays:
            return 0
        if self.op == "linear":
            return 2 * math.prod(self.shape[:-1]) * self.arrays["weight"].size
        batch, _, *plane = self.x_shape if self.op == "conv_transpose" else self.shape
        return 2 * batch * math.prod(plane) * self.arrays["weight"].size

    def _attention_operations(self) -> int:
        """Of the two products, for the pairs of a query and a key that it sees."""
        batch, queries, *channels = self.shape
        if "key" in self.arrays:
            keys = self.arrays["key"].shape[1]
        else:
            keys = queries + (self.arrays["past_key"].shape[1] if self.arrays else 0)
        pairs = sum(length**2 for length in self.options.get("lengths", ())) or queries * keys
        hidden = queries * (queries - 1) // 2 if self.options["causal"] else 0
        return 4 * batch * (pairs - hidden) * math.prod(channels)


class Graph:
    """Collects nodes, and draws their arrays from a fixed seed.

    A `fused` graph is ndnn's own, and may have a block or a whole model as one node. The plain graph of the same case
    draws the same arrays, and spells those nodes out for the peers and the reference.
    """

    def __init__(self, shape: Shape, dtype: str, fused: bool) -> None:
        self.nodes: list[Node] = []
        self.shapes = [shape]
        self.dtype, self.fused = dtype, fused
        self.last_inside = False  # whether ndnn turns a channels-first input to channels last, as a network should
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, spread: float = 1.0) -> Array:
        values = self.rng.standard_normal(shape, dtype=np.float32)
        values *= spread
        return values.astype(self.dtype, copy=False)

    def filters(self, out: int, inp: int, *kernel: int, gain: float = 1.0) -> Array:
        return self.normal(out, inp, *kernel, spread=gain / math.sqrt(inp * math.prod(kernel)))

    def affine(self, channels: int) -> dict[str, Array]:
        scale = self.rng.uniform(0.5, 1.5, channels).astype(self.dtype)
        return {"scale": scale, "bias": self.normal(channels, spread=0.1)}

    def batch_norm_arrays(self, channels: int) -> dict[str, Array]:
        var, mean = self.affine(channels).values()
        return self.affine(channels) | {"mean": mean, "var": var}

    def channels(self, x: int) -> int:
        return self.shapes[x][1]

    def add(
        self,
        op: str,
        x: int,
        arrays: dict[str, Any] | None = None,
        *,
        shape: Sequence[int] | None = None,
        others: dict[str, int] | None = None,
        residual: int | None = None,
        **options: Any,
    ) -> int:
        """The new value's number. Its shape is by default that of `x`. Options that are None are left out."""
        others = (others or {}) | ({} if residual is None else {"residual": residual})
        options = {name: value for name, value in options.items() if value is not None}
        self.shapes.append(tuple(shape or self.shapes[x]))
        self.nodes.append(Node(op, x, others, arrays or {}, options, self.shapes[x], self.shapes[-1]))
        return len(self.nodes)

    def pop(self) -> Node:
        """Take back the last node."""
        self.shapes.pop()
        return self.nodes.pop()

    def windowed(self, x: int, channels: int, span: int, stride: int, padding: int) -> Shape:
        batch, _, *plane = self.shapes[x]
        return (batch, channels, *((size + 2 * padding - span) // stride + 1 for size in plane))

    def conv(
        self,
        x: int,
        arrays: dict[str, Array],
        stride: int = 1,
        dilation: int = 1,
        padding: int | None = None,
        **rest: Any,
    ) -> int:
        """The padding is by default half the kernel. The weight's shape tells the groups."""
        out, inp, k, *_ = arrays["weight"].shape
        padding = k // 2 * dilation if padding is None else padding
        shape = self.windowed(x, out, (k - 1) * dilation + 1, stride, padding)
        groups = self.channels(x) // inp
        window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return self.add("conv", x, arrays, shape=shape, **window, **rest)

    def conv_transpose(self, x: int, arrays: dict[str, Array], stride: int, groups: int = 1, **rest: Any) -> int:
        """Padded so that each axis grows by a factor of `stride`."""
        batch, _, *plane = self.shapes[x]
        out, k = len(arrays["bias"]), arrays["weight"].shape[-1]
        padding, extra = (k - stride + 1) // 2, (k - stride) % 2
        window: dict[str, Any] = {"stride": stride, "padding": padding, "output_padding": extra, "groups": groups}
        shape = (batch, out, *(size * stride for size in plane))
        return self.add("conv_transpose", x, arrays, shape=shape, **window, **rest)

    def fc(self, x: int, arrays: dict[str, Array], flatten: bool = False, **rest: Any) -> int:
        batch, _, *plane = self.shapes[x]
        shape = (batch, len(arrays["bias"]), *([] if flatten else plane))
        return self.add("fc", x, arrays, shape=shape, in_num_col_dims=1 if flatten else None, **rest)

    def pool(self, op: str, x: int, k: int, stride: int, padding: int = 0, **rest: Any) -> int:
        shape = self.windowed(x, self.channels(x), k, stride, padding)
        return self.add(op, x, shape=shape, kernel_size=k, stride=stride, padding=padding, **rest)

    def adaptive_pool(self, op: str, x: int, size: int) -> int:
        batch, channels, *plane = self.shapes[x]
        return self.add(op, x, shape=(batch, channels, *[size] * len(plane)), output_size=size)

    def resize(self, x: int, factor: float, mode: str, **rest: Any) -> int:
        batch, channels, *plane = self.shapes[x]
        sizes = tuple(round(size * factor) for size in plane)
        return self.add("resize", x, shape=(batch, channels, *sizes), output_size=sizes, mode=mode, **rest)


def folded(weight: Array, scale: Array, bias: Array, mean: Array, var: Array) -> dict[str, Array]:
    """The arrays of one convolution that also does the batch norm after it."""
    gain = scale / np.sqrt(var + EPSILON)
    return {"weight": weight * gain[:, None, None, None], "bias": bias - mean * gain}


def padded_places(lengths: Sequence[int]) -> tuple[Array, Array]:
    """For sequences that lie end to end, each token's place in a padded batch, and whether that is no padding."""
    steps, ends = np.arange(max(lengths)), np.cumsum(lengths)[:, None]
    places = ends - np.array(lengths)[:, None] + steps
    return np.minimum(places, ends - 1), places < ends


def chain(nodes: Sequence[Node], functions: Sequence[Function]) -> Function:
    """The function of the input that calls one function for each node, and frees each value after its last use."""
    last_use = {value: i for i, node in enumerate(nodes) for value in (node.x, *node.others.values())}
    steps = [
        (function, node.x, node.others.items(), [value for value, user in last_use.items() if user == i])
        for i, (node, function) in enumerate(zip(nodes, functions, strict=True))
    ]

    def forward(x: Any) -> Any:
        values = [x]
        for function, source, others, finished in steps:
            values.append(function(values[source], **{name: values[i] for name, i in others}))
            for i in finished:
                values[i] = None
        return values[-1]

    return functions[0] if len(nodes) == 1 and not nodes[0].others else forward
