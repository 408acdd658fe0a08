"""CUDA source of softmax, layer and RMS norm, and their gradients. A team walks a line as a norm's walks a channel.

A kernel makes a few passes that reduce its lines, and then maps them. If lines are split among teams, it is launched
once for each pass and once more: see `Passes`.
"""

from ..norm.parameters import PARAMETERS
from ..norm.source import MEASURING
from ..norm.walk import WALK

_PASSES = r"""
// Launch number `stage` makes that pass alone, and leaves each team's item in `partial`. Later launches read those
// instead of making the pass again. If lines are not split, `partial` is null and one launch does everything.
struct Passes {
  double* partial;  // (passes, jobs, splits, width, ITEM_WORDS)
  long long stage;
  int pass = 0;

  template <class Item>
  DEVICE Item& slot(const Sizes& p, const Share& share, Index split) const {
    static_assert(sizeof(Item) <= ITEM_WORDS * sizeof(double));
    const Index at = ((pass * p.jobs + share.job) * p.splits.value + split) * p.width + share.column;
    return *reinterpret_cast<Item*>(partial + 1ull * at * ITEM_WORDS);
  }

  DEVICE bool is_made() const { return partial && pass < stage; }

  // Ends a pass. `item` has the thread's share of it, unless it `is_made`. Afterwards the members' items together cover
  // the whole line, or else this returns false and the launch is over. The whole block must call it.
  template <class Item>
  DEVICE bool end(const Sizes& p, const Share& share, Item& item) {
    if (is_made()) {
      const Index member = share.first - share.split * p.split_steps;
      for (Index split = member; share.working && split < p.splits.value; split += p.members)
        item.merge(slot<Item>(p, share, split));
    } else if (partial) {
      item = merged_in_team(p, item);
      if (share.leader) slot<Item>(p, share, share.split) = item;
      return false;
    }
    ++pass;
    return true;
  }
};

template <int N>
struct Pairs {
  double first[N], second[N];

  static DEVICE Pairs none() { return {}; }
  DEVICE void merge(const Pairs& other) { EACH(c, N) first[c] += other.first[c], second[c] += other.second[c]; }
};
"""

_ELEMENTS = r"""
// Calls `visit(c, place, x, dy)` for each element of the burst at `step`, which is on the thread's line number c. With
// WRITES, what that returns goes to y, which may be x. A null dy reads as zeros.
template <bool WRITES, class Visit>
DEVICE void each_in_burst(const Sizes& p, const Walk& walk, Index step, const T* x, const T* dy, T* y, Visit visit) {
  const Burst where(p, walk, step);
  Vector<T, VECTOR> values[BURST], dys[BURST];
  load_all<RAGGED>(values, x, p.size, where.at, where.mine);
  load_all<RAGGED>(dys, dy, p.size, where.at, where.mine);
  EACH(b, BURST) if (where.mine[b]) {
    EACH(i, VECTOR) if (where.has(p, b, i)) {
      const Index place = ALONG_CHANNELS ? step + b * p.members : where.into_run[b] + i;
      if constexpr (WRITES) values[b].at[i] = T(visit(i % OWN, place, Wide(values[b].at[i]), Wide(dys[b].at[i])));
      else visit(i % OWN, place, Wide(values[b].at[i]), Wide(dys[b].at[i]));
    }
    if constexpr (WRITES) where.write(p, b, y, values[b]);
  }
}

// The same, for the thread's whole share.
template <bool WRITES, class Visit>
DEVICE void each_element(const Sizes& p, const Walk& walk, const T* x, const T* dy, T* y, Visit visit) {
  for (Index step = walk.first; step < walk.stop; step += BURST * p.members)
    each_in_burst<WRITES>(p, walk, step, x, dy, y, visit);
}

struct Pair {
  Wide first, second;
};

// Adds up the Pair that `terms` gives for each element, which it visits as above. A burst is summed in Wide, and bursts
// in float64, which most GPUs run slowly. Without dy, there is no second sum.
template <class Terms>
DEVICE Pairs<OWN> sum_pairs(const Sizes& p, const Walk& walk, const T* x, const T* dy, Terms terms) {
  Pairs<OWN> sums = {};
  for (Index step = walk.first; step < walk.stop; step += BURST * p.members) {
    Pair burst[OWN] = {};
    each_in_burst<false>(p, walk, step, x, dy, nullptr, [&](int c, Index place, Wide v, Wide d) {
      const Pair pair = terms(c, place, v, d);
      burst[c].first += pair.first, burst[c].second += pair.second;
    });
    EACH(c, OWN) sums.first[c] += burst[c].first;
    if (dy) EACH(c, OWN) sums.second[c] += burst[c].second;
  }
  return sums;
}
"""

