"""The input's gradient under a padding mode, where the padding repeats elements of x.

Usually that is the gradient of the padded x, whose repeats are then folded onto their elements. But a large dilation or
stride makes the padded x far larger than any array of the call. Then each tap of the filter goes by itself: it is a
pointwise product, and a *scatter* that adds each output to the element of x that the tap read for it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..._core.arrays import filled
from ..._core.device import Device, Kernel, make_kernel
from ..._core.geometry import ceil_div, outer_and_inner, padding_period
from ..._core.options import memoised
from ..._core.problems import Axis, ConvProblem, FoldPaddingProblem, PaddingMode
from ..._core.types import FLOAT64, Array
from ..._core.weights import Weights
from .adjoint import Adjoint

InputGradient = Callable[[Array, Weights], Array]  # from dy and the weights, to a new array with the size of x

_MOST_PADDED_GROWTH = 4  # the padded x, over x and dy together
_ALWAYS_AFFORDABLE = 1 << 16  # elements of a padded x, which take less time than the many calls for a few taps


def plan_input_gradient(device: Device, conv: ConvProblem) -> InputGradient:
    """`conv` has a padding mode, and is in its compute type, since the terms of a fold may cancel."""
    padded_pixels = math.prod(axis.padded_size for axis in conv.axes)
    x_pixels = math.prod(axis.size + axis.kernel - 1 for axis in conv.axes)  # with an undilated filter's padding
    dy_pixels = math.prod(axis.out for axis in conv.axes)
    padded_size = conv.batch * conv.in_channels * padded_pixels
    arrays_size = conv.batch * (conv.in_channels * x_pixels + conv.out_channels * dy_pixels)
    if padded_size <= max(_MOST_PADDED_GROWTH * arrays_size, _ALWAYS_AFFORDABLE):
        return _plan_through_padded_x(device, conv, padded_size)
    return _plan_tap_by_tap(device, conv)


@memoised
def _plan_fold(device: Device, problem: FoldPaddingProblem) -> Kernel:
    return make_kernel(device, problem)


def _fold(device: Device, padded: Array, outer: int, axes: tuple[Axis, ...], inner: int, mode: PaddingMode) -> Array:
    """Gives (outer, pixels, inner)."""
    folded = device.empty((outer, math.prod(axis.size for axis in axes), inner), padded.dtype)
    problem = FoldPaddingProblem(dtype=padded.dtype, outer=outer, axes=axes, inner=inner, mode=mode)
    _plan_fold(device, problem)(padded, folded)
    return folded


def _plan_through_padded_x(device: Device, conv: ConvProblem, padded_size: int) -> InputGradient:
    axes = tuple(axis._replace(size=axis.padded_size, before=0, after=0) for axis in conv.axes)
    adjoint = Adjoint(device, conv._replace(axes=axes, padding_mode=PaddingMode.ZEROS))
    outer, inner = outer_and_inner(conv.batch, conv.in_channels, conv.x_channels_last)

    def input_gradient(dy: Array, weights: Weights) -> Array:
        padded = adjoint.run(dy, weights, None, device.empty((padded_size,), conv.dtype))
        return _fold(device, padded, outer, conv.axes, inner, conv.padding_mode)

    return input_gradient


def _fold_lines(device: Device, lines: Array, before: int, size: int, mode: PaddingMode) -> Array:
    """Fold the middle axis of (outer, length, inner) onto the `size` elements that follow the first `before`."""
    outer, length, inner = lines.shape
    if length == size:
        return lines
    axis = Axis(size=size, before=before, after=length - before - size)
    return _fold(device, lines, outer, (Axis(), Axis(), axis), inner, mode)


def _spread(device: Device, lines: Array, places: np.ndarray, length: int) -> Array:
    """Lines of that length, which are 0 except at the distinct `places`."""
    spread = filled(device, (lines.shape[0], length, lines.shape[2]), lines.dtype, 0)
    with device.selected():
        spread[:, device.upload(places)] = lines
    return spread


def _scatter_clamped(device: Device, lines: Array, axis: Axis, start: int) -> Array:
    """Output `i` read `start + i * stride`. All that lie past one end of x share a place just beyond that end."""
    first = max(ceil_div(-start, axis.stride) - 1, 0)  # the last output before x
    first = min(first, axis.out - 1)
    last = max(ceil_div(axis.size - start, axis.stride), 0)  # the first output after x
    last = min(last, axis.out - 1)
    lines = _fold_lines(device, lines, first, last + 1 - first, PaddingMode.EDGE)
    places = np.clip(start + np.arange(first, last + 1) * axis.stride, -1, axis.size)
    lines = _spread(device, lines, places + 1, axis.size + 2)
    return _fold_lines(device, lines, 1, axis.size, PaddingMode.EDGE)


def _scatter_periodic(device: Device, lines: Array, axis: Axis, start: int, mode: PaddingMode) -> Array:
    """Output `i` read `start + i * stride`. Outputs that are a `cycle` apart share a place in the first period."""
    period = padding_period(axis.size, mode)
    cycle = min(period // math.gcd(period, axis.stride), axis.out)
    lines = _fold_lines(device, lines, 0, cycle, PaddingMode.WRAP)
    places = (start + np.arange(cycle) * axis.stride) % period
    lines = _spread(device, lines, places, period)
    return _fold_lines(device, lines, 0, axis.size, mode)


def _scatter(device: Device, conv: ConvProblem, array: Array, channels: int, tap: tuple[int, ...]) -> Array:
    """From the pixels of dy to those of x, one axis at a time. Axes that shrink go first, so no step is large."""
    outer, inner = outer_and_inner(conv.batch, channels, conv.x_channels_last)
    lengths = [axis.out for axis in conv.axes]
    for at, axis in sorted(enumerate(conv.axes), key=lambda each: each[1].size / each[1].out):
        if axis.size == axis.out == 1:
            continue
        lines = array.reshape(outer * math.prod(lengths[:at]), axis.out, math.prod(lengths[at + 1 :]) * inner)
        start = tap[at] * axis.dilation - axis.before
        if conv.padding_mode == PaddingMode.EDGE:
            array = _scatter_clamped(device, lines, axis, start)
        else:
            array = _scatter_periodic(device, lines, axis, start, conv.padding_mode)
        lengths[at] = axis.size
    return array


def _plan_tap_by_tap(device: Device, conv: ConvProblem) -> InputGradient:
    """The scatter takes whichever side of the product has fewer channels, so it needs no more room than x or dy."""
    scatters_dy = conv.out_channels < conv.in_channels
    x_pixels = math.prod(axis.size for axis in conv.axes)
    pixels = x_pixels if scatters_dy else math.prod(axis.out for axis in conv.axes)
    axes = Axis(), Axis(), Axis(size=pixels, out=pixels)
    pointwise = Adjoint(device, conv._replace(axes=axes, padding_mode=PaddingMode.ZEROS))
    scatter = partial(_scatter, device, conv)

    def multiply(array: Array, weight: Array) -> Array:
        product = device.empty((conv.batch * conv.in_channels * pixels,), conv.dtype)
        return pointwise.run(array, Weights(device.dense(weight, conv.dtype), None, None), None, product)

    def input_gradient(dy: Array, weights: Weights) -> Array:
        total = filled(device, (conv.batch * conv.in_channels * x_pixels,), FLOAT64, 0)  # as the taps may be many
        weight = weights.weight.reshape(conv.out_channels, conv.in_channels // conv.groups, -1)
        taps = itertools.product(*(range(axis.kernel) for axis in conv.axes))
        for number, tap in enumerate(taps):
            tap_weight = weight[:, :, number : number + 1]
            if scatters_dy:
                term = multiply(scatter(dy, conv.out_channels, tap), tap_weight)
            else:
                term = scatter(multiply(dy, tap_weight), conv.in_channels, tap)
            with device.selected(), np.errstate(all="ignore"):
                total += term.reshape(-1)
        return device.dense(total, conv.dtype)

    return input_gradient
