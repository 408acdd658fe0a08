"""What pooling and convolution share about windows."""

from __future__ import annotations

from .._core.geometry import ceil_div
from .._core.problems import Axes, Axis
from .runtime.launch import Divisor, Sizes


def most_taps(axis: Axis) -> int:
    """The most elements of x in a window."""
    return min(axis.kernel, ceil_div(axis.size, axis.dilation))


def window_sizes(axis: Axis, exclusive: bool) -> Sizes:
    """What a pooling kernel's `Window` reads."""
    return {
        "size": axis.size,
        "out": Divisor(axis.out),
        "kernel": axis.kernel,
        "stride": axis.stride,
        "dilation": Divisor(axis.dilation),
        "before": axis.before,
        "counted_end": 0 if exclusive else axis.before + axis.size + axis.after,
    }


def farthest(axes: Axes) -> int:
    """A bound on any coordinate of a tap, counted from the start of the padding."""
    return max(abs(axis.before) + axis.size + abs(axis.after) + axis.out * axis.stride + axis.span for axis in axes)


def upright(axes: Axes) -> Axes:
    """A lone axis as the height, along which threads reuse what they load. The memory is the same."""
    depth, height, width = axes
    return (depth, width, height) if height == Axis() else axes
