"""A convolution's sizes, as its kernels need them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._core.problems import Axes, Axis, ConvProblem
from ..activation import activation_sizes
from ..axes import farthest
from ..runtime.launch import Divisor, Sizes


class Strides(NamedTuple):
    """In elements."""

    sample: int
    group: int
    channel: int
    pixel: int


def _strides(channels: int, groups: int, pixels: int, channels_last: bool) -> Strides:
    channel, pixel = (1, channels) if channels_last else (pixels, 1)
    return Strides(sample=channels * pixels, group=channels // groups * channel, channel=channel, pixel=pixel)


class ConvShape:
    """A problem, and the counts and strides that follow from it."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem, axes, groups = problem, problem.axes, problem.groups
        self.inputs, self.outputs = problem.in_channels // groups, problem.out_channels // groups  # of one group
        self.volume = axes[0] != Axis()
        self.taps = math.prod(axis.kernel for axis in axes)
        self.x_pixels, self.y_pixels = math.prod(axis.size for axis in axes), math.prod(axis.out for axis in axes)
        self.y_size = problem.batch * problem.out_channels * self.y_pixels
        # With one channel or one pixel, the two layouts are the same memory.
        self.x_last = problem.in_channels > 1 and (problem.x_channels_last or self.x_pixels == 1)
        self.y_last = problem.out_channels > 1 and (problem.y_channels_last or self.y_pixels == 1)
        self.x = _strides(problem.in_channels, groups, self.x_pixels, self.x_last)
        self.y = _strides(problem.out_channels, groups, self.y_pixels, self.y_last)

    def reach(self, x: Strides, weights: int, splits: int = 1) -> int:
        return max(self.problem.batch * x.sample, weights, self.y_size * splits, farthest(self.problem.axes))

    def sizes(self, axes: Axes, x: Strides) -> Sizes:
        """`step` is each axis's stride in x."""
        steps = x.pixel * axes[2].size * axes[1].size, x.pixel * axes[2].size, x.pixel
        return {
            **{
                name: {**axis._asdict(), "out": Divisor(axis.out), "kernel": Divisor(axis.kernel), "step": step}
                for name, axis, step in zip("dhw", axes, steps, strict=True)
            },
            "x": x._asdict(),
            "y": self.y._asdict(),
            "inputs": self.inputs,
            "outputs": Divisor(self.outputs),
            **activation_sizes(self.problem.epilogue),
        }
