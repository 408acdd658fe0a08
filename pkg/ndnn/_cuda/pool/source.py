"""CUDA source of pooling, on `x` seen as (outer, depth, height, width, inner)."""

import numpy as np

from ..._core.types import IMAGE_INTEGERS, DType
from ..axes import WINDOWS


def element_constants(dtype: DType) -> dict[str, int]:
    """What every kernel here must know of an integer `x`."""
    if dtype not in IMAGE_INTEGERS:
        return {}
    is_boolean = dtype.kind == "b"
    return {"INTEGER": True, "BOOLEAN": is_boolean, "LOWEST": 0 if is_boolean else np.iinfo(dtype).min}


_ITEMS = r"""
#if ABSOLUTE || (INTEGER && AVERAGE)
typedef Wide Result;
#else
typedef T Result;
#endif

DEVICE Wide neutral() { return AVERAGE ? 0 : -infinity(); }

#if INTEGER
DEVICE T padding() { return AVERAGE ? 0 : LOWEST; }
DEVICE Wide widened(T stored) { return BOOLEAN ? stored != 0 : stored; }  // Pillow's true is 255
#else
DEVICE T padding() { return T(neutral()); }
DEVICE Wide widened(T stored) { return stored; }
#endif

// What some elements of a window come to. Padding has the neutral value, and position -1.
template <class Value>
struct Item {
  Value value;
#if INDICES
  int position;

  static DEVICE Item of(Value value, int position) { return {value, position}; }
  DEVICE void follow(const Item& later) {
    if (beats(later.value, value) | (position < 0)) *this = later;
  }
  DEVICE void merge(const Item& other) {
    const bool earlier = unsigned(other.position) < unsigned(position);
    if (earlier ? !beats(value, other.value) : beats(other.value, value)) *this = other;
  }
#else
  static constexpr int position = 0;

  static DEVICE Item of(Value value, int) { return {value}; }
  template <class Other>
  DEVICE void follow(const Item<Other>& later) {
    value = AVERAGE ? value + later.value : larger(value, Value(later.value));
  }
  DEVICE void merge(const Item& other) { follow(other); }
#endif
  static DEVICE Item none() { return of(neutral(), -1); }
};

// Long sums are carried in float64.
#if AVERAGE
typedef Item<double> Total;
#else
typedef Item<Wide> Total;
#endif

template <int N, class Value>
DEVICE void write(const Item<Value> (&items)[N], Index at, Result* y, int* indices) {
  Vector<Result, N> values;
  Vector<int, N> positions;
  EACH(i, N) values.at[i] = Result(Wide(items[i].value)), positions.at[i] = items[i].position;
  store(y + at, values);
  if (INDICES) store(indices + at, positions);
}
"""

