"""The networks other than ResNets, with seeded weights. Batch norms and layer scales are already folded in.

Each takes `thin`, which divides its widths, so that a toy run is quick.
"""

from __future__ import annotations

import math
from typing import Any

from .graph import INPUT, Graph

_CLASSES = 1000
_ACTIVATED_GAIN = math.sqrt(2)  # keeps the signal's size through an activation
_GATED_GAIN = 2  # and through a gate of about a half

# Kernel, expansion, output channels, the first block's stride, blocks.
_EFFICIENTNET_B0 = [
    (3, 1, 16, 1, 1),
    (3, 6, 24, 2, 2),
    (5, 6, 40, 2, 2),
    (3, 6, 80, 2, 3),
    (5, 6, 112, 1, 3),
    (5, 6, 192, 2, 4),
    (3, 6, 320, 1, 1),
]
# Kernel, hidden channels, squeezed channels (0 for no gate), output channels, stride, activation.
_MOBILENET_V3_SMALL = [
    (3, 16, 8, 16, 2, "relu"),
    (3, 72, 0, 24, 2, "relu"),
    (3, 88, 0, 24, 1, "relu"),
    (5, 96, 24, 40, 2, "hardswish"),
    (5, 240, 64, 40, 1, "hardswish"),
    (5, 240, 64, 40, 1, "hardswish"),
    (5, 120, 32, 48, 1, "hardswish"),
    (5, 144, 40, 48, 1, "hardswish"),
    (5, 288, 72, 96, 2, "hardswish"),
    (5, 576, 144, 96, 1, "hardswish"),
    (5, 576, 144, 96, 1, "hardswish"),
]
_GATES = {"silu": ("silu", "sigmoid"), "relu": ("relu", "hardsigmoid"), "hardswish": ("relu", "hardsigmoid")}
_CONVNEXT_ATTO = [(40, 2), (80, 2), (160, 6), (320, 2)]  # channels, blocks
_UNET_WIDTHS = (32, 64, 128, 256)


def _conv(g: Graph, x: int, out: int, k: int, *, depthwise: bool = False, gain: float = 1, **options: Any) -> int:
    gain *= _ACTIVATED_GAIN if "activation" in options else 1
    weight = g.filters(out, 1 if depthwise else g.channels(x), k, k, gain=gain)
    return g.conv(x, {"weight": weight, "bias": g.normal(out, spread=0.1)}, **options)


def _fc(g: Graph, x: int, out: int, **options: Any) -> int:
    weight = g.normal(g.channels(x), out, spread=g.channels(x) ** -0.5)
    return g.fc(x, {"weight": weight, "bias": g.normal(out, spread=0.1)}, **options)


def _mean(g: Graph, x: int) -> int:
    return g.adaptive_pool("adaptive_avg_pool", x, 1)


def _inverted_residual(
    g: Graph, x: int, k: int, hidden: int, squeezed: int, out: int, stride: int, activation: str
) -> int:
    y = x if hidden == g.channels(x) else _conv(g, x, hidden, 1, activation=activation)
    y = _conv(g, y, hidden, k, depthwise=True, stride=stride, activation=activation)
    if squeezed:
        squeeze, excite = _GATES[activation]
        gate = _fc(g, _fc(g, _mean(g, y), squeezed, activation=squeeze), hidden, activation=excite)
        y = g.add("affine_channel", y, others={"scale": gate})
    if (stride, out) == (1, g.channels(x)):
        return _conv(g, y, out, 1, residual=x)
    return _conv(g, y, out, 1, gain=_GATED_GAIN if squeezed else 1)


def efficientnet_b0(g: Graph, thin: int = 1) -> None:
    g.last_inside = True
    x = _conv(g, INPUT, 32 // thin, 3, stride=2, activation="silu")
    for k, expansion, out, first_stride, blocks in _EFFICIENTNET_B0:
        for stride in [first_stride] + [1] * (blocks - 1):
            inp = g.channels(x)
            x = _inverted_residual(g, x, k, inp * expansion, max(inp // 4, 1), out // thin, stride, "silu")
    _fc(g, _mean(g, _conv(g, x, 1280 // thin, 1, activation="silu")), _CLASSES, flatten=True)


def mobilenet_v3_small(g: Graph, thin: int = 1) -> None:
    g.last_inside = True
    x = _conv(g, INPUT, 16 // thin, 3, stride=2, activation="hardswish")
    for k, hidden, squeezed, out, stride, activation in _MOBILENET_V3_SMALL:
        x = _inverted_residual(g, x, k, hidden // thin, squeezed // thin, out // thin, stride, activation)
    x = _mean(g, _conv(g, x, 576 // thin, 1, activation="hardswish"))
    _fc(g, _fc(g, x, 1024 // thin, flatten=True, activation="hardswish"), _CLASSES)


def convnext_atto(g: Graph, thin: int = 1) -> None:
    def norm(x: int) -> int:
        return g.add("layer_norm", x, g.affine(g.channels(x)), axis=1)

    g.last_inside = True
    x = norm(_conv(g, INPUT, _CONVNEXT_ATTO[0][0] // thin, 4, stride=4, padding=0))
    for stage, (full_width, blocks) in enumerate(_CONVNEXT_ATTO):
        width = full_width // thin
        if stage:
            x = _conv(g, norm(x), width, 2, stride=2, padding=0)
        for _ in range(blocks):
            hidden = _fc(g, norm(_conv(g, x, width, 7, depthwise=True)), 4 * width, activation="gelu")
            x = _fc(g, hidden, width, residual=x)
    _fc(g, norm(_mean(g, x)), _CLASSES, flatten=True)


def style_transfer(g: Graph, thin: int = 1) -> None:
    """Johnson's network, with instance norms, reflected borders, and resizing in place of transposed convolution."""

    def unit(x: int, out: int, k: int, stride: int = 1, **epilogue: Any) -> int:
        x = _conv(g, x, out // thin, k, stride=stride, padding_mode="reflect")
        return g.add("instance_norm", x, g.affine(out // thin), **epilogue)

    g.last_inside = True
    x = unit(INPUT, 32, 9, activation="relu")
    for width in (64, 128):
        x = unit(x, width, 3, 2, activation="relu")
    for _ in range(5):
        x = unit(unit(x, 128, 3, activation="relu"), 128, 3, residual=x)
    for width in (64, 32):
        x = unit(g.resize(x, 2, "nearest"), width, 3, activation="relu")
    _conv(g, x, 3, 9, padding_mode="reflect")


def unet(g: Graph, thin: int = 1) -> None:
    """It gives two classes' logits for each pixel. Height and width are multiples of 8."""

    def twice(x: int, width: int) -> int:
        return _conv(g, _conv(g, x, width, 3, activation="relu"), width, 3, activation="relu")

    g.last_inside = True
    x, skips = twice(INPUT, _UNET_WIDTHS[0] // thin), []
    for width in _UNET_WIDTHS[1:]:
        skips.append(x)
        x = twice(g.pool("max_pool", x, 2, 2), width // thin)
    for skip in reversed(skips):
        batch, width, *plane = g.shapes[skip]
        x = g.conv_transpose(x, width, 2, 2)
        x = twice(g.add("concatenate", x, others={"other": skip}, shape=(batch, 2 * width, *plane), axis=1), width)
    _conv(g, x, 2, 1)
