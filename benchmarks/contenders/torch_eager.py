"""PyTorch's eager operators, and its autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ..cases import Mode
from ..graph import EPSILON, Function, Node, chain, padded_places
from ..programs import RATE
from ..workload import Workload
from . import Call, Program

LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

_ACTIVATIONS: dict[str, Function] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
} | {name: getattr(F, name) for name in ("relu6", "leaky_relu", "silu", "hardsigmoid", "hardswish", "elu", "mish")}
_ACTIVATIONS["softplus"] = F.softplus
_IN_PLACE: dict[str, Function] = {"relu": torch.relu_, "sigmoid": torch.sigmoid_, "gelu": torch.ops.aten.gelu_} | {
    name: partial(getattr(F, name), inplace=True) for name in ("silu", "hardsigmoid", "hardswish", "mish")
}
_IN_PLACE["gelu_tanh"] = partial(torch.ops.aten.gelu_, approximate="tanh")


def in_format(tensor: Any, channels_last: bool) -> Any:
    if tensor.ndim not in LAST_FORMATS:
        return tensor
    return tensor.contiguous(memory_format=LAST_FORMATS[tensor.ndim] if channels_last else torch.contiguous_format)


# Each of these takes a node and then its arrays and options, and gives the function of the node's values.


def _ranked(node: Node) -> Function:
    return getattr(F, f"{node.op}{len(node.shape) - 2}d")


def _conv(node: Node, weight: Any, bias: Any = None, padding_mode: str = "zeros", **window: int) -> Function:
    conv, (stride, padding, dilation, groups) = _ranked(node), window.values()
    if padding_mode == "zeros":
        return lambda x: conv(x, weight, bias, stride, padding, dilation, groups)
    pads = [padding] * 2 * (weight.ndim - 2)
    return lambda x: conv(F.pad(x, pads, padding_mode), weight, bias, stride, 0, dilation, groups)


def _fc(node: Node, weight: Any, bias: Any, in_num_col_dims: int | None = None) -> Function:
    if len(node.x_shape) == 2:
        return lambda x: torch.addmm(bias, x, weight)
    if in_num_col_dims:
        return lambda x: torch.addmm(bias, x.flatten(1), weight)
    rows = weight.T.contiguous()  # as torch.nn.Linear keeps them
    return lambda x: F.linear(x.movedim(1, -1), rows, bias).movedim(-1, 1)


def _max_pool(node: Node, kernel_size: int, stride: int, padding: int, return_indices: bool = False) -> Function:
    pool = _ranked(node)
    if return_indices:
        return lambda x: pool(x, kernel_size, stride, padding, return_indices=True)[0]
    return lambda x: pool(x, kernel_size, stride, padding)


def _resize(node: Node, output_size: tuple[int, ...], mode: str, antialias: bool = False) -> Function:
    names = {"linear": ["linear", "bilinear", "trilinear"][len(output_size) - 1], "cubic": "bicubic"}
    return partial(F.interpolate, size=output_size, mode=names.get(mode, mode.replace("_", "-")), antialias=antialias)


def _affine_channel(node: Node, **arrays: Any) -> Function:
    if not arrays:
        return lambda x, scale: x.mul_(scale)
    scale, bias = (arrays[name].view(-1, *[1] * (len(node.shape) - 2)) for name in ("scale", "bias"))
    return lambda x: torch.addcmul(bias, x, scale)


def _batch_norm(node: Node, scale: Any, bias: Any, mean: Any, var: Any) -> Function:
    training = node.op.endswith("training")
    return lambda x: F.batch_norm(x, mean, var, scale, bias, training)


def _layer_norm(node: Node, scale: Any, bias: Any, axis: int, epsilon: float = EPSILON) -> Function:
    if axis == -1:
        return lambda x: F.layer_norm(x, scale.shape, scale, bias, epsilon)
    return lambda x: F.layer_norm(x.movedim(axis, -1), scale.shape, scale, bias, epsilon).movedim(-1, axis)


def _attention(node: Node, key: Any, value: Any, causal: bool) -> Function:
    """Unless they need gradients, the keys and values are laid out beforehand as a cache of PyTorch's is."""
    options = {"is_causal": causal, "enable_gqa": key.shape[2] != node.shape[2]}
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if not key.requires_grad:
        key, value = key.contiguous(), value.contiguous()
    return lambda x: F.scaled_dot_product_attention(x.transpose(1, 2), key, value, **options).transpose(1, 2)


