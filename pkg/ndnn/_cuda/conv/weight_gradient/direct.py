"""The weight's gradient straight from registers, for depthwise filters and groups too narrow for a matrix product."""

from __future__ import annotations

import math

from ...._core.device import Kernel
from ...._core.geometry import ceil_div
from ...._core.types import FLOAT64, WIDE, Array
from ...axes import upright
from ...runtime.device import CudaDevice
from ...runtime.launch import Divisor
from ...runtime.teams import USUAL_TEAM, Teams, lanes_in_a_line
from ..direct import MOST_SLIDING_TAPS, is_depthwise, slides
from ..padding import PADDING
from ..shape import ConvShape
from .splits import plan_add_splits

_TILE_ROWS = 4
_SIDE_BY_SIDE = 3  # columns of a short filter that share each load of dy

_WEIGHT_GRADIENT_DIRECT = r"""
// A thread sums TAPS by COLUMNS taps of CHANNELS filters, which are either of one group, and share each element of x,
// or DEPTHWISE. A step is a tile of ROWS outputs down a column. Output r starts SLIDE loads of x below output r - 1.
constexpr int LOADS = (ROWS - 1) * SLIDE + TAPS, X_VECTOR = DEPTHWISE ? CHANNELS : 1;

struct Sums {
  Wide at[COLUMNS][TAPS][CHANNELS];

  static DEVICE Sums none() { return {}; }
  DEVICE void merge(const Sums& other) {
    EACH(j, COLUMNS) EACH(t, TAPS) EACH(c, CHANNELS) at[j][t][c] += other.at[j][t][c];
  }
};

DEVICE Vector<T, CHANNELS> load_gradients(const Sizes& p, const T* dy, Index at, bool valid) {
  if constexpr (Y_LAST) return load_or<CHANNELS>(dy, at, valid, T{});
  Vector<T, CHANNELS> gradients;
  EACH(c, CHANNELS) gradients.at[c] = *load_or<1>(dy, at + c * p.y.channel, valid, T{}).at;
  return gradients;
}

// A column of the teams' table is a thread's filters and taps. Neighbouring columns read neighbouring channels where
// those are last, and otherwise the same elements. `partial` is (splits, *dweight.shape).
KERNEL(LARGEST_TEAM) weight_gradient_direct(const Sizes p, const T* __restrict__ x, const T* __restrict__ dy,
                                            Wide* __restrict__ partial) {
  const Share share(p);
  Index rest = share.column, channel, input;
  if (!CHANNELS_FIRST) channel = p.vectors.peel(rest) * CHANNELS, input = p.group_inputs.peel(rest);
  const Index tap_w = p.passes_w.peel(rest) * COLUMNS, tap_h = p.passes_h.peel(rest) * TAPS;
  const Index tap_d = p.d.kernel.peel(rest);
  if (CHANNELS_FIRST) input = p.group_inputs.peel(rest), channel = rest * CHANNELS;
  x += p.outputs.quotient(channel) * p.x.group + input * p.x.channel, dy += channel * p.y.channel;

  Sums totals = {};
  _Pragma("unroll 1") for (Index step = share.first; step < share.stop; step += p.members) {
    Index sample = step;
    const Index out_w = p.w.out.peel(sample), out_h = p.tiles_h.peel(sample) * ROWS, out_d = p.d.out.peel(sample);
    const Index d = out_d * p.d.stride + tap_d * p.d.dilation - p.d.before;
    const Index top = out_h * p.h.stride + tap_h * p.h.dilation - p.h.before;
    const Index corner = sample * p.x.sample + d * p.d.step + detour(p.d, d) + top * p.h.step;
    Vector<T, CHANNELS> gradients[ROWS];
    Vector<T, X_VECTOR> values[COLUMNS][LOADS];
    bool exists[ROWS];
    EACH(r, ROWS) {
      const Index pixel = (out_d * p.h.out.value + out_h + r) * p.w.out.value + out_w;
      exists[r] = out_h + r < p.h.out.value;
      gradients[r] = load_gradients(p, dy, sample * p.y.sample + pixel * p.y.pixel, exists[r]);
    }
    EACH(j, COLUMNS) EACH(l, LOADS) {
      const Index w = out_w * p.w.stride + (tap_w + j) * p.w.dilation - p.w.before, row = l * p.load_rows;
      const Index at = corner + row * p.h.step + detour(p.h, top + row) + w * p.w.step + detour(p.w, w);
      const bool inside = has_element(p.d, d) & has_element(p.w, w) & has_element(p.h, top + row);
      values[j][l] = load_or<X_VECTOR>(x, at, inside, T{});
    }
    // A tile is summed by itself, which keeps chains short. Under a row that does not exist, x may hold NaN.
    EACH(j, COLUMNS) EACH(t, TAPS) EACH(c, CHANNELS) {
      Wide sum = 0;
      EACH(r, ROWS) if (r == 0 || exists[r])
        sum += Wide(values[j][r * SLIDE + t].at[c % X_VECTOR]) * Wide(gradients[r].at[c]);
      totals.at[j][t][c] += sum;
    }
  }

  totals = merged_in_team(p, totals);
  if (!share.leader) return;
  partial += share.split * p.weights + (channel * p.inputs + input) * p.taps;
  EACH(j, COLUMNS) EACH(t, TAPS) if ((tap_w + j < p.w.kernel.value) & (tap_h + t < p.h.kernel.value)) {
    const Index tap = (tap_d * p.h.kernel.value + tap_h + t) * p.w.kernel.value + tap_w + j;
    EACH(c, CHANNELS) partial[c * p.inputs * p.taps + tap] = totals.at[j][t][c];
  }
}
"""


