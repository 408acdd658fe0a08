"""Plans convolution as an implicit matrix product: its box, how its depth is split, and the form of its operands."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..._core.epilogue import PLAIN
from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array, DType
from ..._core.weights import Weights
from ..activation import activation_constants
from ..epilogue import plan_finish
from ..machine import BYTES_PER_CYCLE, LAUNCH_CYCLES, SHARED_BYTES, SUMS_PER_CYCLE, VECTOR_BYTES, WARP
from ..repack import Form, Loop, repacked
from ..runtime.device import CudaDevice
from ..runtime.launch import BURST, NARROW_REACH, Divisor, Launch, widest_vector
from .gemm_source import CONV_GEMM
from .shape import ConvShape, Strides

THREADS = 4 * WARP  # a box is four tiles
_READS_WORTH_A_COPY = 6  # of each element of x; from here on, putting x into chunks first repays its launch
SLAB_CHUNKS = 4  # the kernel's layout of shared memory relies on it
_SLAB_ROW_BYTES = SLAB_CHUNKS * VECTOR_BYTES
MOST_STAGES = 3  # one slab to multiply, and two on their way
_MOST_SUMS_WITH_WIDE_INDICES = 32 * 32  # in a float32 tile; more leave no registers for 64-bit indices
_MOST_VOLUME_ROWS = 128  # in a float32 box; more leave no registers for a third coordinate of each pixel
CHAIN_SLABS = 8  # 128 float32 terms keep the bound on flat data, even as Winograd magnifies their roundings
# In one sum. Tensor cores round towards zero, so each term can lose 2**-24 of the sum. So many lose half of the float16
# bound, and rounding the result takes the other half.
TENSOR_CORE_TERMS = 2**13
_MOST_SLABS = 1024  # in one split of the other types, whose roundings also pile up


class Box(NamedTuple):
    """A block's part of the result, and the tile that each of its warps holds."""

    rows: int
    columns: int
    tile_rows: int
    tile_columns: int

    def constants(self) -> dict[str, int]:
        return dict(zip(("BOX_ROWS", "BOX_COLUMNS", "TILE_ROWS", "TILE_COLUMNS"), self, strict=True))


# Pixels, by output channels.
_SQUARE, _THIN = Box(64, 64, 32, 32), Box(128, 16, 32, 16)
_COMMON = Box(128, 64, 64, 32), Box(128, 48, 32, 48), Box(128, 32, 32, 32), _SQUARE
BOXES = {
    FLOAT16: (*_COMMON, Box(128, 128, 64, 64), Box(128, 96, 64, 48)),
    FLOAT32: (*_COMMON, Box(256, 32, 64, 32), _THIN),
    FLOAT64: (_SQUARE, _THIN),
}

# A rough model in cycles of one multiprocessor, fitted on an H100. It only has to rank the choices.
_CYCLES_PER_ROW = 2  # to copy its part of a slab
_OVERHEAD_SLABS = 3  # filling the ring, and the epilogue
_LONE_BLOCK = 1.3  # a block with no neighbour to hide its waits is this much slower
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # those worth an estimate: each is at most twice the last


class Choice(NamedTuple):
    cycles: float
    box: Box
    split_slabs: int


class SkippableKernel(Protocol):
    def __call__(
        self, x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /
    ) -> None:
        """A Kernel whose launches return at once if `skip`, an int32 on the device, is not 0."""


def memory_cycles(device: CudaDevice, moved_bytes: int) -> float:
    """Of a further launch that does little else."""
    return LAUNCH_CYCLES + moved_bytes / (device.processors * BYTES_PER_CYCLE)


def product_cycles(device: CudaDevice, dtype: DType, box: Box, blocks: int, slabs: int) -> float:
    """Of so many blocks, each so many slabs deep."""
    slab = box.rows * box.columns / SUMS_PER_CYCLE[dtype] + (box.rows + box.columns) * _CYCLES_PER_ROW
    return max(ceil_div(blocks, device.processors), _LONE_BLOCK) * (slabs + _OVERHEAD_SLABS) * slab


def most_slabs(dtype: DType) -> int:
    """In one split."""
    if dtype == FLOAT16:
        return TENSOR_CORE_TERMS // (SLAB_CHUNKS * widest_vector(dtype))
    return _MOST_SLABS


def _slabs(shape: ConvShape) -> int:
    return ceil_div(shape.taps * ceil_div(shape.inputs, widest_vector(shape.problem.dtype)), SLAB_CHUNKS)


def _fits_registers(shape: ConvShape, box: Box) -> bool:
    if shape.problem.dtype != FLOAT32:
        return True
    if shape.reach(shape.x, weights=0) >= NARROW_REACH:
        return box.tile_rows * box.tile_columns <= _MOST_SUMS_WITH_WIDE_INDICES
    return box.rows <= _MOST_VOLUME_ROWS or not shape.volume