POOL_TILES = (
    _ITEMS
    + WINDOWS
    + r"""
// Small windows. A thread takes TILE_H by TILE_W outputs of CHANNELS channels, and reduces each row of x that they
// cover once. Its loads are vectors of CHANNELS channels or of PIXELS pixels; the first tap is LEAD pixels into one.
constexpr int VECTOR = CHANNELS * PIXELS, ACROSS = TILE_W * CHANNELS;
constexpr int ROWS = (TILE_H - 1) * STRIDE_H + (KERNEL_H - 1) * DILATION_H + 1;
constexpr int LOADS = (LEAD + (TILE_W - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W) / PIXELS + 1;
constexpr int UNROLLED_ROWS = ROWS * TILE_W * KERNEL_W <= 256 && ROWS * LOADS * VECTOR * sizeof(T) <= 512 ? ROWS : 1;

DEVICE bool covers(int output, int row) {
  const int tap = row - output * STRIDE_H;
  return tap >= 0 && tap % DILATION_H == 0 && tap < KERNEL_H * DILATION_H;
}

// Windows that slide by one all hold the taps from the last one's first to the first one's last.
DEVICE constexpr int first_common(int tile, int kernel, int stride, int dilation) {
  return stride == 1 && dilation == 1 && tile > 1 && kernel > tile ? tile - 1 : kernel;
}
constexpr int COMMON_H = first_common(TILE_H, KERNEL_H, STRIDE_H, DILATION_H);
constexpr int COMMON_W = first_common(TILE_W, KERNEL_W, STRIDE_W, DILATION_W);

template <int TAPS, int DILATION, class Axis>
DEVICE Wide divisor(const Axis& axis, Index origin) {
  const Index skipped = axis.counted_end ? 0 : axis.before, counted = axis.counted_end ? axis.counted_end : axis.size;
  int taps = 0;
  EACH(tap, TAPS) taps += origin - skipped + tap * DILATION < counted;
  return taps;
}

KERNEL(THREADS) pool_tiles(const Sizes p, const T* __restrict__ x, Result* __restrict__ y, int* __restrict__ indices) {
  Index outer = thread_number();
  const Index channel = p.vectors.peel(outer) * CHANNELS;
  const Index out_w = p.tiles_w.peel(outer) * TILE_W, out_h = p.tiles_h.peel(outer) * TILE_H;
  const Index out_d = VOLUME ? p.d.out.peel(outer) : 0;
  if (outer >= p.outer) return;
  const Index top = out_h * STRIDE_H - p.h.before, left = out_w * STRIDE_W - p.w.before - LEAD;
  const Window deep = VOLUME ? Window(p.d, out_d, false) : Window();

  Item<Wide> items[TILE_H + 1][ACROSS];  // the last is of the common rows
  EACH(r, TILE_H + 1) EACH(i, ACROSS) items[r][i] = Item<Wide>::none();
  _Pragma("unroll 1") for (Index tap_d = 0; tap_d < deep.taps; ++tap_d) {
    const Index corner = ((deep.start + tap_d * p.d.dilation.value) * p.h.size + top) * p.w.size + left;
#pragma unroll UNROLLED_ROWS
    for (int row = 0; row < ROWS; ++row) {
      const Index position = corner + row * p.w.size, at = (outer * p.pixels + position) * p.inner + channel;
      Vector<T, VECTOR> line[LOADS];
      bool inside[LOADS];
      EACH(l, LOADS) {
        inside[l] = (top + row < p.h.size) & (left + l * PIXELS < p.w.size);
        line[l] = load_or<VECTOR>(x, at + l * PIXELS * p.inner, inside[l], padding());
      }
      Item<Wide> across[ACROSS];
      EACH(c, CHANNELS) {
        const auto tap = [&](int offset) {
          const int pixel = LEAD + offset, l = pixel / PIXELS;
          return Item<Wide>::of(widened(line[l].at[pixel % PIXELS + c]), inside[l] ? int(position + pixel) : -1);
        };
        Item<Wide> common = tap(COMMON_W < KERNEL_W ? COMMON_W : 0);
        EACH(t, KERNEL_W) if (t > COMMON_W) common.follow(tap(t));
        EACH(q, TILE_W) EACH(t, KERNEL_W) {
          const int offset = q * STRIDE_W + t * DILATION_W;
          if (offset > COMMON_W && offset < KERNEL_W) continue;
          const Item<Wide> next = offset == COMMON_W && offset < KERNEL_W ? common : tap(offset);
          if (t == 0) across[q * CHANNELS + c] = next;
          else across[q * CHANNELS + c].follow(next);
        }
      }
      if (row >= COMMON_H && row < KERNEL_H) EACH(i, ACROSS) items[TILE_H][i].follow(across[i]);
      else EACH(r, TILE_H) if (covers(r, row)) EACH(i, ACROSS) items[r][i].follow(across[i]);
    }
  }

  constexpr int STORED = PIXELS > 1 ? TILE_W : 1;  // pixels in one vector of y
  EACH(r, TILE_H) EACH(s, TILE_W / STORED) if (out_h + r < p.h.out.value && out_w + s < p.w.out.value) {
    const Wide rows = Wide(deep.divisor) * divisor<KERNEL_H, DILATION_H>(p.h, (out_h + r) * STRIDE_H);
    Item<Wide> results[STORED * CHANNELS];
    EACH(i, STORED * CHANNELS) {
      results[i] = items[r][s * CHANNELS + i];
      if (COMMON_H < KERNEL_H) results[i].merge(items[TILE_H][s * CHANNELS + i]);
      if (AVERAGE) results[i].value /= rows * divisor<KERNEL_W, DILATION_W>(p.w, (out_w + s + i / CHANNELS) * STRIDE_W);
    }
    const Index line = (outer * p.d.out.value + out_d) * p.h.out.value + out_h + r;
    write(results, (line * p.w.out.value + out_w + s) * p.inner + channel, y, indices);
  }
}
"""
)

