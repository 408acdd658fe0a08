"""Plans the weight's gradient as an implicit matrix product: its box, how its pixels are split, and its operands."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ...._core.geometry import ceil_div
from ...._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array, Shape
from ...machine import SHARED_BYTES, VECTOR_BYTES
from ...repack import Form
from ...runtime.device import CudaDevice
from ...runtime.launch import NARROW_REACH, Divisor, Launch, widest_vector
from ..gemm import (
    CHAIN_SLABS,
    MOST_STAGES,
    SLAB_CHUNKS,
    THREADS,
    Box,
    Choice,
    in_chunks,
    memory_cycles,
    most_slabs,
    product_cycles,
)
from ..shape import ConvShape, Strides
from .gemm_source import WEIGHT_GRADIENT_GEMM
from .splits import plan_add_splits

# Output channels, by taps and input channels.
_SQUARE, _FLAT, _WIDE = Box(64, 64, 32, 32), Box(32, 128, 32, 32), Box(64, 128, 64, 32)
BOXES = {
    FLOAT16: (_SQUARE, _FLAT, _WIDE, Box(128, 128, 64, 64)),
    FLOAT32: (_SQUARE, _FLAT, _WIDE),
    FLOAT64: (_SQUARE,),
}
_BLOCKS_PER_PROCESSOR = (1, 2, 3, 4, 6)  # the numbers worth an estimate
_BANK_CHUNKS = 8  # so many meet every bank of shared memory once
SPARE_BYTES = 16 << 20  # of scratch, however small the arrays are


class SkippableKernel(Protocol):
    def __call__(self, x: Array, dy: Array, dweight: Array, skip: Array | None = None, /) -> None:
        """A Kernel whose launches return at once if `skip`, an int32 on the device, is not 0."""


def activation_bytes(shape: ConvShape) -> int:
    """Of the larger of x and dy."""
    return max(shape.problem.batch * shape.x.sample, shape.y_size) * shape.problem.dtype.itemsize


def _slab_pixels(shape: ConvShape) -> int:
    return SLAB_CHUNKS * widest_vector(shape.problem.dtype)


def _columns(shape: ConvShape) -> int:
    chunk = widest_vector(shape.problem.dtype)
    return shape.taps * ceil_div(shape.inputs, chunk) * chunk


def _split_bytes(shape: ConvShape) -> int:
    return shape.problem.out_channels * _columns(shape) * WIDE[shape.problem.dtype].itemsize


def _most_splits(shape: ConvShape) -> int:
    """That are held at once."""
    return max(max(SPARE_BYTES, activation_bytes(shape) // 4) // _split_bytes(shape), 1)


def choose(device: CudaDevice, shape: ConvShape, slab_limit: int) -> Choice:
    problem, dtype = shape.problem, shape.problem.dtype
    slabs = ceil_div(problem.batch * shape.y_pixels, _slab_pixels(shape))

    def estimate(box: Box, blocks_each: int) -> Choice:
        boxes = problem.groups * ceil_div(shape.outputs, box.rows) * ceil_div(_columns(shape), box.columns)
        splits = min(max(device.processors * blocks_each // boxes, 1), _most_splits(shape))
        split_slabs = ceil_div(slabs, splits * ceil_div(slabs, splits * slab_limit))
        splits = ceil_div(slabs, split_slabs)
        cycles = product_cycles(device, dtype, box, boxes * splits, split_slabs)
        return Choice(cycles + memory_cycles(device, 2 * splits * _split_bytes(shape)), box, split_slabs)

    # Larger tiles leave no registers for 64-bit indices.
    boxes = BOXES[dtype] if shape.reach(shape.x, weights=0) < NARROW_REACH else [_SQUARE]
    return min(estimate(box, blocks_each) for box in boxes for blocks_each in _BLOCKS_PER_PROCESSOR)


class _Operand(NamedTuple):
    """How the kernel reads x or dy."""

    strides: Strides
    chunk_stride: int
    planar: bool
    scattered: bool = False
    copy: Form | None = None


def _operand(device: CudaDevice, shape: ConvShape, strides: Strides, channels: int, pixels: int) -> _Operand:
    """`channels` are those of one group. The least copy to shared memory is four bytes, so float16 needs chunks."""
    chunk, planar = widest_vector(shape.problem.dtype), strides.channel != 1
    scattered = planar or channels % chunk != 0
    if not scattered or shape.problem.dtype != FLOAT16:
        return _Operand(strides=strides, chunk_stride=chunk * strides.channel, planar=planar, scattered=scattered)
    copy, strides = in_chunks(device, shape.problem, strides, channels, pixels)
    return _Operand(strides=strides, chunk_stride=strides.channel, planar=True, copy=copy)


class Product:
    """Sums the splits of the pixels into `partial`, a few at a time: each round adds its splits to the last one's."""

    def __init__(self, device: CudaDevice, shape: ConvShape, slab_limit: int) -> None:
        problem, dtype, chunk = shape.problem, shape.problem.dtype, widest_vector(shape.problem.dtype)
        choice, pixels, columns = choose(device, shape, slab_limit), problem.batch * shape.y_pixels, _columns(shape)
        box, split_pixels = choice.box, choice.split_slabs * _slab_pixels(shape)
        all_splits = ceil_div(pixels, split_pixels)
        splits = ceil_div(all_splits, ceil_div(all_splits, _most_splits(shape)))
        self.partial_shape: Shape = splits, problem.out_channels, columns
        self._rounds = range(0, pixels, splits * split_pixels)
        self._x = x = _operand(device, shape, shape.x, shape.inputs, shape.x_pixels)
        self._dy = dy = _operand(device, shape, shape.y, shape.outputs, shape.y_pixels)
        boxes_down, boxes_across = ceil_div(shape.outputs, box.rows), ceil_div(columns, box.columns)
        chunks = (box.rows + box.columns) // chunk
        line_chunks = ceil_div(chunks, _BANK_CHUNKS) * _BANK_CHUNKS if dtype == FLOAT16 else chunks | 1
        reach = shape.reach(x.strides, splits * problem.out_channels * columns)
        self._launch = Launch(
            device,
            "weight_gradient_gemm",
            WEIGHT_GRADIENT_GEMM,
            dtype,
            blocks=boxes_across * boxes_down * problem.groups * splits,
            threads=THREADS,
            reach=max(reach, problem.batch * dy.strides.sample, pixels + self._rounds.step),
            constants={
                "THREADS": THREADS,
                "SLAB_PIXELS": _slab_pixels(shape),
                "LINE_CHUNKS": line_chunks,
                **box.constants(),
                "STAGES": min(SHARED_BYTES // (_slab_pixels(shape) * line_chunks * VECTOR_BYTES), MOST_STAGES),
                "TENSOR_CORES": dtype == FLOAT16,
                "CHAIN_SLABS": CHAIN_SLABS if dtype == FLOAT32 else 0,
                "X_SCATTERED": x.scattered,
                "DY_SCATTERED": dy.scattered,
                "VOLUME": shape.volume,
                "REPEATS": shape.repeats,
            },
            sizes={
                **shape.sizes(problem.axes, x.strides),
                "y": dy.strides._asdict(),
                "x_chunk_stride": x.chunk_stride,
                "dy_chunk_stride": dy.chunk_stride,
                "x_planar": x.planar,
                "dy_planar": dy.planar,
                "y_pixels": Divisor(shape.y_pixels),
                "pixels": pixels,
                "split_pixels": split_pixels,
                "taps": shape.taps,
                "tap_chunks": Divisor(ceil_div(shape.inputs, chunk)),
                "columns": columns,
                "groups": Divisor(problem.groups),
                "boxes_down": Divisor(boxes_down),
                "boxes_across": Divisor(boxes_across),
            },
        )

    def __call__(self, x: Array, dy: Array, partial: Array, *, adding: bool = False, skip: Array | None = None) -> None:
        x = self._x.copy.of(x, skip) if self._x.copy else x
        dy = self._dy.copy.of(dy, skip) if self._dy.copy else dy
        for first in self._rounds:
            self._launch(x, dy, partial, first, int(adding or first > 0), skip)


def plan(device: CudaDevice, shape: ConvShape) -> SkippableKernel:
    product = Product(device, shape, most_slabs(shape.problem.dtype))
    splits, _, columns = product.partial_shape
    add_splits = plan_add_splits(
        device, shape, splits, output_stride=columns, input_stride=1, tap_stride=columns // shape.taps
    )

    def weight_gradient(x: Array, dy: Array, dweight: Array, skip: Array | None = None, /) -> None:
        partial = device.empty(product.partial_shape, dweight.dtype)
        product(x, dy, partial, skip=skip)
        add_splits(partial, dweight, skip)

    return weight_gradient
