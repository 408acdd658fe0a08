"""Plans 3x3 float32 convolution with a quarter of the multiplications: two transforms about 36 matrix products."""

from __future__ import annotations

from ..._core.geometry import ceil_div
from ..._core.problems import Axis
from ..._core.types import FLOAT32, Array
from ..._core.weights import Weights
from ..repack import Form
from ..runtime.device import Device
from ..runtime.launch import Divisor, Launch, vector_for
from . import gemm as conv_gemm
from . import winograd_source
from .geometry import Geometry

_THREADS, _WARP, _SECTOR_CHANNELS = 128, 32, 8
_TILE, _POINTS = 4, 36
_MOST_INPUTS = 1024  # the transforms magnify the rounding errors of longer sums
_MOST_SCRATCH_BYTES = 2**30
_LAUNCHES_TO_CHOOSE = 3  # in a function: one judges the weight, and those of the other algorithm return at once


def _tiles(geometry: Geometry) -> tuple[int, int, int]:
    """Down an image, across it, and in all."""
    down, across = (ceil_div(axis.out, _TILE) for axis in geometry.problem.axes[1:])
    return down, across, geometry.problem.batch * down * across


def _products(geometry: Geometry) -> Geometry:
    """The matrix products, as a 1x1 convolution with a sample for each tile and a group for each point."""
    problem = geometry.problem._replace(
        batch=_tiles(geometry)[2],
        in_channels=_POINTS * geometry.inputs,
        out_channels=_POINTS * geometry.outputs,
        groups=_POINTS,
        axes=(Axis(),) * 3,
        relu=False,
    )
    return Geometry(problem)


def pays(device: Device, geometry: Geometry) -> bool:
    problem, inputs, outputs = geometry.problem, geometry.inputs, geometry.outputs
    plain = all((axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) for axis in problem.axes[1:])
    scratch = _tiles(geometry)[2] * _POINTS * (inputs + outputs) * FLOAT32.itemsize
    if not plain or geometry.volume or problem.dtype != FLOAT32 or problem.groups > 1:
        return False
    if inputs > _MOST_INPUTS or scratch > _MOST_SCRATCH_BYTES:
        return False
    # Each transform also moves the tiles themselves. Few tiles leave the products waiting for the larger weight.
    transforms = 2 * conv_gemm.memory_cycles(device, scratch * (_POINTS + _TILE**2) // (2 * _POINTS))
    weight = conv_gemm.memory_cycles(device, _POINTS * inputs * outputs * FLOAT32.itemsize)
    cycles = conv_gemm.choose(device, _products(geometry)).cycles + transforms + weight * (1 if problem.prepared else 2)
    if not problem.prepared:
        cycles += _LAUNCHES_TO_CHOOSE * conv_gemm.memory_cycles(device, 0)
    return cycles < conv_gemm.choose(device, geometry).cycles


def plan(device: Device, geometry: Geometry) -> conv_gemm.SkippableKernel:
    problem, inputs, outputs = geometry.problem, geometry.inputs, geometry.outputs
    down, across, tiles = _tiles(geometry)

    def over_tiles(name: str, source: str, channels: int, channels_last: bool, **constants: int) -> Launch:
        lanes = _WARP if channels_last else _SECTOR_CHANNELS
        strips = ceil_div(channels, lanes)
        grid = {"tiles": tiles, "tiles_h": Divisor(down), "tiles_w": Divisor(across), "strips": Divisor(strips)}
        return Launch(
            device,
            name,
            source,
            FLOAT32,
            blocks=ceil_div(ceil_div(tiles, _WARP // lanes) * strips * _WARP, _THREADS),
            threads=_THREADS,
            reach=geometry.reach(geometry.x, max(tiles * _POINTS * channels, inputs * outputs * geometry.taps)),
            constants={"THREADS": _THREADS, "LANES": lanes, **constants},
            sizes={**geometry.sizes(problem.axes, geometry.x), **grid},
        )

    weight_launch = Launch(
        device,
        "winograd_weight",
        winograd_source.TRANSFORM_WEIGHT,
        FLOAT32,
        blocks=ceil_div(inputs * outputs, _THREADS),
        threads=_THREADS,
        reach=_POINTS * inputs * outputs,
        constants={"THREADS": _THREADS},
        sizes={"filters": inputs * outputs},
    )
    input_launch = over_tiles("winograd_input", winograd_source.TRANSFORM_INPUT, inputs, geometry.x_last)
    weight_form = Form("winograd", device, weight_launch, (_POINTS * outputs, inputs), FLOAT32)
    input_form = Form("x", device, input_launch, (tiles, _POINTS * inputs), FLOAT32)
    multiply = conv_gemm.plan(device, _products(geometry))
    finish = over_tiles(
        "winograd_output",
        winograd_source.TRANSFORM_OUTPUT,
        outputs,
        geometry.y_last,
        Y_LAST=geometry.y_last,
        Y_VECTOR=1 if geometry.y_last else vector_for(FLOAT32, problem.axes[2].out),
    )

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /) -> None:
        products = device.empty((tiles, _POINTS * outputs), FLOAT32)
        points, weight = input_form.of(x, skip), weight_form.of_weight(weights, skip)
        multiply(points, Weights(weight, None, None, weights.packed), None, products, skip)
        finish(products, x, weights.weight, weights.scale, weights.bias, residual, y, skip)

    return conv
