"""Plans a 3x3 float32 weight's gradient with a quarter of the multiplications: transforms about 36 matrix products.

The transformed x and dy are 2.25 times as large as the arrays, so they are made and multiplied in a few rounds.
"""

from __future__ import annotations

import math

from ...._core.device import Kernel
from ...._core.geometry import ceil_div
from ...._core.types import FLOAT32, INT32, Array
from ...runtime.device import CudaDevice
from ...runtime.launch import Divisor, Launch
from ...runtime.teams import Teams
from .. import winograd
from ..gemm import memory_cycles, most_slabs
from ..shape import ConvShape
from ..winograd import POINTS, SIDE, THREADS
from . import gemm, winograd_source

_MOST_WINOGRAD_SLABS = 256  # in one split; the last transform magnifies the roundings of longer sums
_LAUNCHES_TO_JUDGE = 3  # one judges the result, and those of the plain product return at once


def _tile_bytes(shape: ConvShape) -> int:
    return POINTS * (shape.inputs + shape.outputs) * FLOAT32.itemsize


def _rounds(shape: ConvShape) -> range:
    """The first Winograd tile of each. Their scratch is no larger than an activation."""
    tiles = winograd.winograd_tiles(shape)[2]
    most = max(max(gemm.activation_bytes(shape), gemm.SPARE_BYTES) // _tile_bytes(shape), 1)
    return range(0, tiles, ceil_div(tiles, ceil_div(tiles, most)))


def pays(device: CudaDevice, shape: ConvShape) -> bool:
    if not winograd.applies(shape):
        return False
    rounds = _rounds(shape)
    # Each transform also reads x or dy itself.
    transforms = 2 * memory_cycles(device, rounds.step * _tile_bytes(shape) * (POINTS + SIDE**2) // (2 * POINTS))
    products = gemm.choose(device, winograd.products(shape, rounds.step), _MOST_WINOGRAD_SLABS).cycles
    cycles = len(rounds) * (transforms + products) + _LAUNCHES_TO_JUDGE * memory_cycles(device, 0)
    return cycles < gemm.choose(device, shape, most_slabs(FLOAT32)).cycles


def plan(device: CudaDevice, shape: ConvShape, *, if_spoilt: gemm.SkippableKernel) -> Kernel:
    """A call may not wait for the verdict on its result. So it launches `if_spoilt` too, which is mostly skipped."""
    inputs, outputs, rounds = shape.inputs, shape.outputs, _rounds(shape)

    def transform(name: str, source: str, channels: int, channels_last: bool) -> Launch:
        return winograd.over_winograd_tiles(device, shape, name, source, rounds.step, channels, channels_last)

    transform_x = transform("winograd_x", winograd_source.TRANSFORM_X, inputs, shape.x_last)
    transform_dy = transform("winograd_dy", winograd_source.TRANSFORM_DY, outputs, shape.y_last)
    product = gemm.Product(device, winograd.products(shape, rounds.step), _MOST_WINOGRAD_SLABS)
    splits, _, columns = product.partial_shape
    teams = Teams.whole(device, 1, inputs * outputs).split(steps_each=1, threads=THREADS)
    sizes = {"inputs": Divisor(inputs), "columns": columns, "point_stride": outputs * columns, "sums": splits}
    reach, constants = math.prod(product.partial_shape), {"LARGEST_TEAM": THREADS}
    to_taps = teams.launch("winograd_taps", winograd_source.TRANSFORM_SUMS, FLOAT32, reach, constants, sizes)
    judge = Teams.whole(device, 1, teams.splits).launch(
        "judge_taps", winograd_source.JUDGE_TAPS, FLOAT32, reach, {}, {}
    )

    def by_winograd(x: Array, dy: Array, dweight: Array) -> Array:
        x_points, dy_points = (device.empty((rounds.step, POINTS, each), FLOAT32) for each in (inputs, outputs))
        partial = device.empty(product.partial_shape, FLOAT32)
        for first in rounds:
            transform_x(x, x_points, first)
            transform_dy(dy, dy_points, first)
            product(x_points, dy_points, partial, adding=first > 0)
        peaks, unspoilt = device.empty((teams.splits, 2), FLOAT32), device.empty((1,), INT32)
        to_taps(partial, dweight, peaks)
        judge(peaks, unspoilt)
        return unspoilt

    def weight_gradient(x: Array, dy: Array, dweight: Array, /) -> None:
        if_spoilt(x, dy, dweight, by_winograd(x, dy, dweight))

    return weight_gradient