def _self_attention(node: Node, heads: int, causal: bool, lengths: tuple[int, ...] = (), **past: Any) -> Function:
    """Sequences that lie end to end are padded for attention alone, which is less work than a padded model."""
    cache = [array.transpose(1, 2).contiguous() for array in past.values()]

    def attend(x: Any, mask: Any = None) -> Any:
        query, key, value = x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if cache:  # there is then one query, which sees every key
            key, value = torch.cat([cache[0], key], 2), torch.cat([cache[1], value], 2)
        y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal and not cache)
        return y.transpose(1, 2).flatten(2)

    if not lengths:
        return attend
    places, seen = map(torch.from_numpy, padded_places(lengths))
    kept = seen.flatten().nonzero()[:, 0]
    return lambda x: attend(F.embedding(places, x[0]), seen[:, None, None]).flatten(0, 1).index_select(0, kept)[None]


def _linear(node: Node, weight: Any, bias: Any = None) -> Function:
    return partial(F.linear, weight=weight.T.contiguous(), bias=bias)


def _same_names(node: Node, **arguments: Any) -> Function:
    return partial(_ranked(node), **arguments)


_OPERATORS: dict[str, Callable[..., Function]] = {
    "conv": _conv,
    "conv_transpose": _same_names,
    "fc": _fc,
    "linear": _linear,
    "attention": _attention,
    "self_attention": _self_attention,
    "last_token": lambda _: lambda x: x[:, -1:],
    "max_pool": _max_pool,
    "avg_pool": partial(_same_names, count_include_pad=False),
    "adaptive_avg_pool": _same_names,
    "adaptive_max_pool": _same_names,
    "resize": _resize,
    "softmax": lambda _, axis: lambda x: torch.softmax(x, axis),
    "log_softmax": lambda _, axis: lambda x: torch.log_softmax(x, axis),
    "concatenate": lambda _, axis: lambda x, other: torch.cat([x, other], axis),
    "affine_channel": _affine_channel,
    "batch_norm": _batch_norm,
    "batch_norm_training": _batch_norm,
    "instance_norm": lambda _, scale, bias: lambda x: F.instance_norm(x, weight=scale, bias=bias),
    "group_norm": lambda _, scale, bias, groups: lambda x: F.group_norm(x, groups, scale, bias),
    "layer_norm": _layer_norm,
    "rms_norm": lambda _, scale, axis, epsilon: lambda x: F.rms_norm(x, scale.shape, scale, epsilon),
    "prelu": lambda _, slope: lambda x: F.prelu(x, slope),
}


def _step(node: Node, mode: Mode) -> Function:
    options = dict(node.options)
    name = options.pop("activation", None)
    if node.op == "activate":
        return _ACTIVATIONS[name]
    operator = _OPERATORS[node.op](node, **node.arrays, **options)
    # In place, autograd would copy what any other activation overwrites.
    activate = name and (_IN_PLACE if mode is Mode.FORWARD or name == "relu" else _ACTIVATIONS)[name]
    summed: Function = (lambda x, residual: operator(x).add_(residual)) if "residual" in node.others else operator
    return (lambda x, **others: activate(summed(x, **others))) if activate else summed


def _backward_alone(y: Any, leaves: list[Any], dy: Any) -> Call:
    """Where one backward operator gives every gradient, it is called without autograd's engine."""
    inputs = [source for source, _ in y.grad_fn.next_functions]
    sources = [id(getattr(source, "variable", None)) for source in inputs]
    unused_outputs = [None] * (len(y.grad_fn._input_metadata) - 1)  # such as a group norm's statistics

    def by_engine() -> list[Any]:
        return list(torch.autograd.grad(y, leaves, dy, retain_graph=True))

    def by_operator() -> list[Any]:
        with torch.no_grad():
            found = y.grad_fn(dy, *unused_outputs)
        return [found[sources.index(id(leaf))] for leaf in leaves] if isinstance(found, tuple) else [found]

    has_earlier_steps = any(source is not None and not hasattr(source, "variable") for source in inputs)
    if has_earlier_steps or not all(id(leaf) in sources for leaf in leaves):
        return by_engine
    # It is the engine that sums the gradient of a broadcast bias.
    return by_operator if [part.shape for part in by_operator()] == [leaf.shape for leaf in leaves] else by_engine