SOFTMAX = (
    WALK
    + _PASSES
    + _ELEMENTS
    + r"""
struct Highest {
  Wide at[OWN];

  static DEVICE Highest none() {
    Highest lowest;
    EACH(c, OWN) lowest.at[c] = -infinity();
    return lowest;
  }
  DEVICE void add(int c, Wide value) { at[c] = value > at[c] ? value : at[c]; }  // a NaN will reach the sum
  DEVICE void merge(const Highest& other) { EACH(c, OWN) add(c, other.at[c]); }
};

// With dy, y is the gradient, and x is the forward result if `from_result`.
KERNEL(LARGEST_TEAM) softmax(const Sizes p, long long is_log, long long from_result, const T* dy, const T* x, T* y,
                             double* partial, long long stage) {
  const Walk walk(p, blockIdx.x);
  Passes passes{partial, stage};
  Highest shifts = {};
  if (!from_result) {
    shifts = Highest::none();
    if (!passes.is_made())
      each_element<false>(p, walk, x, nullptr, y, [&](int c, Index, Wide v, Wide) { shifts.add(c, v); });
    if (!passes.end(p, walk, shifts)) return;
    shifts = merged_in_team(p, shifts);
  }
  const auto weight = [&](int c, Wide v) { return from_result && !is_log ? v : exp(v - shifts.at[c]); };

  Pairs<OWN> sums = {};
  if (!passes.is_made()) sums = sum_pairs(p, walk, x, dy, [&](int c, Index, Wide v, Wide d) {
    const Wide w = weight(c, v);
    return Pair{w, is_log ? d : w * d};
  });
  if (!passes.end(p, walk, sums)) return;
  sums = merged_in_team(p, sums);

  Wide gains[OWN], offsets[OWN];
  EACH(c, OWN) {
    gains[c] = 1 / sums.first[c];
    offsets[c] = dy ? Wide(sums.second[c]) * gains[c] : is_log ? log(Wide(sums.first[c])) : 0;
  }
  each_element<true>(p, walk, x, dy, y, [&](int c, Index, Wide v, Wide d) {
    if (is_log && !dy) return v - shifts.at[c] - offsets[c];
    const Wide w = weight(c, v);
    return !dy ? w * gains[c] : is_log ? d - w * offsets[c] : w * gains[c] * (d - offsets[c]);
  });
}
"""
)

