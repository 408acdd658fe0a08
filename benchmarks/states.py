"""Seeded state dicts under timm's names, for the examples that download theirs. A GPU machine may have no network.

Each function takes `thin`, which divides the widths, so that a toy run is quick.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .graph import NORM_KEYS, Graph, State

_CLASSES = 1000
_ACTIVATED_GAIN = math.sqrt(2)  # keeps the signal's size through an activation
_GATED_GAIN = 2  # and through a gate of about a half
_NORM_GAIN = 1.09  # by which a seeded batch norm raises it


class _Block(NamedTuple):
    """The shape of an inverted residual block."""

    kernel: int
    hidden: int
    squeezed: int  # 0 for no gate
    outputs: int


# For each stage: the kernel, the expansion, the output channels and the blocks.
_EFFICIENTNET_B0 = [
    (3, 1, 16, 1),
    (3, 6, 24, 2),
    (5, 6, 40, 2),
    (3, 6, 80, 3),
    (5, 6, 112, 3),
    (5, 6, 192, 4),
    (3, 6, 320, 1),
]
_MOBILENET_V3_SMALL = [
    [_Block(3, 16, 8, 16)],
    [_Block(3, 72, 0, 24), _Block(3, 88, 0, 24)],
    [_Block(5, 96, 24, 40), _Block(5, 240, 64, 40), _Block(5, 240, 64, 40)],
    [_Block(5, 120, 32, 48), _Block(5, 144, 40, 48)],
    [_Block(5, 288, 72, 96), _Block(5, 576, 144, 96), _Block(5, 576, 144, 96)],
]
_CONVNEXT_ATTO = [(40, 2), (80, 2), (160, 6), (320, 2)]  # channels, blocks


def _layer(g: Graph, name: str, outputs: int, inputs: int, *kernel: int, gain: float = 1) -> State:
    weight = g.filters(outputs, inputs, *kernel, gain=gain)
    return {f"{name}.weight": weight, f"{name}.bias": g.normal(outputs, spread=0.1)}


def _conv_bn(g: Graph, conv: str, norm: str, outputs: int, inputs: int, k: int, gain: float = _ACTIVATED_GAIN) -> State:
    state = {f"{norm}.{NORM_KEYS[field]}": array for field, array in g.batch_norm_arrays(outputs).items()}
    return state | {f"{conv}.weight": g.filters(outputs, inputs, k, k, gain=gain / _NORM_GAIN)}


def _layer_norm(g: Graph, name: str, channels: int) -> State:
    return {f"{name}.{NORM_KEYS[field]}": array for field, array in g.affine(channels).items()}


def _inverted_residual(g: Graph, name: str, inputs: int, block: _Block, is_first_of_stage: bool) -> State:
    kernel, hidden, squeezed, outputs = block
    widens = hidden != inputs
    norms = (f"{name}.bn{index}" for index in (1, 2, 3))
    state = _conv_bn(g, f"{name}.conv_pw", next(norms), hidden, inputs, 1) if widens else {}
    state |= _conv_bn(g, f"{name}.conv_dw", next(norms), hidden, 1, kernel)
    if squeezed:
        state |= _layer(g, f"{name}.se.conv_reduce", squeezed, hidden, 1, 1)
        state |= _layer(g, f"{name}.se.conv_expand", hidden, squeezed, 1, 1)
    gain = _GATED_GAIN if squeezed and is_first_of_stage else 1  # later blocks add their input
    narrow = f"{name}.conv_pwl" if widens else f"{name}.conv_pw"
    return state | _conv_bn(g, narrow, next(norms), outputs, hidden, 1, gain)


def efficientnet_b0(g: Graph, thin: int) -> State:
    channels = 32 // thin
    state = _conv_bn(g, "conv_stem", "bn1", channels, 3, 3)
    for stage, (kernel, expansion, outputs, depth) in enumerate(_EFFICIENTNET_B0):
        for index in range(depth):
            block = _Block(kernel, channels * expansion, max(channels // 4, 1), outputs // thin)
            state |= _inverted_residual(g, f"blocks.{stage}.{index}", channels, block, index == 0)
            channels = block.outputs
    state |= _conv_bn(g, "conv_head", "bn2", 1280 // thin, channels, 1)
    return state | _layer(g, "classifier", _CLASSES, 1280 // thin)


def mobilenet_v3_small(g: Graph, thin: int) -> State:
    channels = 16 // thin
    state = _conv_bn(g, "conv_stem", "bn1", channels, 3, 3)
    for stage, blocks in enumerate(_MOBILENET_V3_SMALL):
        for index, (kernel, *widths) in enumerate(blocks):
            block = _Block(kernel, *(width // thin for width in widths))
            state |= _inverted_residual(g, f"blocks.{stage}.{index}", channels, block, index == 0)
            channels = block.outputs
    state |= _conv_bn(g, "blocks.5.0.conv", "blocks.5.0.bn1", 576 // thin, channels, 1)
    state |= _layer(g, "conv_head", 1024 // thin, 576 // thin, 1, 1)
    return state | _layer(g, "classifier", _CLASSES, 1024 // thin)


def convnext_atto(g: Graph, thin: int) -> State:
    channels = _CONVNEXT_ATTO[0][0] // thin
    state = _layer(g, "stem.0", channels, 3, 4, 4) | _layer_norm(g, "stem.1", channels)
    for stage, (width, depth) in enumerate(_CONVNEXT_ATTO):
        if stage > 0:
            state |= _layer_norm(g, f"stages.{stage}.downsample.0", channels)
            state |= _layer(g, f"stages.{stage}.downsample.1", width // thin, channels, 2, 2)
        channels = width // thin
        for name in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            state |= _layer(g, f"{name}.conv_dw", channels, 1, 7, 7) | _layer_norm(g, f"{name}.norm", channels)
            state |= _layer(g, f"{name}.mlp.fc1", 4 * channels, channels, 1, 1)
            state |= _layer(g, f"{name}.mlp.fc2", channels, 4 * channels, 1, 1)
            state[f"{name}.gamma"] = g.affine(channels)["scale"]
    return state | _layer_norm(g, "head.norm", channels) | _layer(g, "head.fc", _CLASSES, channels)