def _as_tensors(w: Workload, channels_last: bool, device: str) -> list[Node]:
    def tensor(array: Any, trained: bool) -> Any:
        made = in_format(torch.from_numpy(array.copy(order="K")).to(device), channels_last)
        return made.requires_grad_(trained and w.case.mode is not Mode.FORWARD)

    return [
        node._replace(arrays={name: tensor(array, name in node.trained) for name, array in node.arrays.items()})
        for node in w.nodes
    ]


def program(w: Workload, channels_last: bool, device: str = "cpu") -> Program:
    """Of tensors whose axes are channels first, in either memory format."""
    mode = w.case.mode
    if mode is Mode.FORWARD:
        infer = _inference(w, channels_last, device)
        return lambda x, _: partial(infer, x)
    nodes = _as_tensors(w, channels_last, device)
    forward = chain(nodes, [_step(node, mode) for node in nodes])
    parameters = [node.arrays[name] for node in nodes for name in node.trained]

    def gradients(x: Any, dy: Any) -> Call:
        x = x.detach().requires_grad_()
        return _backward_alone(forward(x), [x, *parameters], dy)

    def train(x: Any, dy: Any) -> list[Any]:
        loss = (forward(in_format(x, channels_last)) * dy).sum()
        found = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, found, alpha=-RATE)  # as torch.optim.SGD does
        return [loss.detach(), *found]

    return gradients if mode is Mode.GRADIENT else lambda x, dy: partial(train, x, dy)


def _inference(w: Workload, channels_last: bool, device: str) -> Function:
    nodes = _as_tensors(w, channels_last, device)
    forward = chain(nodes, [_step(node, Mode.FORWARD) for node in nodes])
    if w.case.dtype == w.case.float_type:  # for one operator, entering inference mode costs more than it saves
        return forward if len(nodes) == 1 else torch.inference_mode()(forward)
    if w.case.op == "resize":  # its own filters for uint8 round and clip, which is far outside the bound
        return forward if w.case.args["mode"] == "nearest" else lambda x: forward(x.float())
    # PyTorch averages no integers, and takes their maxima only on the CPU and in its contiguous format.
    if "avg" in w.case.op:
        return lambda x: forward(x.float())
    return lambda x: forward(x) if x.is_contiguous() and x.is_cpu else forward(x.float()).to(x.dtype)


def build(w: Workload, channels_last: bool = False) -> Call:
    case, x = w.case, w.x

    def tensor(array: Any) -> Any:
        return torch.from_numpy(array).movedim(-1, 1) if case.channels_last else torch.from_numpy(array)

    def as_case(y: Any) -> Any:
        return y.movedim(1, -1) if case.channels_last else y

    if case.mode is Mode.TRAINING:
        return program(w, channels_last)(tensor(x), tensor(w.dy))
    if case.mode is Mode.GRADIENT:  # inside a training step, the tensors are already in PyTorch's format
        backward = program(w, channels_last)(
            in_format(tensor(x), channels_last), in_format(tensor(w.dy), channels_last)
        )

        def gradients() -> list[Any]:
            dx, *others = backward()
            return [as_case(dx), *others]

        return gradients
    forward = _inference(w, channels_last, "cpu")
    if case.view or case.channels_last or channels_last:
        return lambda: as_case(forward(in_format(tensor(x), channels_last))).contiguous().numpy()
    return lambda: forward(torch.from_numpy(x)).contiguous().numpy()


def build_channels_last(w: Workload) -> Call:
    if w.x.ndim not in LAST_FORMATS or w.case.op == "attention":
        raise NotImplementedError
    return build(w, channels_last=True)
