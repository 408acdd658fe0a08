"""ndnn's functions and prepared layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ndnn

from ..cases import Case
from ..data import Array, Data
from ..graph import conv_window
from . import Call


def _state_dict(d: Data) -> dict[str, Array]:
    state = {"fc.weight": d.weight.T.copy(), "fc.bias": d.bias}
    named = [("conv1", "bn1", d.stem)]
    for i, block in enumerate(d.blocks):
        at = f"layer{i // 2 + 1}.{i % 2}."
        names = [("conv1", "bn1"), ("conv2", "bn2"), ("downsample.0", "downsample.1")]
        named += [(at + conv, at + bn, u) for (conv, bn), u in zip(names, block, strict=True) if u]
    for conv, bn, u in named:
        state |= {f"{conv}.weight": u.weight, f"{bn}.weight": u.scale, f"{bn}.bias": u.bias}
        state |= {f"{bn}.running_mean": u.mean, f"{bn}.running_var": u.var}
    return state


def _arguments(case: Case, d: Data) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What follows `x` in the function's call, which is also what makes the layer."""
    args = case.args
    if case.op == "fc":
        padded = args.get("weight") == "padded"
        weight = ndnn.pad_weights(d.weight) if padded else d.weight
        return (weight, d.bias), {"activation": "relu", "padding_weights": padded}
    spatial = "DHW"[5 - d.x.ndim :] if d.x.ndim > 3 else "L"
    options: dict[str, Any] = {"data_format": f"N{spatial}C" if case.channels_last else f"NC{spatial}"}
    if case.op == "conv":
        window = conv_window(case)
        return (d.weight, d.bias), options | {"activation": "relu", "padding": window.pop("pad")} | window
    if case.op.startswith("block"):
        return tuple(unit and ndnn.ConvBN(**vars(unit)) for unit in d.blocks[0]), options
    if case.op.startswith("batch_norm"):
        return (d.mean, d.var, d.scale, d.bias), options
    if case.op == "max_pool_index":
        options["return_indices"] = True
    if "pool" in case.op:
        return (args["size"],) if "size" in args else (args["k"], args["stride"], args.get("pad", 0)), options
    return (d.scale, d.bias), options


def function(case: Case, d: Data) -> Callable[[Any], Any]:
    if case.op == "resnet18":
        raise NotImplementedError
    name = f"resnet_basic_{case.op}" if case.op.startswith("block") else case.op.removesuffix("_index")
    operator = getattr(ndnn, name)
    rest, options = _arguments(case, d)
    if case.op.endswith(("training", "index")):
        return lambda x: operator(x, *rest, **options)[0]
    return lambda x: operator(x, *rest, **options)


def layer(case: Case, d: Data) -> Callable[[Any], Any]:
    layers: dict[str, Any] = {"fc": ndnn.FC, "conv": ndnn.Conv, "block": ndnn.ResNetBasicBlock}
    if case.op == "resnet18":
        return ndnn.models.ResNet(_state_dict(d))
    if case.op in layers and case.group != "unprepared":
        rest, options = _arguments(case, d)
        return layers[case.op](*rest, **options)
    raise NotImplementedError


def build_function(case: Case, d: Data) -> Call:
    return partial(function(case, d), d.x)


def build_layer(case: Case, d: Data) -> Call:
    return partial(layer(case, d), d.x)
