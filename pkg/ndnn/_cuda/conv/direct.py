"""Convolution straight from registers, for depthwise filters and groups too narrow to suit a matrix product."""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import Axis
from ..._core.types import Array
from ..._core.weights import Weights
from ..activation import activation_constants
from ..axes import upright
from ..epilogue import EPILOGUE
from ..repack import Loop, repacked
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, flat_launch, vector_for
from .padding import PADDING
from .shape import ConvShape

_THREADS = 128  # few, since each needs many registers
_LONGEST_SUM = 512  # float32 terms added one after another that still keep the bound
MOST_SLIDING_TAPS = 7  # a taller filter's column, and the elements under it, would crowd the registers
_MOST_SLIDING_STRIDE = 2  # beyond it, neighbouring outputs share few loads
# A group with no more than one of these would leave most of a matrix product's box empty.
_FEW_INPUTS, _FEW_OUTPUTS, _FEW_PAIRS = 2, 4, 32
_TILE_CHANNELS = 4  # of one group, which share each load of x
_TILE_ROWS, _LONE_CHANNEL_ROWS = 4, 8  # outputs down a column; one channel leaves registers for more

_CONV_DIRECT = r"""
// A thread's tile is ROWS outputs down a column, in CHANNELS channels. It holds TAPS taps of a filter's column at once,
// and loads each element of x under them once: output r starts SLIDE loads below output r - 1. The channels are either
// of one group, and share each element, or DEPTHWISE, each with its own.
constexpr int LOADS = (ROWS - 1) * SLIDE + TAPS, X_VECTOR = DEPTHWISE ? CHANNELS : 1;

KERNEL(THREADS) conv_direct(const Sizes p, const T* __restrict__ x, const T* __restrict__ weight, EPILOGUE_LIST) {
  Index sample = thread_number(), channel;
  if (Y_LAST) channel = p.vectors.peel(sample) * CHANNELS;
  const Index out_w = p.w.out.peel(sample), out_h = p.tiles_h.peel(sample) * ROWS, out_d = p.d.out.peel(sample);
  if (!Y_LAST) channel = p.vectors.peel(sample) * CHANNELS;
  if (sample >= p.batch) return;
  const Index origin = sample * p.x.sample + p.outputs.quotient(channel) * p.x.group;

  Vector<Wide, CHANNELS> totals[ROWS] = {};
  _Pragma("unroll 1") for (Index line = 0; line < p.lines; ++line) {
    Index input = line;
    const Index tap_h = p.passes.peel(input), tap_d = p.d.kernel.peel(input);
    const Index d = out_d * p.d.stride + tap_d * p.d.dilation - p.d.before;
    const Index top = out_h * p.h.stride + tap_h * p.h.dilation - p.h.before;
    const Index corner = origin + input * p.x.channel + d * p.d.step + detour(p.d, d) + top * p.h.step;
    Vector<Wide, CHANNELS> sums[ROWS] = {};
    _Pragma("unroll 1") for (Index tap_w = 0; tap_w < p.w.kernel.value; ++tap_w) {
      const Index w = out_w * p.w.stride + tap_w * p.w.dilation - p.w.before;
      const bool inside = has_element(p.d, d) & has_element(p.w, w);
      Vector<T, X_VECTOR> values[LOADS];
      Vector<T, CHANNELS> weights[TAPS];
      EACH(l, LOADS) {
        const Index row = l * p.load_rows, at = corner + row * p.h.step + w * p.w.step;
        const Index detours = detour(p.h, top + row) + detour(p.w, w);
        values[l] = load_or<X_VECTOR>(x, at + detours, inside & has_element(p.h, top + row), T{});
      }
      EACH(t, TAPS) {
        const Index tap = (line * TAPS + t) * p.w.kernel.value + tap_w;
        weights[t] = load<CHANNELS>(weight + (tap * p.weight.tap + channel * p.weight.channel));
      }
      EACH(c, CHANNELS) EACH(t, TAPS) EACH(r, ROWS)
        sums[r].at[c] += Wide(values[r * SLIDE + t].at[c % X_VECTOR]) * Wide(weights[t].at[c]);
    }
    EACH(r, ROWS) EACH(c, CHANNELS) totals[r].at[c] += sums[r].at[c];
  }

  constexpr int N = Y_LAST ? CHANNELS : 1;
  EACH(c, CHANNELS / N) {
    Vector<Wide, N> column[ROWS];
    Index at[ROWS], channels[ROWS];
    bool inside[ROWS];
    EACH(r, ROWS) {
      const Index pixel = (out_d * p.h.out.value + out_h + r) * p.w.out.value + out_w;
      EACH(i, N) column[r].at[i] = totals[r].at[c + i];
      channels[r] = channel + c, inside[r] = out_h + r < p.h.out.value;
      at[r] = sample * p.y.sample + pixel * p.y.pixel + channels[r] * p.y.channel;
    }
    EPILOGUE.write(column, at, channels, inside);
  }
}
"""


