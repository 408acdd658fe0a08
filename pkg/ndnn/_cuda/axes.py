"""What pooling and convolution share about windows."""

from __future__ import annotations

from .._backend import Axes, Axis


def span(axis: Axis) -> int:
    return (axis.kernel - 1) * axis.dilation + 1


def farthest(axes: Axes) -> int:
    """A bound on any coordinate of a tap, counted from the start of the padding."""
    return max(axis.before + axis.size + axis.after + axis.out * axis.stride + span(axis) for axis in axes)


def upright(axes: Axes) -> Axes:
    """A lone axis as the height, along which threads reuse what they load. The memory is the same."""
    depth, height, width = axes
    return (depth, width, height) if height == Axis() else axes