POOL_TEAMS = (
    _ITEMS
    + WINDOWS
    + r"""
// Any window. A job is an output pixel, and a step is one vector of its window: of CHANNELS channels, or of PIXELS
// pixels, aligned in x and so overhanging the window's row. Splits go to `partial`, which is (jobs, splits, inner).
constexpr int VECTOR = CHANNELS * PIXELS;

struct Totals {
  Total at[CHANNELS];

  static DEVICE Totals none() {
    Totals totals;
    EACH(c, CHANNELS) totals.at[c] = Total::none();
    return totals;
  }
  DEVICE void merge(const Totals& other) { EACH(c, CHANNELS) at[c].merge(other.at[c]); }
};

KERNEL(LARGEST_TEAM) pool_teams(const Sizes p, const T* __restrict__ x, Result* y, int* indices, void* partial) {
  const Share share(p);
  Index outer = share.job;
  const Window w(p.w, p.w.out.peel(outer), p.adaptive), h(p.h, p.h.out.peel(outer), p.adaptive);
  const Window d = VOLUME ? Window(p.d, p.d.out.peel(outer), p.adaptive) : Window();
  const Index channel = share.column * CHANNELS, plane = outer * p.pixels;

  Totals totals = Totals::none();
  for (Index step = share.first; step < share.stop; step += BURST * p.members) {
    Vector<T, VECTOR> values[BURST];
    Index positions[BURST], taps_w[BURST], at[BURST];
    bool inside[BURST];
    EACH(b, BURST) {
      Index tap_d = step + b * p.members;
      const bool mine = tap_d < share.stop;
      const Index slot = p.slots.peel(tap_d), tap_h = VOLUME ? p.most_rows.peel(tap_d) : tap_d;
      if (!VOLUME) tap_d = 0;
      const Index line = (d.start + tap_d * p.d.dilation.value) * p.h.size + h.start + tap_h * p.h.dilation.value;
      const Index row = line * p.w.size + w.start, tap_w = slot * PIXELS - (plane + row) % PIXELS;
      positions[b] = row + tap_w * p.w.dilation.value;
      inside[b] = mine & (tap_d < d.taps) & (tap_h < h.taps) & (tap_w + PIXELS - 1 < w.taps + PIXELS - 1);
      taps_w[b] = inside[b] ? tap_w : w.taps;
      at[b] = (plane + positions[b]) * p.inner + channel;
    }
    load_all<(PIXELS > 1)>(values, x, p.size, at, inside);
    EACH(c, CHANNELS) {
      Item<Wide> item = Item<Wide>::none();
      EACH(b, BURST) EACH(i, PIXELS) if (taps_w[b] + i < w.taps) {
        const Wide value = widened(values[b].at[c + i]);
        item.follow(Item<Wide>::of(ABSOLUTE ? Wide(fabs(value)) : value, int(positions[b] + i)));
      }
      totals.at[c].follow(item);
    }
  }

  totals = merged_in_team(p, totals);
  if (!share.leader) return;
  if (AVERAGE) EACH(c, CHANNELS) totals.at[c].value /= double(d.divisor) * double(h.divisor) * double(w.divisor);
  const Index at = (share.job * p.splits.value + share.split) * p.inner + channel;
  if (partial) EACH(c, CHANNELS) static_cast<Total*>(partial)[at + c] = totals.at[c];
  else write(totals.at, at, y, indices);
}
"""
)

MERGE_POOLED = (
    _ITEMS
    + r"""
// A job is one element of y, and a step one of its splits.
KERNEL(LARGEST_TEAM) merge_pooled(const Sizes p, const void* partial, Result* y, int* indices) {
  const Share share(p);
  Index pixel = share.job;
  const Index channel = p.inner.peel(pixel);
  Total total[1] = {Total::none()};
  for (Index step = share.first; step < share.stop; step += p.members)
    total[0].merge(static_cast<const Total*>(partial)[(pixel * p.steps + step) * p.inner.value + channel]);
  total[0] = merged_in_team(p, total[0]);
  if (share.leader) write(total, share.job, y, indices);
}
"""
)

_ONE_AXIS = r"""
// One axis of a pooling, on an array seen as (outer, length, inner). Between axes, and in a pyramid, it holds Totals.
DEVICE Total element(const void* source, Index at) {
  return FROM_X ? Total::of(widened(static_cast<const T*>(source)[at]), 0) : static_cast<const Total*>(source)[at];
}
"""

PYRAMID_LEVEL = (
    _ITEMS
    + _ONE_AXIS
    + r"""
// Each entry of a level is the total of FAN neighbours in the one below. Those left over at the end have none.
KERNEL(THREADS) pyramid_level(const Sizes p, const void* source, void* pyramid) {
  Index outer = thread_number();
  if (outer >= p.entries) return;
  const Index channel = p.inner.peel(outer), entry = p.length.peel(outer);
  const Index first = p.source_start + (outer * p.source_length + entry * FAN) * p.inner.value + channel;
  Total total = Total::none();
  EACH(i, FAN) total.follow(element(source, first + i * p.inner.value));
  static_cast<Total*>(pyramid)[p.start + thread_number()] = total;
}
"""
)

POOL_AXIS = (
    _ITEMS
    + WINDOWS
    + _ONE_AXIS
    + r"""
// A thread has one output. It takes its window's ragged ends from each level, and leaves the rest to the level above.
KERNEL(THREADS) pool_axis(const Sizes p, const void* source, const void* pyramid, void* target) {
  Index outer = thread_number();
  if (outer >= p.outputs) return;
  const Index channel = p.inner.peel(outer), step = p.axis.dilation.value;  // with a pyramid, the step is 1
  const Window window(p.axis, p.axis.out.peel(outer), false);
  Index first = window.start, stop = first + window.taps * step, length = p.axis.size, level_start = 0;
  Total total[1] = {Total::none()};
  for (Index level = 0; first < stop; ++level) {
    const auto take = [&](Index entry) {
      const Index at = level_start + (outer * length + entry) * p.inner.value + channel;
      total->follow(level ? static_cast<const Total*>(pyramid)[at] : element(source, at));
    };
    for (; first < stop && (first % FAN || level == p.levels); first += step) take(first);
    while (first < stop && stop % FAN) take(--stop);
    if (level) level_start += p.lines * length;
    first /= FAN, stop /= FAN, length /= FAN;
  }
  if (AVERAGE) total->value /= window.divisor;
  if (TO_Y) write(total, thread_number(), static_cast<Result*>(target), nullptr);
  else static_cast<Total*>(target)[thread_number()] = *total;
}
"""
)
