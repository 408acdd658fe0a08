"""The adjoint of a convolution, which is both its input gradient and a transposed convolution.

There are two ways to it. Phases (phases.py) are ordinary convolutions, with all their fast methods. But they pad dy, so
where dy is small beside the filter they multiply mostly zeros, and a large stride makes very many of them. A scatter
multiplies only what the forward pass does, but must then add each product to its place.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..._core.device import AdjointPrices, Device, make_kernel
from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem, ScatterProblem
from ..._core.types import Array
from ..._core.weights import Weights
from .phases import AxisPhase, Phases, phases_by_axis

_VECTOR = 16  # elements: a product with fewer columns costs as much as with so many
_FEWEST_ROWS = 4  # likewise, as it then waits for its weights
_WINOGRAD_TAPS = 3  # along an axis, from which a convolution of many channels takes about 2/3 of its multiplications
_SLIDING_VECTORS = 8  # of outputs, that skip padding together where vectors run along the width
_SLIDING_SLOWDOWN = 1.5  # of a multiplication in such a tile
_SHARING_TAPS = 4  # that read the same inputs, from which such a tile is as fast as that


def _whole_vectors(count: int) -> int:
    return ceil_div(count, _VECTOR) * _VECTOR


def _multiplications(conv: ConvProblem, by_axis: list[list[AxisPhase]], skips_padding: bool) -> float:
    """For one channel of dy and one of dx."""
    count = float(conv.batch)
    for phases in by_axis:
        taps = [min(each.axis.kernel, each.axis.size) if skips_padding else each.axis.kernel for each in phases]
        count *= sum(each.axis.out * each.placement.phases * read for each, read in zip(phases, taps, strict=True))
    return count


def _sliding_tiles(conv: ConvProblem) -> Iterator[tuple[int, int, int]]:
    """The sliding tiles that suit the filter, as their outputs along each axis."""
    _, height, width = conv.axes
    if height.dilation == 1 and height.kernel >= _SHARING_TAPS * height.stride:
        yield 1, _SLIDING_VECTORS, _VECTOR
    if width.dilation == 1 and width.kernel >= _SHARING_TAPS * width.stride * _VECTOR:
        yield 1, 1, _SLIDING_VECTORS * _VECTOR


def _sliding_multiplications(conv: ConvProblem, by_axis: list[list[AxisPhase]], tile: tuple[int, ...]) -> float:
    """For one channel of dy and one of dx, where a tile multiplies the taps that any of its outputs needs."""
    count = float(conv.batch)
    for phases, unit in zip(by_axis, tile, strict=True):
        along_axis = 0
        for _, axis, placement in phases:
            outputs_of_a_tap = min(ceil_div(axis.out, unit) * unit, axis.size + unit - 1)
            along_axis += outputs_of_a_tap * axis.kernel * placement.phases
        count *= along_axis
    return count


def _cost_of_a_filter(price: AdjointPrices, conv: ConvProblem, by_axis: list[list[AxisPhase]]) -> float:
    """For one channel of dy, and all of its group's in dx. Vectors run along those channels, or along the width."""
    merged = math.prod(phases[0].placement.phases for phases in by_axis if phases)
    channels = conv.in_channels // conv.groups
    padded = _multiplications(conv, by_axis, skips_padding=False)
    width = ceil_div(conv.axes[2].size, conv.axes[2].stride)
    costs = [padded * (channels + price.broadcast / merged) * _whole_vectors(width) / width]
    across = _whole_vectors(channels * merged) / merged
    if conv.groups == conv.in_channels == conv.out_channels:
        across = price.broadcast * _whole_vectors(conv.groups) / conv.groups
    long_axes = sum(ceil_div(axis.kernel, axis.stride) >= _WINOGRAD_TAPS for axis in conv.axes[1:])
    has_many_channels = min(channels, conv.out_channels // conv.groups) >= _VECTOR
    costs.append(padded * across * (2 / 3) ** long_axes if has_many_channels else padded * across)
    # A layer may have no room for the packed form that skips padding.
    if price.skips_padding and not conv.prepared:
        live = _multiplications(conv, by_axis, skips_padding=True)
        for_few_rows = 1 + _FEWEST_ROWS / conv.batch  # an output with live taps of its own has a row for each sample
        for_short_sums = 1 + price.short_sum * conv.groups / conv.out_channels
        costs.append(live * across * for_few_rows * for_short_sums)
    if price.skips_padding and channels * merged <= _VECTOR:
        for tile in _sliding_tiles(conv):
            costs.append(_SLIDING_SLOWDOWN * channels * _sliding_multiplications(conv, by_axis, tile))
    return min(costs)


def _phases_cost(device: Device, conv: ConvProblem) -> float:
    """In multiplications, as the prices are."""
    price, by_axis = device.adjoint_prices, phases_by_axis(device, conv)
    dy_size = conv.batch * conv.out_channels * math.prod(axis.out for axis in conv.axes)
    dx_size = conv.batch * conv.in_channels * math.prod(axis.size for axis in conv.axes)
    cost = conv.out_channels * _cost_of_a_filter(price, conv, by_axis) + price.placed * dx_size
    cost += math.prod(map(len, by_axis)) * (price.phase + price.staged * dy_size)
    if not conv.prepared:
        taps = math.prod(axis.kernel for axis in conv.axes)
        cost += price.weight * conv.out_channels * conv.in_channels // conv.groups * taps
    return cost


def _scatter_cost(device: Device, conv: ConvProblem) -> float:
    price, width = device.adjoint_prices, conv.axes[2]
    channels, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    columns = channels * math.prod(axis.kernel for axis in conv.axes)  # of a group
    additions = 1 + width.kernel / _VECTOR if width.dilation == 1 else width.kernel  # for a row of taps
    additions += price.row / width.out
    for_a_pixel = price.product * outputs * _whole_vectors(columns) + price.pixel + price.staged * outputs
    for_a_pixel += price.addition * additions * columns / width.kernel
    pixels = conv.batch * conv.groups * math.prod(axis.out for axis in conv.axes)
    dx_size = conv.batch * conv.in_channels * math.prod(axis.size for axis in conv.axes)
    return pixels * for_a_pixel + price.result * dx_size + price.read * conv.out_channels * columns + price.start


def prefers_scatter(device: Device, conv: ConvProblem) -> bool:
    is_empty = not conv.batch or any(axis.size == 0 for axis in conv.axes)
    return not is_empty and _scatter_cost(device, conv) < _phases_cost(device, conv)


class Adjoint:
    """The kernels that take the layout of a convolution's result back to that of its input, with zero padding.

    The epilogue of `conv`, and whether it is prepared, are those of the adjoint.
    """

    def __init__(self, device: Device, conv: ConvProblem) -> None:
        if prefers_scatter(device, conv):
            self._write = self._add = make_kernel(device, ScatterProblem(conv=conv))
            self.may_replace_residual = True
        else:
            phases = Phases(device, conv)
            self._write, self._add = phases.write, phases.write_reached
            self.may_replace_residual = not phases.has_gaps

    def run(self, dy: Array, weights: Weights, residual: Array | None, dx: Array) -> Array:
        self._write(dy, weights, residual, dx)
        return dx

    def add(self, dy: Array, weights: Weights, total: Array) -> None:
        """Add to `total`. There is no bias or epilogue."""
        self._add(dy, weights, total, total)
