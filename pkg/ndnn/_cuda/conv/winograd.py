"""Plans 3x3 float32 convolution with a quarter of the multiplications: two transforms about 36 matrix products."""

from __future__ import annotations

from ..._core.epilogue import PLAIN
from ..._core.geometry import ceil_div
from ..._core.problems import Axis, PaddingMode
from ..._core.types import FLOAT32, Array
from ..._core.weights import Weights
from ..activation import activation_constants
from ..machine import SECTOR_BYTES, WARP
from ..repack import Form
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Launch, flat_launch
from . import gemm, winograd_source
from .shape import ConvShape

THREADS = 128  # few, since each holds a whole Winograd tile in registers
_SECTOR_CHANNELS = SECTOR_BYTES // FLOAT32.itemsize
SIDE = 4  # of a Winograd tile, in outputs
POINTS = 36  # values in a transformed Winograd tile
_MOST_INPUTS = 1024  # the transforms magnify the rounding errors of longer sums
_MOST_SCRATCH_BYTES = 2**30  # a quicker call is not worth running out of memory
_LAUNCHES_TO_CHOOSE = 3  # in a function: one judges the weight, and those of the other algorithm return at once


def winograd_tiles(shape: ConvShape) -> tuple[int, int, int]:
    """Down an image, across it, and in all."""
    down, across = (ceil_div(axis.out, SIDE) for axis in shape.problem.axes[1:])
    return down, across, shape.problem.batch * down * across


def products(shape: ConvShape, count: int) -> ConvShape:
    """The matrix products, as a 1x1 convolution with `count` Winograd tiles as samples and a group for each point."""
    problem = shape.problem._replace(
        batch=count,
        in_channels=POINTS * shape.inputs,
        out_channels=POINTS * shape.outputs,
        groups=POINTS,
        axes=(Axis(),) * 3,
        epilogue=PLAIN,
        padding_mode=PaddingMode.ZEROS,
        placements=None,
    )
    return ConvShape(problem)


def applies(shape: ConvShape) -> bool:
    plain = all((axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) for axis in shape.problem.axes[1:])
    return plain and not shape.volume and shape.problem.dtype == FLOAT32 and shape.problem.groups == 1


def pays(device: CudaDevice, shape: ConvShape) -> bool:
    problem, inputs, outputs, count = shape.problem, shape.inputs, shape.outputs, winograd_tiles(shape)[2]
    scratch = count * POINTS * (inputs + outputs) * FLOAT32.itemsize
    if not applies(shape) or inputs > _MOST_INPUTS or scratch > _MOST_SCRATCH_BYTES:
        return False
    # Each transform also moves x or y itself. With few Winograd tiles, the products wait for the larger weight.
    transforms = 2 * gemm.memory_cycles(device, scratch * (POINTS + SIDE**2) // (2 * POINTS))
    weight = gemm.memory_cycles(device, POINTS * inputs * outputs * FLOAT32.itemsize)
    cycles = gemm.choose(device, products(shape, count)).cycles + transforms + weight * (1 if problem.prepared else 2)
    if not problem.prepared:
        cycles += _LAUNCHES_TO_CHOOSE * gemm.memory_cycles(device, 0)
    return cycles < gemm.choose(device, shape).cycles


def over_winograd_tiles(
    device: CudaDevice,
    shape: ConvShape,
    name: str,
    source: str,
    count: int,
    channels: int,
    channels_last: bool,
    **constants: int,
) -> Launch:
    """A thread for each channel of `count` Winograd tiles."""
    down, across, _ = winograd_tiles(shape)
    lanes = WARP if channels_last else _SECTOR_CHANNELS
    strips = ceil_div(channels, lanes)
    return flat_launch(
        device,
        name,
        source,
        FLOAT32,
        count=ceil_div(count, WARP // lanes) * strips * WARP,
        threads=THREADS,
        reach=shape.reach(shape.x, max(count * POINTS * channels, shape.inputs * shape.outputs * shape.taps)),
        constants={"LANES": lanes, "REPEATS": shape.repeats, **constants},
        sizes={
            **shape.sizes(shape.problem.axes, shape.x),
            "winograd_tiles": count,
            "down": Divisor(down),
            "across": Divisor(across),
            "strips": Divisor(strips),
            "batch": shape.problem.batch,
            "channels": channels,
        },
    )


def plan(device: CudaDevice, shape: ConvShape) -> gemm.SkippableKernel:
    problem, inputs, outputs, count = shape.problem, shape.inputs, shape.outputs, winograd_tiles(shape)[2]
    weight_launch = flat_launch(
        device,
        "winograd_weight",
        winograd_source.TRANSFORM_WEIGHT,
        FLOAT32,
        count=inputs * outputs,
        threads=THREADS,
        reach=POINTS * inputs * outputs,
        constants={},
        sizes={"kernels": inputs * outputs},
    )
    input_launch = over_winograd_tiles(
        device, shape, "winograd_input", winograd_source.TRANSFORM_INPUT, count, inputs, shape.x_last
    )
    weight_form = Form("winograd", device, weight_launch, (POINTS * outputs, inputs), FLOAT32)
    input_form = Form("x", device, input_launch, (count, POINTS * inputs), FLOAT32)
    multiply = gemm.plan(device, products(shape, count))
    finish = over_winograd_tiles(
        device,
        shape,
        "winograd_output",
        winograd_source.TRANSFORM_OUTPUT,
        count,
        outputs,
        shape.y_last,
        **shape.constants(),
        Y_VECTOR=1 if shape.y_last else shape.y_vector(problem.axes[2].out),
        **activation_constants(problem.epilogue),
    )

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /) -> None:
        sums = device.empty((count, POINTS * outputs), FLOAT32)
        points, weight = input_form.of(x, skip), weight_form.of_weight(weights, skip)
        multiply(points, Weights(weight, None, None, weights.packed), None, sums, skip)
        finish(sums, x, weights.weight, weights.scale, weights.bias, residual, y, skip)

    return conv
