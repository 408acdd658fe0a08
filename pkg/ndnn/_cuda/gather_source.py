"""CUDA source of weighted gathers, by the rules of _core/gather.py, on (outer, depth, height, width, inner)."""

from .._core.gather import Filter, Rule
from .axes import WINDOWS
from .runtime.launch import enum_source
from .runtime.teams import TOTAL

_TAPS = r"""
DEVICE Index excess(Index a, Index b) { return a > b ? a - b : 0; }
DEVICE Index ceil_div(Index number, const Divisor& by) { return by.quotient(number + by.value - 1); }

// In a resize, as a multiple of 1 / unit.
template <class Axis>
DEVICE Index position(const Axis& axis, Index output) {
  return lesser(excess(output * axis.step.value + axis.ahead, axis.behind), (axis.size - 1) * axis.unit.value);
}

// The outputs that lie before `place - back`, which may be negative.
template <class Axis>
DEVICE Index outputs_before(const Axis& axis, Index place, Index back) {
  return lesser(ceil_div(excess(place + axis.behind, back + axis.ahead), axis.step), axis.out.value);
}

// The inputs that lie before an output's place plus `ahead - back`.
template <class Axis>
DEVICE Index inputs_before(const Axis& axis, Index output, Index ahead, Index back) {
  const Index place = excess(output * axis.step.value + axis.ahead + ahead, axis.behind + back);
  return lesser(ceil_div(place, axis.unit), axis.size);
}

// From an output to `place - back`, in widths of the filter.
template <class Axis>
DEVICE Wide distance_to(const Axis& axis, Index output, Index place, Index back = 0) {
  const Index from = output * axis.step.value + axis.ahead + back, to = place + axis.behind;
  return Wide(excess(from, to) + excess(to, from)) / Wide(axis.width);
}

// The factors make it exactly 0 at 1 and at 2.
DEVICE Wide filter_at(int filter, Wide distance) {
  const Wide a = filter == CUBIC ? Wide(-0.75) : Wide(-0.5);
  if (filter == ANTIALIASED_LINEAR) return 1 - distance;
  if (distance < 1) return (distance - 1) * (((a + 2) * distance - 1) * distance - 1);
  return distance < 2 ? a * (distance - 1) * (distance - 2) * (distance - 2) : 0;
}

// What an output's weights are divided by. Each lobe is a cubic, whose mean over evenly spaced points is its value at
// their middle, plus half its curvature there times their variance.
template <class Axis>
DEVICE Wide filter_total(const Axis& axis, Index output) {
  if (axis.filter == CUBIC) return 1;
  const Wide spacing = Wide(axis.unit.value) / Wide(axis.width);
  Wide total = 0;
  Index start = inputs_before(axis, output, 0, axis.radius);
  _Pragma("unroll 1") for (Index ahead = axis.width; ahead <= 2 * axis.radius; ahead += axis.width) {
    const Index stop = inputs_before(axis, output, ahead, axis.radius), half = axis.unit.value / 2;
    const Wide count = Wide(stop - start), middle = distance_to(axis, output, (start + stop) * half, half);
    const Wide curvature = axis.filter == ANTIALIASED_LINEAR ? 0 : middle < 1 ? 9 * middle - 5 : 5 - 3 * middle;
    const Wide variance = spacing * spacing * (count * count - 1) / 12;
    total += count * (filter_at(axis.filter, middle) + curvature * variance / 2);
    start = stop;
  }
  return total;
}

// That of an input within the radius, before it is divided by the total.
template <class Axis>
DEVICE Wide filter_weight(const Axis& axis, Index output, Index input) {
  const Index unit = axis.unit.value, place = input * unit;
  Wide weight = filter_at(axis.filter, distance_to(axis, output, place));
  if (axis.filter == CUBIC && (input == 0 || input == axis.size - 1)) EACH(i, 2) {  // up to two taps lie beyond it
    const Index beyond = (i + 1) * unit;
    const Wide distance = input ? distance_to(axis, output, place + beyond) : distance_to(axis, output, 0, beyond);
    weight += filter_at(CUBIC, distance);
  }
  return weight;
}

// Those of one target along one axis.
struct Taps {
  Index target = 0, first = 0, count = 1;
  Wide total = 1;  // of a filter's weights, if the target is an output

  Taps() = default;

  template <class Axis>
  DEVICE Taps(const Axis& axis, Index at) : target(at) {
    const Index unit = axis.unit.value;
    if (axis.rule == NEAREST || axis.rule == LINEAR) {
      first = position(axis, at);
      count += (axis.unit.peel(first) != 0) & (axis.rule == LINEAR);
    } else if (axis.rule == NEAREST_ADJOINT || axis.rule == LINEAR_ADJOINT) {
      first = outputs_before(axis, at * unit, axis.rule == LINEAR_ADJOINT ? unit - 1 : 0);
      count = outputs_before(axis, (at + 1) * unit, 0) - first;
    } else if (FILTERS && axis.rule == FILTERED) {
      first = inputs_before(axis, at, 1, axis.radius);
      count = inputs_before(axis, at, axis.radius, 0) - first;
      total = filter_total(axis, at);
    } else if (FILTERS && axis.rule == FILTERED_ADJOINT) {
      first = outputs_before(axis, at * unit, axis.radius - 1);
      count = outputs_before(axis, at * unit + axis.radius, 0) - first;
    } else if (axis.rule == ADAPTIVE_WINDOWS) {
      first = axis.targets.quotient(at * axis.out.value);
      count = ceil_div((at + 1) * axis.out.value, axis.targets) - first;
    } else if (axis.rule == WINDOW_STARTS) {
      first = at;
      count = axis.by_stride.peel(first) == 0 && first < axis.out.value;
    } else {
      find_windows(axis, at + axis.before);
    }
  }

  // With a dilation, they solve `window * stride = place` modulo that.
  template <class Axis>
  DEVICE void find_windows(const Axis& axis, Index place) {
    const auto residue = [&](Index number) { return axis.tap_step.peel(number); };
    const Index stop = lesser(axis.by_stride.quotient(place) + 1, axis.out.value);
    first = ceil_div(excess(place + 1, axis.span), axis.by_stride);
    count = excess(stop, first);
    if (axis.dilation.value == 1) return;
    const bool solvable = axis.common.peel(place) == 0;
    first += residue(residue(residue(place) * axis.stride_inverse) + axis.tap_step.value - residue(first));
    count = solvable ? ceil_div(excess(stop, first), axis.tap_step) : 0;
  }

  template <class Axis>
  DEVICE Index source(const Axis& axis, Index tap) const { return first + tap * axis.tap_step.value; }

  template <class Axis>
  DEVICE Wide weight(const Axis& axis, Index tap) const {
    if (MAXIMUM || axis.rule == NEAREST || axis.rule == NEAREST_ADJOINT) return 1;
    const Index from = source(axis, tap), unit = axis.unit.value;
    if (FILTERS && axis.rule == FILTERED) return filter_weight(axis, target, from) / total;
    if (FILTERS && axis.rule == FILTERED_ADJOINT) return filter_weight(axis, from, target) / filter_total(axis, from);
    Index share, whole;
    if (axis.rule == LINEAR || axis.rule == LINEAR_ADJOINT) {
      const Index place = position(axis, axis.rule == LINEAR ? target : from);
      const Index input = (axis.rule == LINEAR ? from : target) * unit;
      share = unit - excess(place, input) - excess(input, place), whole = unit;
    } else {
      share = axis.rule == WINDOW_STARTS ? axis.kernel : 1;
      whole = Window(axis, from, axis.rule == ADAPTIVE_WINDOWS).divisor;
    }
    return Wide(share) / Wide(whole);
  }
};

#if WIDENS
typedef Wide Result;
#else
typedef T Result;
#endif

// Zeros unless `valid`. For a maximum, also where a window's index names another pixel: indices are only compared.
DEVICE Vector<Wide, CHANNELS> fetch(const T* source, const int* indices, Index at, bool valid, Index pixel) {
  const Vector<T, CHANNELS> stored = load_or<CHANNELS>(source, at, valid, T{});
  Vector<Wide, CHANNELS> values;
  EACH(i, CHANNELS) values.at[i] = BOOLEAN ? Wide(Wide(stored.at[i]) != 0) : Wide(stored.at[i]);  // true may be 255
  if constexpr (MAXIMUM) {
    const Vector<int, CHANNELS> named = load_or<CHANNELS>(indices, at, valid, -1);
    EACH(i, CHANNELS) values.at[i] = named.at[i] == int(pixel) ? values.at[i] : Wide(0);
  }
  return values;
}
"""