def choose(device: CudaDevice, shape: ConvShape) -> Choice:
    dtype, groups, slabs = shape.problem.dtype, shape.problem.groups, _slabs(shape)
    rows = shape.problem.batch * shape.y_pixels

    def estimate(box: Box, split_slabs: int) -> Choice:
        splits = ceil_div(slabs, split_slabs)
        blocks = groups * ceil_div(rows, box.rows) * ceil_div(shape.outputs, box.columns) * splits
        cycles = product_cycles(device, dtype, box, blocks, split_slabs)
        if splits > 1:
            cycles += memory_cycles(device, 2 * splits * shape.y_size * WIDE[dtype].itemsize)
        return Choice(cycles, box, split_slabs)

    boxes = [box for box in BOXES[dtype] if _fits_registers(shape, box)]
    least = ceil_div(slabs, most_slabs(dtype))
    return min(estimate(box, ceil_div(slabs, least * splits)) for box in boxes for splits in _SPLITS)


def in_chunks(device: CudaDevice, problem: ConvProblem, x: Strides, channels: int, pixels: int) -> tuple[Form, Strides]:
    """An array with `channels` in a group, as (batch, groups, chunks, pixels). Its channel stride is a chunk's."""
    chunk = widest_vector(problem.dtype)
    group = ceil_div(channels, chunk) * pixels
    loops = (
        Loop(problem.batch, x.sample, problem.groups * group),
        Loop(problem.groups, x.group, group),
        Loop(channels, x.channel, pixels),
        Loop(pixels, x.pixel, 1),
    )
    return repacked("x", device, problem.dtype, chunk, *loops), Strides(*(loop.target * chunk for loop in loops))


def plan(device: CudaDevice, shape: ConvShape) -> SkippableKernel:
    problem, inputs, outputs, taps = shape.problem, shape.inputs, shape.outputs, shape.taps
    dtype, groups, chunk = problem.dtype, problem.groups, widest_vector(problem.dtype)
    rows, tap_chunks = problem.batch * shape.y_pixels, ceil_div(inputs, chunk)
    depth, slabs = taps * tap_chunks, _slabs(shape)
    choice = choose(device, shape)
    box, split_slabs = choice.box, choice.split_slabs
    splits = ceil_div(slabs, split_slabs)

    # Scattered channels are copied one by one, which is slow, and impossible for float16: the least copy is four bytes.
    scattered = not (shape.x_last and inputs % chunk == 0)
    repack_x, x_strides, chunk_stride = None, shape.x, chunk * shape.x.channel
    if scattered and (dtype == FLOAT16 or shape.y_pixels * taps >= shape.x_pixels * _READS_WORTH_A_COPY):
        repack_x, x_strides = in_chunks(device, problem, shape.x, inputs, shape.x_pixels)
        scattered, chunk_stride = False, x_strides.channel
    repack_weight = None
    if taps > 1 or inputs % chunk:
        filters = Loop(problem.out_channels, inputs * taps, depth)
        loops = Loop(), filters, Loop(inputs, taps, 1), Loop(taps, 1, tap_chunks)
        repack_weight = repacked("gemm", device, dtype, chunk, *loops)

    boxes_down, boxes_across = ceil_div(rows, box.rows), ceil_div(outputs, box.columns)
    product = Launch(
        device,
        "conv_gemm",
        CONV_GEMM,
        dtype,
        blocks=boxes_across * groups * boxes_down * splits,
        threads=THREADS,
        reach=shape.reach(x_strides, problem.out_channels * depth * chunk, splits),
        constants={
            "THREADS": THREADS,
            "BURST": BURST,
            "SLAB_CHUNKS": SLAB_CHUNKS,
            **box.constants(),
            "STAGES": min(SHARED_BYTES // ((box.rows + box.columns) * _SLAB_ROW_BYTES), MOST_STAGES),
            "TENSOR_CORES": dtype == FLOAT16,
            "CHAIN_SLABS": CHAIN_SLABS if dtype == FLOAT32 and split_slabs > CHAIN_SLABS else 0,
            "SCATTERED": scattered,
            "PLANAR": repack_x is not None or not shape.x_last,
            "VOLUME": shape.volume,
            **shape.constants(),
            "Y_VECTOR": shape.y_vector(outputs if shape.y_last else shape.y_pixels),
            **activation_constants(problem.epilogue if splits == 1 else PLAIN),  # splits leave it to `finish`
        },
        sizes={
            **shape.sizes(problem.axes, x_strides),
            "rows": rows,
            "y_pixels": Divisor(shape.y_pixels),
            "y_size": shape.y_size,
            "groups": Divisor(groups),
            "boxes_down": Divisor(boxes_down),
            "boxes_across": Divisor(boxes_across),
            "tap_chunks": Divisor(tap_chunks),
            "chunk_stride": chunk_stride,
            "depth": depth,
            "slabs": slabs,
            "split_slabs": split_slabs,
        },
    )
    outer, inner = (rows, 1) if shape.y_last else (problem.batch, shape.y_pixels)
    finish = plan_finish(
        device,
        dtype,
        problem.epilogue,
        outer=outer,
        channels=problem.out_channels,
        inner=inner,
        splits=splits,
        placed=shape.placed,
    )

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /) -> None:
        weight = repack_weight.of_weight(weights, skip) if repack_weight else weights.weight
        if repack_x:
            x = repack_x.of(x, skip)
        if splits == 1:
            product(x, weight, None, weights.scale, weights.bias, residual, y, skip)
        else:
            partial = device.empty((splits, shape.y_size), WIDE[dtype])
            product(x, weight, partial, None, None, None, None, skip)
            finish(partial, weights.scale, weights.bias, residual, y, skip)

    return conv