def is_narrow(shape: ConvShape) -> bool:
    return shape.inputs <= _FEW_INPUTS or shape.outputs <= _FEW_OUTPUTS or shape.inputs * shape.outputs <= _FEW_PAIRS


def is_depthwise(shape: ConvShape) -> bool:
    """And with channels last, so that one vector holds the channels of several groups."""
    return shape.inputs == shape.outputs == 1 and shape.x_last and shape.y_last


def slides(axis: Axis) -> bool:
    """Whether neighbouring windows share enough elements for a thread to load each once."""
    return axis.dilation == 1 and axis.stride <= _MOST_SLIDING_STRIDE and axis.stride < axis.kernel


def suits(shape: ConvShape) -> bool:
    inputs, across = shape.inputs, shape.problem.axes[2].kernel
    short = max(across * MOST_SLIDING_TAPS, inputs * shape.taps // across) <= _LONGEST_SUM
    return (is_narrow(shape) and short) or shape.x_pixels == 0


def _tile_channels(shape: ConvShape) -> int:
    if is_depthwise(shape):
        return vector_for(shape.problem.dtype, shape.problem.out_channels)
    return 1 if shape.outputs % _TILE_CHANNELS else _TILE_CHANNELS


def _tile_rows(height: int, channels: int) -> int:
    """The tallest tile that a result of that height more than half fills."""
    if channels == 1 and 2 * height > _LONE_CHANNEL_ROWS:
        return _LONE_CHANNEL_ROWS
    return _TILE_ROWS if 2 * height > _TILE_ROWS else 1


def plan(device: CudaDevice, shape: ConvShape) -> Kernel:
    problem = shape.problem
    dtype, out_channels, terms = problem.dtype, problem.out_channels, shape.inputs * shape.taps
    depth, height, width = axes = upright(problem.axes) if shape.y_last else problem.axes
    depthwise = is_depthwise(shape)
    channels = _tile_channels(shape)
    rows = _tile_rows(height.out, channels)
    sliding = slides(height) and height.kernel <= MOST_SLIDING_TAPS
    taps, slide, load_rows = (height.kernel, height.stride, 1) if sliding else (1, 1, height.stride)
    grid = {"vectors": Divisor(out_channels // channels), "tiles_h": Divisor(ceil_div(height.out, rows))}
    # Vectors of channels need the weight as (terms, out_channels).
    filters, terms_of_one = Loop(out_channels, terms, 1), Loop(terms, 1, out_channels // channels)
    repack = repacked("direct", device, dtype, channels, Loop(), Loop(), filters, terms_of_one)
    launch = flat_launch(
        device,
        "conv_direct",
        EPILOGUE + PADDING + _CONV_DIRECT,
        dtype,
        count=problem.batch * depth.out * width.out * math.prod(grid.values()),
        threads=_THREADS,
        reach=shape.reach(shape.x, out_channels * terms),
        constants={
            **shape.constants(),
            "DEPTHWISE": depthwise and channels > 1,
            "CHANNELS": channels,
            "ROWS": rows,
            "TAPS": taps,
            "SLIDE": slide,
            **activation_constants(problem.epilogue),
        },
        sizes={
            **shape.sizes(axes, shape.x),
            **grid,
            "batch": problem.batch,
            "passes": Divisor(height.kernel // taps),
            "lines": terms // (taps * width.kernel),
            "load_rows": load_rows,
            "weight": {"tap": out_channels, "channel": 1} if channels > 1 else {"tap": 1, "channel": terms},
        },
    )

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        weight = repack.of_weight(weights) if channels > 1 else weights.weight
        launch(x, weight, weights.scale, weights.bias, residual, y)

    return conv
