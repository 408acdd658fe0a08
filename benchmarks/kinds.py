"""Each kind of case: its nodes, its data, how far its result may be off, and how it shrinks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import photos, resnets
from .cases import Case, Mode
from .graph import EPSILON, INPUT, Array, Graph
from .networks import NETWORKS, Network
from .transformers import TRANSFORMERS, Transformer


class Inputs(NamedTuple):
    """Channels first. What is None is drawn at random."""

    x: Array | None = None
    dy: Array | None = None


def _epilogue(mode: Mode) -> dict[str, Any]:
    """A product's gradient is timed by itself, as the one before a batch norm is."""
    return {"activation": "relu"} if mode is Mode.FORWARD else {}


def _fc(g: Graph, mode: Mode, out: int, weight: str = "plain") -> None:
    matrix, bias = g.normal(g.channels(INPUT), out, spread=g.channels(INPUT) ** -0.5), g.normal(out)
    options = _epilogue(mode)
    if weight == "transposed":
        matrix = np.asfortranarray(matrix)
    if weight == "padded" and g.fused:
        matrix, options["padding_weights"] = np.pad(matrix, (0, 4)), True
    g.fc(INPUT, {"weight": matrix, "bias": bias}, **options)


def _conv(g: Graph, mode: Mode, out: int, k: int, groups: int = 1, data: str = "normal", **window: Any) -> Inputs:
    _, channels, *plane = g.shapes[INPUT]
    arrays = {"weight": g.filters(out, channels // groups, *[k] * len(plane)), "bias": g.normal(out)}
    g.conv(INPUT, arrays, **_epilogue(mode) | window)
    if data == "normal":
        return Inputs()
    x, bar = np.maximum(g.normal(*g.shapes[INPUT]), 0), plane[-2] // 7  # as after a ReLU, in a letterboxed frame
    x[..., :bar, :] = x[..., -bar:, :] = 0
    return Inputs(x)


def _real_conv(g: Graph, mode: Mode, layer: str) -> Inputs:
    """The case's shape is that of the photos."""
    node, x, dy = photos.recorded_step(g.shapes[INPUT])[layer]
    g.shapes[INPUT] = x.shape
    g.conv(INPUT, node.arrays, node.options["stride"], **_epilogue(mode))
    return Inputs(x, dy)


def _conv_transpose(g: Graph, mode: Mode, out: int, k: int, stride: int, groups: int = 1) -> None:
    _, channels, *plane = g.shapes[INPUT]
    spread = (channels / groups * (k / stride) ** len(plane)) ** -0.5
    weight = g.normal(channels, out // groups, *[k] * len(plane), spread=spread)
    g.conv_transpose(INPUT, {"weight": weight, "bias": g.normal(out, spread=0.1)}, stride, groups, **_epilogue(mode))


def _pool(op: str, g: Graph, mode: Mode, k: int, stride: int, pad: int = 0, **options: Any) -> None:
    g.pool(op, INPUT, k, stride, pad, **options)


def _adaptive_pool(op: str, g: Graph, mode: Mode, size: int) -> None:
    g.adaptive_pool(op, INPUT, size)


def _resize(g: Graph, _: Mode, factor: float, mode: str, **options: bool) -> None:
    g.resize(INPUT, factor, mode, **options)


def _prelu(g: Graph, mode: Mode) -> None:
    g.add("prelu", INPUT, {"slope": g.normal(g.channels(INPUT), spread=0.25)})


def _rms_norm(g: Graph, mode: Mode, axis: int) -> None:
    g.add("rms_norm", INPUT, {"scale": g.affine(g.shapes[INPUT][axis])["scale"]}, axis=axis, epsilon=EPSILON)


def _without_arrays(op: str, g: Graph, mode: Mode, **options: Any) -> None:
    g.add(op, INPUT, **options)


def _with_affine(op: str, g: Graph, mode: Mode, **options: Any) -> None:
    g.add(op, INPUT, g.affine(g.shapes[INPUT][options.get("axis", 1)]), **options)


def _batch_norm(op: str, g: Graph, mode: Mode, **options: Any) -> None:
    g.add(op, INPUT, g.batch_norm_arrays(g.channels(INPUT)), **options)


def _block(training: bool, g: Graph, mode: Mode, out: int, stride: int) -> None:
    resnets.basic_block(g, out, stride, training)


def _resnet(g: Graph, mode: Mode, width: int = 64, thin: int = 1, **design: Any) -> None:
    resnets.resnet(g, resnets.seeded_state(g, width // thin, **design), mode is Mode.TRAINING)


def _real_resnet18(g: Graph, mode: Mode) -> Inputs:
    resnets.resnet(g, photos.pretrained_state(), training=False)
    return Inputs(photos.photos(g.shapes[INPUT]))


def _network(network: Network, g: Graph, mode: Mode, thin: int = 1) -> None:
    network.describe(g, thin)


def _attention(g: Graph, mode: Mode, keys: int | None = None, shared: int = 1, causal: bool = False) -> None:
    """`shared` query heads read each key head."""
    batch, queries, heads, size = g.shapes[INPUT]
    arrays = {name: g.normal(batch, keys or queries, heads // shared, size) for name in ("key", "value")}
    g.add("attention", INPUT, arrays, causal=causal)


def _transformer(transformer: Transformer, g: Graph, mode: Mode, **args: Any) -> Inputs:
    """The case's shape is that of the token numbers, or of the photos."""
    return Inputs(transformer.describe(g, **args))


def _few_tokens(case: Case) -> Case:
    return replace(case, shape=(min(case.shape[0], 2), min(case.shape[1], 30), *case.shape[2:]))


def _toy_transformer(case: Case) -> Case:
    small = _small_photos(case) if len(case.shape) > 2 else _few_tokens(case)
    return replace(small, args=case.args | {"toy": True})


def _small_image(case: Case) -> Case:
    batch, channels, *plane = case.shape
    if not plane:
        return replace(case, shape=(min(batch, 9), min(channels, 70)))
    return replace(case, shape=(min(batch, 2), channels, *(min(size, 11 + i) for i, size in enumerate(plane))))


def _small_photos(case: Case) -> Case:
    """Large enough that the last stage's statistics are of several pixels."""
    return replace(case, shape=(min(case.shape[0], 2), 3, min(case.shape[2], 48), min(case.shape[3], 40)))


def _thin_network(case: Case) -> Case:
    return replace(_small_photos(case), args=case.args | {"thin": 8})


class Kind(NamedTuple):
    describe: Callable[..., Inputs | None]  # adds the nodes, given the graph, the mode and the case's `args`
    allowance: float = 1  # times the bound of one operator
    gradient_allowance: float = 1
    shrink: Callable[[Case], Case] = _small_image  # to a case that takes no time
    downloads: bool = False


_NORM = partial(Kind, gradient_allowance=2)
_NETWORK = partial(Kind, allowance=10, gradient_allowance=10, shrink=_thin_network)

KINDS = {
    "fc": Kind(_fc),
    "conv": Kind(_conv),
    "conv_transpose": Kind(_conv_transpose),
    "real_conv": Kind(_real_conv, shrink=_small_photos, downloads=True),
    "max_pool": Kind(partial(_pool, "max_pool")),
    "max_pool_index": Kind(partial(_pool, "max_pool", return_indices=True)),
    "avg_pool": Kind(partial(_pool, "avg_pool")),
    "adaptive_max_pool": Kind(partial(_adaptive_pool, "adaptive_max_pool")),
    "adaptive_avg_pool": Kind(partial(_adaptive_pool, "adaptive_avg_pool")),
    "resize": Kind(_resize),
    "activate": Kind(partial(_without_arrays, "activate")),
    "prelu": Kind(_prelu),
    "softmax": Kind(partial(_without_arrays, "softmax")),
    "log_softmax": Kind(partial(_without_arrays, "log_softmax")),
    "affine_channel": Kind(partial(_with_affine, "affine_channel")),
    "instance_norm": _NORM(partial(_with_affine, "instance_norm")),
    "group_norm": _NORM(partial(_with_affine, "group_norm")),
    "layer_norm": _NORM(partial(_with_affine, "layer_norm")),
    "rms_norm": _NORM(_rms_norm),
    "batch_norm": _NORM(partial(_batch_norm, "batch_norm")),
    "batch_norm_training": _NORM(partial(_batch_norm, "batch_norm_training")),
    "attention": Kind(_attention, gradient_allowance=2, shrink=_few_tokens),
    "block": Kind(partial(_block, False), allowance=2),
    "block_training": Kind(partial(_block, True), allowance=2, gradient_allowance=4),
    "resnet18": _NETWORK(partial(_resnet, depths=(2, 2, 2, 2))),
    "real_resnet18": _NETWORK(_real_resnet18, shrink=_small_photos, downloads=True),
    "resnet20": _NETWORK(partial(_resnet, width=16, depths=(3, 3, 3), stem=3, classes=10)),
    "resnet50": _NETWORK(partial(_resnet, depths=(3, 4, 6, 3), bottleneck=True)),
    **{name: _NETWORK(partial(_network, network)) for name, network in NETWORKS.items()},
    **{
        name: _NETWORK(partial(_transformer, transformer), shrink=_toy_transformer, downloads=True)
        for name, transformer in TRANSFORMERS.items()
    },
}


def shrunk(case: Case) -> Case:
    return KINDS[case.op].shrink(case)
