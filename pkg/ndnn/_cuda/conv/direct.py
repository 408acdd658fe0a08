"""Convolution straight from registers, for depthwise filters and groups too narrow to fill a matrix tile."""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.types import Array
from ..._core.weights import Weights
from ..axes import upright
from ..epilogue import EPILOGUE
from ..repack import Loop, repacked
from ..runtime.device import Device
from ..runtime.launch import Divisor, Launch, vector_for
from .geometry import Geometry

_THREADS = 128
_LONGEST_SUM = 512  # float32 terms added one after another
_MOST_SLIDING_TAPS = 7

_CONV_DIRECT = r"""
// A thread takes ROWS outputs down one column, in CHANNELS channels. It holds TAPS taps of a filter's column at a time,
// and loads each element of x under them once: output r starts SLIDE loads below output r - 1. The channels are either
// of one group, and share each element, or DEPTHWISE, each with its own.
constexpr int LOADS = (ROWS - 1) * SLIDE + TAPS, X_VECTOR = DEPTHWISE ? CHANNELS : 1;

KERNEL(THREADS) conv_direct(const Sizes p, const T* __restrict__ x, const T* __restrict__ weight, EPILOGUE_LIST) {
  Index sample = thread_number(), channel;
  if (Y_LAST) channel = p.vectors.peel(sample) * CHANNELS;
  const Index out_w = p.w.out.peel(sample), out_h = p.strips.peel(sample) * ROWS, out_d = p.d.out.peel(sample);
  if (!Y_LAST) channel = p.vectors.peel(sample) * CHANNELS;
  if (sample >= p.batch) return;
  const Index origin = sample * p.x.sample + p.outputs.quotient(channel) * p.x.group;

  Vector<Wide, CHANNELS> totals[ROWS] = {};
  _Pragma("unroll 1") for (Index line = 0; line < p.lines; ++line) {
    Index input = line;
    const Index tap_h = p.passes.peel(input), tap_d = p.d.kernel.peel(input);
    const Index d = out_d * p.d.stride + tap_d * p.d.dilation - p.d.before;
    const Index top = out_h * p.h.stride + tap_h * p.h.dilation - p.h.before;
    const Index corner = origin + input * p.x.channel + d * p.d.step + top * p.h.step;
    Vector<Wide, CHANNELS> sums[ROWS] = {};
    _Pragma("unroll 1") for (Index tap_w = 0; tap_w < p.w.kernel.value; ++tap_w) {
      const Index w = out_w * p.w.stride + tap_w * p.w.dilation - p.w.before;
      const bool inside = (d < p.d.size) & (w < p.w.size);
      Vector<T, X_VECTOR> values[LOADS];
      Vector<T, CHANNELS> taps[TAPS];
      EACH(l, LOADS) {
        const Index row = l * p.load_rows, at = corner + row * p.h.step + w * p.w.step;
        values[l] = load_or<X_VECTOR>(x, at, inside & (top + row < p.h.size), T{});
      }
      EACH(t, TAPS) {
        const Index tap = (line * TAPS + t) * p.w.kernel.value + tap_w;
        taps[t] = load<CHANNELS>(weight + (tap * p.weight.tap + channel * p.weight.channel));
      }
      EACH(c, CHANNELS) EACH(t, TAPS) EACH(r, ROWS)
        sums[r].at[c] += Wide(values[r * SLIDE + t].at[c % X_VECTOR]) * Wide(taps[t].at[c]);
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


def suits(geometry: Geometry) -> bool:
    inputs, outputs, across = geometry.inputs, geometry.outputs, geometry.problem.axes[2].kernel
    narrow = inputs <= 2 or outputs <= 4 or inputs * outputs <= 32
    short = max(across * _MOST_SLIDING_TAPS, inputs * geometry.taps // across) <= _LONGEST_SUM
    return (narrow and short) or geometry.x_pixels == 0


def plan(device: Device, geometry: Geometry) -> Kernel:
    problem = geometry.problem
    dtype, out_channels, terms = problem.dtype, problem.out_channels, geometry.inputs * geometry.taps
    depth, height, width = axes = upright(problem.axes) if geometry.y_last else problem.axes
    depthwise = geometry.inputs == geometry.outputs == 1 and geometry.x_last and geometry.y_last
    channels = vector_for(dtype, out_channels) if depthwise else 1 if geometry.outputs % 4 else 4
    rows = 1 if height.out < 3 else 8 if channels == 1 and height.out > 4 else 4
    sliding = height.dilation == 1 and height.stride <= 2 and height.stride < height.kernel <= _MOST_SLIDING_TAPS
    taps, slide, load_rows = (height.kernel, height.stride, 1) if sliding else (1, 1, height.stride)
    grid = {"vectors": Divisor(out_channels // channels), "strips": Divisor(ceil_div(height.out, rows))}
    # Vectors of channels need the weight as (terms, out_channels).
    filters, terms_of_one = Loop(out_channels, terms, 1), Loop(terms, 1, out_channels // channels)
    repack = repacked("direct", device, dtype, channels, Loop(), Loop(), filters, terms_of_one)
    launch = Launch(
        device,
        "conv_direct",
        EPILOGUE + _CONV_DIRECT,
        dtype,
        blocks=ceil_div(problem.batch * depth.out * width.out * math.prod(grid.values()), _THREADS),
        threads=_THREADS,
        reach=geometry.reach(geometry.x, out_channels * terms),
        constants={
            "THREADS": _THREADS,
            "Y_LAST": geometry.y_last,
            "DEPTHWISE": depthwise and channels > 1,
            "CHANNELS": channels,
            "ROWS": rows,
            "TAPS": taps,
            "SLIDE": slide,
        },
        sizes={
            **geometry.sizes(axes, geometry.x),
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
