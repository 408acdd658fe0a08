"""ResNets and their blocks, for inference and for training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .graph import INPUT, NORM_KEYS, Array, Graph, State, folded

Unit = dict[str, Array]  # a convolution's weight, and the scale, bias, mean and var of the batch norm after it

_BOTTLENECK_EXPANSION = 4
_IMAGENET_STEM = 7  # a stem with this kernel has a stride and is pooled; one for 32x32 images has neither


def _seeded_unit(g: Graph, inp: int, out: int, k: int) -> Unit:
    return {"weight": g.filters(out, inp, k, k), **g.batch_norm_arrays(out)}


def _unit(g: Graph, x: int, unit: Unit, stride: int, training: bool, **epilogue: Any) -> int:
    if training:
        norm = {name: unit[name] for name in NORM_KEYS}
        return g.add("batch_norm_training", g.conv(x, {"weight": unit["weight"]}, stride), norm, **epilogue)
    return g.conv(x, folded(**unit), stride, **epilogue)


def _block(g: Graph, x: int, units: dict[str, Unit], stride: int, training: bool) -> int:
    """`units` are the shortcut, if there is one, and then conv1, conv2 and in a bottleneck conv3."""
    if g.fused:
        arrays = {f"{name}.{field}": array for name, unit in units.items() for field, array in unit.items()}
        shape = g.windowed(x, len(units["conv2"]["weight"]), 3, stride, 1)
        return g.add("resnet_basic_block" + "_training" * training, x, arrays, shape=shape, stride=stride)
    skip = _unit(g, x, units["shortcut"], stride, training) if "shortcut" in units else x
    *inner, last = (unit for name, unit in units.items() if name != "shortcut")
    for unit in inner:
        x = _unit(g, x, unit, stride if unit is inner[-1] else 1, training, activation="relu")
    return _unit(g, x, last, 1, training, activation="relu", residual=skip)


def basic_block(g: Graph, out: int, stride: int, training: bool = False) -> None:
    inp = g.channels(INPUT)
    units = {"shortcut": _seeded_unit(g, inp, out, 1)} if (inp, stride) != (out, 1) else {}
    units |= {"conv1": _seeded_unit(g, inp, out, 3), "conv2": _seeded_unit(g, out, out, 3)}
    _block(g, INPUT, units, stride, training)


def seeded_state(
    g: Graph, width: int, depths: Sequence[int], bottleneck: bool = False, stem: int = 7, classes: int = 1000
) -> State:
    state: State = {}

    def add(conv: str, norm: str, inp: int, out: int, k: int) -> None:
        unit = _seeded_unit(g, inp, out, k)
        state[f"{conv}.weight"] = unit["weight"]
        state.update({f"{norm}.{key}": unit[field] for field, key in NORM_KEYS.items()})

    add("conv1", "bn1", 3, width, stem)
    inp = width
    for stage, depth in enumerate(depths):
        inner = width * 2**stage
        out = inner * _BOTTLENECK_EXPANSION if bottleneck else inner
        for block in (f"layer{stage + 1}.{index}" for index in range(depth)):
            if inp != out:
                add(f"{block}.downsample.0", f"{block}.downsample.1", inp, out, 1)
            for i, (channels, k) in enumerate([(inner, 1), (inner, 3), (out, 1)] if bottleneck else [(out, 3)] * 2, 1):
                add(f"{block}.conv{i}", f"{block}.bn{i}", inp, channels, k)
                inp = channels
    return state | {"fc.weight": g.filters(classes, inp), "fc.bias": g.normal(classes)}


def resnet(g: Graph, state: State, training: bool) -> None:
    """It gives logits, or in training their log-softmax."""
    if g.fused and not training:
        g.add("ResNet", INPUT, state, shape=(g.shapes[INPUT][0], len(state["fc.bias"])))
        return

    def unit(conv: str, norm: str) -> Unit:
        return {"weight": state[f"{conv}.weight"]} | {name: state[f"{norm}.{key}"] for name, key in NORM_KEYS.items()}

    g.last_inside = True
    shrinks = state["conv1.weight"].shape[-1] == _IMAGENET_STEM
    x = _unit(g, INPUT, unit("conv1", "bn1"), 2 if shrinks else 1, training, activation="relu")
    if shrinks:
        x = g.pool("max_pool", x, 3, 2, 1)
    for block in sorted(key.removesuffix(".conv2.weight") for key in state if key.endswith(".conv2.weight")):
        names = {"shortcut": ("downsample.0", "downsample.1")} | {f"conv{i}": (f"conv{i}", f"bn{i}") for i in (1, 2, 3)}
        units = {
            name: unit(f"{block}.{conv}", f"{block}.{norm}")
            for name, (conv, norm) in names.items()
            if f"{block}.{conv}.weight" in state
        }
        x = _block(g, x, units, 2 if block.endswith(".0") and block != "layer1.0" else 1, training)
    head = {"weight": state["fc.weight"].T.copy(), "bias": state["fc.bias"]}
    x = g.fc(g.adaptive_pool("adaptive_avg_pool", x, 1), head, flatten=True)
    if training:
        g.add("log_softmax", x, axis=-1)
