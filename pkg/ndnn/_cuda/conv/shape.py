"""A convolution's sizes, as its kernels need them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._core.problems import Axes, Axis, ConvProblem, PaddingMode, Placement
from ..activation import activation_sizes
from ..axes import farthest
from ..epilogue import Placed
from ..runtime.launch import Divisor, Sizes, vector_for
from .padding import farthest_repeat, repeat_sizes


class Strides(NamedTuple):
    """In elements."""

    sample: int
    group: int
    channel: int
    pixel: int


def _strides(channels: int, groups: int, pixels: int, channels_last: bool) -> Strides:
    channel, pixel = (1, channels) if channels_last else (pixels, 1)
    return Strides(sample=channels * pixels, group=channels // groups * channel, channel=channel, pixel=pixel)


def _placed(problem: ConvProblem, placements: tuple[Placement, ...]) -> Placed:
    run = problem.out_channels if problem.y_channels_last else 1
    stride, start, axes = run, 0, {}
    for name, axis, placement in zip("whd", problem.axes[::-1], placements[::-1], strict=True):
        axes[name] = {"out": Divisor(axis.out), "step": placement.step * stride}
        start += placement.start * stride
        stride *= placement.size
    y_size = problem.batch * problem.out_channels // run * stride
    return Placed(run=run, y_size=y_size, sizes={"run": Divisor(run), "start": start, "outer": stride, **axes})


class ConvShape:
    """A problem, and the counts and strides that follow from it. With placements, `y` means the outputs alone."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem, axes, groups = problem, problem.axes, problem.groups
        self.inputs, self.outputs = problem.in_channels // groups, problem.out_channels // groups  # of one group
        self.volume = axes[0] != Axis()
        self.taps = math.prod(axis.kernel for axis in axes)
        self.x_pixels, self.y_pixels = math.prod(axis.size for axis in axes), math.prod(axis.out for axis in axes)
        self.y_size = problem.batch * problem.out_channels * self.y_pixels
        self.placed = _placed(problem, problem.placements) if problem.placements else None
        self.repeats = problem.padding_mode != PaddingMode.ZEROS
        # With one channel or one pixel, the two layouts are the same memory.
        self.x_last = problem.in_channels > 1 and (problem.x_channels_last or self.x_pixels == 1)
        self.y_last = problem.out_channels > 1 and (problem.y_channels_last or (self.y_pixels == 1 and not self.placed))
        self.x = _strides(problem.in_channels, groups, self.x_pixels, self.x_last)
        self.y = _strides(problem.out_channels, groups, self.y_pixels, self.y_last)

    def reach(self, x: Strides, weights: int, splits: int = 1) -> int:
        coordinates = (farthest_repeat if self.repeats else farthest)(self.problem.axes)
        whole_y = self.placed.y_size if self.placed else 0
        return max(self.problem.batch * x.sample, weights, self.y_size * splits, whole_y, coordinates)

    def y_vector(self, length: int) -> int:
        """How many results to store at a time, along rows of `length`."""
        return vector_for(self.problem.dtype, math.gcd(length, self.placed.run) if self.placed else length)

    def constants(self) -> dict[str, int]:
        """What `PADDING` and `EPILOGUE` need, apart from the activation."""
        return {"REPEATS": self.repeats, "PLACED": self.placed is not None, "Y_LAST": self.y_last}

    def sizes(self, axes: Axes, x: Strides) -> Sizes:
        """`step` is each axis's stride in x."""
        steps = x.pixel * axes[2].size * axes[1].size, x.pixel * axes[2].size, x.pixel
        return {
            **{
                name: {**axis._asdict(), "out": Divisor(axis.out), "kernel": Divisor(axis.kernel), "step": step}
                | dict(repeat_sizes(axis, self.problem.padding_mode))
                for name, axis, step in zip("dhw", axes, steps, strict=True)
            },
            "x": x._asdict(),
            "y": self.y._asdict(),
            "inputs": self.inputs,
            "outputs": Divisor(self.outputs),
            **activation_sizes(self.problem.epilogue),
            **({"placed": self.placed.sizes} if self.placed else {}),
        }