def plan(device: CudaDevice, shape: ConvShape) -> Kernel:
    problem, inputs = shape.problem, shape.inputs
    dtype, out_channels, weights = problem.dtype, problem.out_channels, problem.out_channels * inputs * shape.taps
    channels_last = shape.x_last or shape.y_last
    depth, height, width = axes = upright(problem.axes) if channels_last else problem.axes
    depthwise = is_depthwise(shape)
    most_channels = 2 if dtype == FLOAT64 else 4  # 16 bytes of sums for each tap
    channels = 1 if (out_channels if depthwise else shape.outputs) % most_channels else most_channels
    rows = _TILE_ROWS if 2 * height.out > _TILE_ROWS else 1
    sliding = slides(height)
    # Taps past the filter's edge are summed and dropped, so a few sizes serve all filters.
    taps = min(height.kernel | 1, MOST_SLIDING_TAPS) if sliding else 1
    columns = _SIDE_BY_SIDE if width.kernel > 1 and taps <= _SIDE_BY_SIDE else 1
    slide, load_rows = (height.stride, 1) if sliding else (1, height.stride)
    table = {
        "vectors": Divisor(out_channels // channels),
        "group_inputs": Divisor(inputs),
        "passes_w": Divisor(ceil_div(width.kernel, columns)),
        "passes_h": Divisor(ceil_div(height.kernel, taps)),
    }
    tiles_h = ceil_div(height.out, rows)
    teams = Teams.whole(
        device,
        jobs=1,
        steps=problem.batch * depth.out * tiles_h * width.out,
        width=depth.kernel * math.prod(table.values()),
        most_lanes=lanes_in_a_line(WIDE[dtype], channels) if channels_last else 1,
    ).split_to_fill()
    constants = {
        **shape.constants(),
        "LARGEST_TEAM": USUAL_TEAM,
        "CHANNELS_FIRST": not channels_last,
        "DEPTHWISE": depthwise and channels > 1,
        "CHANNELS": channels,
        "ROWS": rows,
        "TAPS": taps,
        "COLUMNS": columns,
        "SLIDE": slide,
    }
    sizes = {
        **shape.sizes(axes, shape.x),
        **table,
        "tiles_h": Divisor(tiles_h),
        "load_rows": load_rows,
        "taps": shape.taps,
        "weights": weights,
    }
    reach = shape.reach(shape.x, teams.splits * weights)
    launch = teams.launch("weight_gradient_direct", PADDING + _WEIGHT_GRADIENT_DIRECT, dtype, reach, constants, sizes)
    if teams.splits == 1:
        return launch
    add_splits = plan_add_splits(
        device, shape, teams.splits, output_stride=inputs * shape.taps, input_stride=shape.taps, tap_stride=1
    )

    def weight_gradient(x: Array, dy: Array, dweight: Array, /) -> None:
        partial = device.empty((teams.splits, weights), WIDE[dtype])
        launch(x, dy, partial)
        add_splits(partial, dweight, None)

    return weight_gradient