_FEW = r"""
// A thread takes CHANNELS channels of one pixel, in p.planes planes. It has at most TAPS taps along each axis.
KERNEL(THREADS) gather_few(const Sizes p, const T* __restrict__ source, const int* __restrict__ indices,
                           Result* __restrict__ target) {
  Index number = thread_number();
  const Index channel = p.vectors.peel(number) * CHANNELS;
  const Taps w(p.w, p.w.targets.peel(number)), h(p.h, p.h.targets.peel(number));
  const Taps d = p.volume ? Taps(p.d, p.d.targets.peel(number)) : Taps();
  const Index pixel = (d.target * p.h.targets.value + h.target) * p.w.targets.value + w.target;
  const Index pixels = p.d.targets.value * p.h.targets.value * p.w.targets.value;
  Wide weights_h[TAPS], weights_w[TAPS];
  EACH(tap, TAPS) {
    weights_h[tap] = tap < h.count ? h.weight(p.h, tap) : 0;
    weights_w[tap] = tap < w.count ? w.weight(p.w, tap) : 0;
  }
  const Index stop = lesser((number + 1) * p.planes, p.outer);
  for (Index plane = number * p.planes; plane < stop; ++plane) {
    Vector<Wide, CHANNELS> sums = {};
    for (Index slice = 0; slice < d.count; ++slice) {
      const Wide weight_d = p.volume ? d.weight(p.d, slice) : 1;
      const Index rows = (plane * p.d.sources + d.source(p.d, slice)) * p.h.sources;
      EACH(row, TAPS) EACH(column, TAPS) {
        const Index at = ((rows + h.source(p.h, row)) * p.w.sources + w.source(p.w, column)) * p.inner + channel;
        const Wide weight = weight_d * weights_h[row] * weights_w[column];
        const bool counts = FILTERS ? weight != 0 : (row < h.count) & (column < w.count);
        const Vector<Wide, CHANNELS> values = fetch(source, indices, at, counts, pixel);
        // Arithmetic would not make an exact copy, as it flushes subnormal numbers.
        EACH(i, CHANNELS) sums.at[i] = TAPS == 1 && weight == 1 ? values.at[i] : sums.at[i] + weight * values.at[i];
      }
    }
    Vector<Result, CHANNELS> rounded;
    EACH(i, CHANNELS) rounded.at[i] = Result(sums.at[i]);
    store(target + (plane * pixels + pixel) * p.inner + channel, rounded);
  }
}
"""