LAYER_NORM = (
    MEASURING
    + _PASSES
    + _ELEMENTS
    + r"""
struct Measured {
  Sums<OWN> sums;
  Peaks<OWN> peaks;

  static DEVICE Measured none() { return {}; }
  DEVICE void merge(const Measured& other) {
    sums.merge(other.sums);
    if (SCALED) peaks.merge(other.peaks);
  }
};

// With dy, y is the gradient or null, and `kept_maps`, unless null, gets the Map that standardises each line. The
// first launch of split lines saves their pivots, since the last may write over them while other teams need them.
KERNEL(LARGEST_TEAM) layer_norm(const Sizes p, const T* dy, const T* x, const Wide* scale, const Wide* bias,
                                double epsilon, T* y, Wide* mean, Wide* var, Wide* invstd, void* kept_maps,
                                double* pivots, double* partial, long long stage) {
  const Walk walk(p, blockIdx.x);
  const Index line = walk.sample * p.channels.value + walk.channel[0];
  const bool line_leader = walk.leader && walk.split == 0;
  Passes passes{partial, stage};
  Measure measure(p, walk, x);
  if (passes.is_made()) EACH(c, OWN) measure.pivots[c] = pivots[line + c], measure.peaks.at[c] = 0;
  else if (partial && line_leader) EACH(c, OWN) pivots[line + c] = measure.pivots[c];
  EACH(pass, PASSES) {
    if (!passes.is_made()) measure.add_share(p, pass, walk, x);
    Measured item = {measure.sums, measure.peaks};
    item.sums.count = measure.count;
    if (!passes.end(p, walk, item)) return;
    measure.sums = item.sums, measure.peaks = item.peaks, measure.count = item.sums.count;
    measure.end_pass(p, pass);
  }

  Map maps[OWN];
  Wide gains[OWN];  // of the gradient
  EACH(c, OWN) {
    const Moments& moments = measure.moments[c];
    const double unit = SCALED ? moments.unit : 1, spread = moments.deviations * (1 / measure.moments[0].count);
    const double offset = moments.offset * unit, gain = inverse_deviation(spread, unit, epsilon);
    maps[c] = Map::about(measure.pivots[c], offset, spread == 0 ? 0 : gain, 0);
    gains[c] = spread == 0 ? finite_or_zero(gain) : gain;
    if (line_leader && kept_maps) static_cast<Map*>(kept_maps)[line + c] = maps[c];
    if (line_leader && mean)
      mean[line + c] = measure.pivots[c] + offset, var[line + c] = spread * unit * unit, invstd[line + c] = gain;
  }
  if (!y) return;
  const auto standard = [&](int c, Wide v) { return (v - maps[c].shift) * maps[c].scale + maps[c].bias; };
  const auto scaled = [&](Index place, Wide v) { return scale ? v * scale[place] : v; };
  if (!dy) {
    each_element<true>(p, walk, x, nullptr, y, [&](int c, Index place, Wide v, Wide) {
      return scaled(place, standard(c, v)) + (bias ? bias[place] : 0);
    });
    return;
  }

  Pairs<OWN> sums = {};
  if (!passes.is_made()) sums = sum_pairs(p, walk, x, dy, [&](int c, Index place, Wide v, Wide d) {
    return Pair{scaled(place, d), scaled(place, d) * standard(c, v)};
  });
  if (!passes.end(p, walk, sums)) return;
  sums = merged_in_team(p, sums);
  Wide means[OWN], slopes[OWN];
  const double share = 1 / measure.moments[0].count;
  EACH(c, OWN) means[c] = ABOUT_ZERO ? 0 : sums.first[c] * share, slopes[c] = sums.second[c] * share;
  each_element<true>(p, walk, x, dy, y, [&](int c, Index place, Wide v, Wide d) {
    return (scaled(place, d) - means[c] - standard(c, v) * slopes[c]) * gains[c];
  });
}
"""
)

PARAMETER_SUMS = (
    PARAMETERS
    + _PASSES
    + r"""
// The gradients of a layer norm's scale and bias. A team's steps are the lines, and its job or its column is a place.
KERNEL(LARGEST_TEAM) parameter_sums(const Sizes p, const T* dy, const T* x, const void* maps, Wide* dscale, Wide* dbias,
                                    double* partial, long long stage) {
  Share share(p);
  const Index place = share.job + share.column;
  Passes passes{partial, stage};
  Pairs<1> sums = {};
  if (passes.is_made()) share.working &= share.split == 0;
  else for (Index first = share.first; first < share.stop; first += BURST * p.members) {
    Wide dys[BURST] = {}, standards[BURST] = {};
    EACH(b, BURST) {
      const Index line = first + b * p.members;
      if (line >= share.stop) continue;
      Index outer = line;
      const Index inner = p.inner.peel(outer), at = (outer * p.length + place) * p.inner.value + inner;
      dys[b] = dy[at];
      if (!dscale) continue;
      const Map map = static_cast<const Map*>(maps)[line];
      standards[b] = (Wide(x[at]) - map.shift) * map.scale + map.bias;
    }
    Wide products = 0, total = 0;
    EACH(b, BURST) products += dys[b] * standards[b], total += dys[b];
    sums.first[0] += products, sums.second[0] += total;
  }
  if (!passes.end(p, share, sums)) return;
  sums = merged_in_team(p, sums);
  if (!(share.leader && share.working)) return;
  if (dscale) dscale[place] = sums.first[0];
  if (dbias) dbias[place] = sums.second[0];
}
"""
)
