"""Runs nodes on ndnn, or on the tests' reference, which has the same functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from .graph import INPUT, Function, Node, chain

RATE = 1e-3  # of the SGD update

_LAYERS = {"fc": "FC", "conv": "Conv", "conv_transpose": "ConvTranspose", "resnet_basic_block": "ResNetBasicBlock"}
_WITHOUT_LAYOUT = ("activate", "attention", "fc")
# The option that makes a forward call return what its gradient would otherwise compute again.
_SAVING_OPTIONS = dict.fromkeys(["max_pool", "adaptive_max_pool"], "return_indices")
_SAVING_OPTIONS |= dict.fromkeys(["attention", "instance_norm", "group_norm", "layer_norm"], "return_stats")


def _block_units(library: Any, node: Node) -> dict[str, Any]:
    units: dict[str, dict[str, Any]] = {}
    for key, array in node.arrays.items():
        name, field = key.split(".")
        units.setdefault(name, {})[field] = array
    strides = {"conv1": node.options["stride"], "conv2": 1, "shortcut": node.options["stride"]}
    return {
        name: library.ConvBN(**unit, stride=strides[name], padding=unit["weight"].shape[-1] // 2)
        for name, unit in units.items()
    }


def in_fast_precision(node: Node) -> Node:
    has_products = has_layer(node) or "block" in node.op
    return node._replace(options=node.options | {"precision": "fast"}) if has_products else node


def _precision(node: Node) -> dict[str, str]:
    return {name: value for name, value in node.options.items() if name == "precision"}


def _arguments(library: Any, node: Node, channels_last: bool) -> dict[str, Any]:
    """All but those that are values of the graph."""
    arguments = _block_units(library, node) | _precision(node) if "block" in node.op else node.arrays | node.options
    if "axis" in arguments:
        return arguments | ({"axis": -1} if channels_last and arguments["axis"] == 1 else {})
    if node.op in _WITHOUT_LAYOUT:
        return arguments
    spatial = ["", "L", "HW", "DHW"][len(node.x_shape) - 2]
    return arguments | {"data_format": f"N{spatial}C" if channels_last else f"NC{spatial}"}


def has_layer(node: Node) -> bool:
    return node.op in _LAYERS or node.op in ("ResNet", "example")


def _self_attention(library: Any, x: Any, heads: int, past_key: Any = None, past_value: Any = None, **rest: Any) -> Any:
    query, key, value = np.split(x.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
    if past_key is not None:
        key, value = np.concatenate([past_key, key], axis=1), np.concatenate([past_value, value], axis=1)
    y = [library.attention(*sample, **rest) for sample in zip(query, key, value, strict=True)]
    return np.reshape(y, (*x.shape[:2], -1))


def _step(library: Any, node: Node, channels_last: bool, prepared: bool) -> Function:
    if node.op == "ResNet":
        return library.models.ResNet(node.arrays, **_precision(node))
    if node.op == "example":
        return node.options["build"](node.arrays, **_precision(node))
    if node.op == "self_attention":
        return partial(_self_attention, library, **node.arrays, **node.options)
    if node.op == "linear":
        return partial(library.fc, **node.arrays, **node.options)
    if node.op == "last_token":
        return lambda x: x[:, -1:]
    arguments = _arguments(library, node, channels_last)
    if node.op == "concatenate":
        return lambda x, other: np.concatenate([x, other], **arguments)
    if prepared and has_layer(node):
        return getattr(library, _LAYERS[node.op])(**arguments)
    function = partial(getattr(library, node.op), **arguments)
    if "scale" in node.others:  # a gate, which comes as an image of one pixel
        return lambda x, scale: function(x, scale.reshape(len(x), -1))
    if node.op.endswith("training") or "return_indices" in arguments:
        return lambda x, **others: function(x, **others)[0]
    return function


def inference(library: Any, nodes: Sequence[Node], channels_last: bool, prepared: bool) -> Function:
    return chain(nodes, [_step(library, node, channels_last, prepared) for node in nodes])


class Saved(NamedTuple):
    """One forward call."""

    x: Any
    arguments: dict[str, Any]
    result: Any

    @property
    def y(self) -> Any:
        return self.result[0] if isinstance(self.result, tuple) else self.result


class Backward(NamedTuple):
    """One gradient call."""

    node: Node
    x: Any
    dy: Any
    dx: Any
    gradients: list[Any]  # of `node.trained`


class Tape:
    """The forward and backward passes that a user would write out by hand."""

    def __init__(self, library: Any, nodes: Sequence[Node], channels_last: bool) -> None:
        self._library, self._nodes, self._channels_last = library, nodes, channels_last
        self._reuses_results = library.__name__ == "ndnn"  # the reference works everything out afresh

    def forward(self, x: Any) -> list[Saved]:
        values, calls = [x], []
        for node in self._nodes:
            arguments = _arguments(self._library, node, self._channels_last)
            arguments |= {name: values[i] for name, i in node.others.items()}
            if self._reuses_results and node.op in _SAVING_OPTIONS:
                arguments[_SAVING_OPTIONS[node.op]] = True
            calls.append(Saved(values[node.x], arguments, getattr(self._library, node.op)(values[node.x], **arguments)))
            values.append(calls[-1].y)
        return calls

    def backward(self, calls: list[Saved], dy: Any, of_input: bool) -> Iterator[Backward]:
        """From the last node to the first. It empties `calls`, so that each activation is freed once it is used."""
        upstream = {len(calls): dy}
        for node in reversed(self._nodes):
            dy = upstream.pop(len(calls))
            x, arguments, result = calls.pop()
            extras = {"result": result} if self._reuses_results else {}
            if node.x == INPUT and not of_input:
                extras["wrt"] = tuple(node.trained)
            found = getattr(self._library.grad, node.op)(dy, x, **arguments, **extras)
            dx = found.query if node.op == "attention" else found.x if node.trained else found
            for value, gradient in [(node.x, dx), *((i, getattr(found, name)) for name, i in node.others.items())]:
                upstream[value] = upstream[value] + gradient if value in upstream else gradient
            yield Backward(node, x, dy, upstream[node.x], [attrgetter(name)(found) for name in node.trained])

    def gradients(self, calls: list[Saved], dy: Any) -> list[Any]:
        """Of the input, and then of the parameters in the nodes' order."""
        steps = list(self.backward(calls.copy(), dy, of_input=True))[::-1]
        return [steps[0].dx, *(gradient for step in steps for gradient in step.gradients)]

    def train(self, x: Any, dy: Any) -> list[Any]:
        """One step of SGD on the dot product of the result with `dy`. It gives that loss, and then the gradients."""
        calls = self.forward(x)
        loss = self._library.fc(calls[-1].y.reshape(1, -1), dy.reshape(-1, 1)).reshape(())
        for index, node in enumerate(self._nodes):
            _keep_running_statistics(node, calls[index].result)
        gradients: list[Any] = []
        for step in self.backward(calls, dy, of_input=False):
            for name, gradient in zip(step.node.trained, step.gradients, strict=True):
                step.node.arrays[name] -= gradient * RATE
            gradients[:0] = step.gradients
            del step  # it holds three activations
        return [loss, *gradients]


def _keep_running_statistics(node: Node, result: Any) -> None:
    for unit in (name.removesuffix("mean") for name in node.arrays if name.endswith("mean")):  # "" or "conv1."
        stats = attrgetter(f"{unit}stats")(result[1]) if unit else result[1]
        node.arrays[f"{unit}mean"], node.arrays[f"{unit}var"] = stats.running_mean, stats.running_var
