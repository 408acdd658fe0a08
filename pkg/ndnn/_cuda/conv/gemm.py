"""Plans convolution as an implicit matrix product: its tile, how its depth is split, and the form of its operands."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..._core.geometry import ceil_div
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array
from ..._core.weights import Weights
from ..epilogue import plan_finish
from ..repack import Form, Loop, repacked
from ..runtime.device import Device
from ..runtime.launch import NARROW_REACH, Divisor, Launch, vector_for, widest_vector
from .gemm_source import CONV_GEMM
from .geometry import Geometry, Strides

_THREADS = 128
_READS_WORTH_A_COPY = 6  # of each element of x
_SLAB_CHUNKS = 4
_SLAB_ROW_BYTES = 64
_SHARED_BYTES = 48 * 1024  # what a kernel may have without asking
_CHAIN_SLABS = 8  # 128 float32 terms keep the bound on flat data, even as Winograd magnifies their roundings
_MOST_SLABS = 1024  # in one split; tensor cores round towards zero, and 32,768 terms keep the float16 bound


class Tile(NamedTuple):
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int


_SQUARE, _THIN = Tile(64, 64, 32, 32), Tile(128, 16, 32, 16)
_COMMON = Tile(128, 64, 64, 32), Tile(128, 48, 32, 48), Tile(128, 32, 32, 32), _SQUARE
TILES = {
    FLOAT16: (*_COMMON, Tile(128, 128, 64, 64), Tile(128, 96, 64, 48)),
    FLOAT32: (*_COMMON, Tile(256, 32, 64, 32), _THIN),
    FLOAT64: (_SQUARE, _THIN),
}

# A rough model in cycles of one multiprocessor, fitted on an H100. It only has to rank the choices.
_SUMS_PER_CYCLE = {FLOAT16: 200, FLOAT32: 7.5, FLOAT64: 7.5}  # each one slab deep
_CYCLES_PER_ROW = 2  # to copy its part of a slab
_OVERHEAD_SLABS = 3  # filling the ring, and the epilogue
_LONE_BLOCK = 1.3  # a block with no neighbour to hide its waits is this much slower
_LAUNCH_CYCLES = 5000
_BYTES_PER_CYCLE = 15
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


class Choice(NamedTuple):
    cycles: float
    tile: Tile
    split_slabs: int


class SkippableKernel(Protocol):
    def __call__(
        self, x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /
    ) -> None:
        """A Kernel whose launches return at once if `skip`, an int32 on the device, is not 0."""


def memory_cycles(device: Device, moved_bytes: int) -> float:
    """Of a further launch that does little else."""
    return _LAUNCH_CYCLES + moved_bytes / (device.processors * _BYTES_PER_CYCLE)


def _slabs(geometry: Geometry) -> int:
    return ceil_div(geometry.taps * ceil_div(geometry.inputs, widest_vector(geometry.problem.dtype)), _SLAB_CHUNKS)


def _fits_registers(geometry: Geometry, tile: Tile) -> bool:
    """Large float32 tiles have none to spare for 64-bit indices, and the tallest none for a third axis."""
    if geometry.problem.dtype != FLOAT32:
        return True
    if geometry.reach(geometry.x, weights=0) >= NARROW_REACH:
        return tile.warp_rows * tile.warp_columns <= 32 * 32
    return tile.rows <= 128 or not geometry.volume


def choose(device: Device, geometry: Geometry) -> Choice:
    dtype, groups, slabs = geometry.problem.dtype, geometry.problem.groups, _slabs(geometry)
    rows = geometry.problem.batch * geometry.y_pixels

    def estimate(tile: Tile, split_slabs: int) -> Choice:
        splits = ceil_div(slabs, split_slabs)
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(geometry.outputs, tile.columns) * splits
        slab = tile.rows * tile.columns / _SUMS_PER_CYCLE[dtype] + (tile.rows + tile.columns) * _CYCLES_PER_ROW
        cycles = max(ceil_div(blocks, device.processors), _LONE_BLOCK) * (split_slabs + _OVERHEAD_SLABS) * slab
        if splits > 1:
            cycles += memory_cycles(device, 2 * splits * geometry.y_size * WIDE[dtype].itemsize)
        return Choice(cycles, tile, split_slabs)

    tiles = [tile for tile in TILES[dtype] if _fits_registers(geometry, tile)]
    least = ceil_div(slabs, _MOST_SLABS)
    return min(estimate(tile, ceil_div(slabs, least * splits)) for tile in tiles for splits in _SPLITS)


def _chunked_x(device: Device, geometry: Geometry) -> tuple[Form, Strides]:
    """x as (batch, groups, chunks, pixels) whole chunks. The channel stride is that of a chunk."""
    problem, x, pixels = geometry.problem, geometry.x, geometry.x_pixels
    chunk = widest_vector(problem.dtype)
    group = ceil_div(geometry.inputs, chunk) * pixels
    loops = (
        Loop(problem.batch, x.sample, problem.groups * group),
        Loop(problem.groups, x.group, group),
        Loop(geometry.inputs, x.channel, pixels),
        Loop(pixels, x.pixel, 1),
    )
    return repacked("x", device, problem.dtype, chunk, *loops), Strides(*(loop.target * chunk for loop in loops))


def plan(device: Device, geometry: Geometry) -> SkippableKernel:
    problem, inputs, outputs, taps = geometry.problem, geometry.inputs, geometry.outputs, geometry.taps
    dtype, groups, chunk = problem.dtype, problem.groups, widest_vector(problem.dtype)
    rows, tap_chunks = problem.batch * geometry.y_pixels, ceil_div(inputs, chunk)
    depth, slabs = taps * tap_chunks, _slabs(geometry)
    _, tile, split_slabs = choose(device, geometry)
    splits = ceil_div(slabs, split_slabs)

    # Scattered channels are copied one by one, which is slow, and impossible for float16: the least copy is four bytes.
    scattered = not (geometry.x_last and inputs % chunk == 0)
    repack_x, x_strides, chunk_stride = None, geometry.x, chunk * geometry.x.channel
    if scattered and (dtype == FLOAT16 or geometry.y_pixels * taps >= geometry.x_pixels * _READS_WORTH_A_COPY):
        repack_x, x_strides = _chunked_x(device, geometry)
        scattered, chunk_stride = False, x_strides.channel
    repack_weight = None
    if taps > 1 or inputs % chunk:
        filters = Loop(problem.out_channels, inputs * taps, depth)
        loops = Loop(), filters, Loop(inputs, taps, 1), Loop(taps, 1, tap_chunks)
        repack_weight = repacked("gemm", device, dtype, chunk, *loops)

    tiles_down, tiles_across = ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
    product = Launch(
        device,
        "conv_gemm",
        CONV_GEMM,
        dtype,
        blocks=tiles_across * groups * tiles_down * splits,
        threads=_THREADS,
        reach=geometry.reach(x_strides, problem.out_channels * depth * chunk, splits),
        constants={
            "TILE_ROWS": tile.rows,
            "TILE_COLUMNS": tile.columns,
            "WARP_ROWS": tile.warp_rows,
            "WARP_COLUMNS": tile.warp_columns,
            "STAGES": min(_SHARED_BYTES // ((tile.rows + tile.columns) * _SLAB_ROW_BYTES), 3),
            "TENSOR_CORES": dtype == FLOAT16,
            "CHAIN_SLABS": _CHAIN_SLABS if dtype == FLOAT32 and split_slabs > _CHAIN_SLABS else 0,
            "SCATTERED": scattered,
            "PLANAR": repack_x is not None or not geometry.x_last,
            "VOLUME": geometry.volume,
            "Y_LAST": geometry.y_last,
            "Y_VECTOR": vector_for(dtype, outputs if geometry.y_last else geometry.y_pixels),
        },
        sizes={
            **geometry.sizes(problem.axes, x_strides),
            "rows": rows,
            "y_pixels": Divisor(geometry.y_pixels),
            "y_size": geometry.y_size,
            "groups": Divisor(groups),
            "tiles_down": Divisor(tiles_down),
            "tiles_across": Divisor(tiles_across),
            "tap_chunks": Divisor(tap_chunks),
            "chunk_stride": chunk_stride,
            "depth": depth,
            "slabs": slabs,
            "split_slabs": split_slabs,
        },
    )
    outer, inner = (rows, 1) if geometry.y_last else (problem.batch, geometry.y_pixels)
    finish = plan_finish(device, dtype, outer, problem.out_channels, inner, splits, problem.relu)

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, skip: Array | None = None, /) -> None:
        weight = repack_weight.of_weight(weights, skip) if repack_weight else weights.weight
        if repack_x:
            x = repack_x.of(x, skip)
        if splits == 1:
            product(x, weight, None, weights.scale, weights.bias, residual, y, skip)
        else:
            partial = device.empty((splits, geometry.y_size), WIDE[dtype])
            product(x, weight, partial, None, None, None, None, skip)
            finish(partial, weights.scale, weights.bias, residual, y, skip)

    return conv