_TEAMS = r"""
// A job is one pixel of the result, and its steps are its taps.
KERNEL(LARGEST_TEAM) gather_teams(const Sizes p, const T* __restrict__ source, const int* __restrict__ indices,
                                  Result* __restrict__ target) {
  const Share share(p);
  Index plane = share.job;
  const Taps w(p.w, p.w.targets.peel(plane)), h(p.h, p.h.targets.peel(plane)), d(p.d, p.d.targets.peel(plane));
  const Index pixel = (d.target * p.h.targets.value + h.target) * p.w.targets.value + w.target;
  const Index channel = share.column * CHANNELS;
  Total totals[CHANNELS] = {};
  for (Index step = share.first; step < share.stop; step += p.members) {
    Index slice = step;
    const Index column = p.w.most_taps.peel(slice), row = p.h.most_taps.peel(slice);
    if (slice >= d.count || row >= h.count || column >= w.count) continue;
    const Index line = (plane * p.d.sources + d.source(p.d, slice)) * p.h.sources + h.source(p.h, row);
    const Index at = (line * p.w.sources + w.source(p.w, column)) * p.inner + channel;
    const Vector<Wide, CHANNELS> values = fetch(source, indices, at, true, pixel);
    const Wide weight = d.weight(p.d, slice) * h.weight(p.h, row) * w.weight(p.w, column);
    if (!FILTERS || weight != 0) EACH(i, CHANNELS) totals[i].value += weight * values.at[i];
  }
  Vector<Result, CHANNELS> rounded;
  EACH(i, CHANNELS) rounded.at[i] = Result(Wide(merged_in_team(p, totals[i]).value));
  if (share.leader) store(target + share.job * p.inner + channel, rounded);
}
"""

_COMMON = enum_source(Rule) + enum_source(Filter) + WINDOWS + _TAPS
GATHER_FEW = _COMMON + _FEW
GATHER_TEAMS = _COMMON + TOTAL + _TEAMS
