"""CUDA source of channel affine and the norms. To find a group norm's moments, each group is seen as one channel."""

from ..activation import ACTIVATION
from .parameters import PARAMETERS
from .walk import WALK

_HELD = (
    ACTIVATION
    + r"""
// A slope of 0 is ReLU, so it takes minus infinity to 0.
DEVICE Wide rectified(Wide v, Wide slope) { return slope == 0 ? floored(v, 0) : leaky_relu(v, slope); }

// A thread's whole share of x, in registers: HELD bursts.
struct Held {
  Vector<T, VECTOR> values[HELD][BURST];

  static DEVICE Burst burst(const Sizes& p, const Walk& walk, int h) {
    return Burst(p, walk, walk.first + h * BURST * p.members);
  }

  DEVICE Held(const Sizes& p, const Walk& walk, const T* x) {
    EACH(h, HELD) {
      const Burst where = burst(p, walk, h);
      load_all<RAGGED>(values[h], x, p.size, where.at, where.mine);
    }
  }

  // y may be x or the residual.
  DEVICE void apply(const Sizes& p, const Walk& walk, const Map (&maps)[OWN], const T* residual, T* y) const {
    EACH(h, HELD) {
      const Burst where = burst(p, walk, h);
      Vector<T, VECTOR> residuals[BURST] = {};
      if (RESIDUAL) load_all<RAGGED>(residuals, residual, p.size, where.at, where.mine);
      EACH(b, BURST) if (where.mine[b]) {
        Vector<Wide, VECTOR> sums;
        EACH(i, VECTOR) {
          const Map& map = maps[i % OWN];
          const Wide value = values[h][b].at[i];
          const Wide mapped = RECTIFIES ? rectified(value, map.scale) : (value - map.shift) * map.scale + map.bias;
          sums.at[i] = RESIDUAL ? mapped + Wide(residuals[b].at[i]) : mapped;
        }
        where.write(p, b, y, activated(p, sums));
      }
    }
  }
};
"""
)

_MOMENTS = r"""
// A team's sums are in float64, about the channel's first element. So squares of float32 neither overflow nor lose a
// small spread on a large mean, and a constant channel has no variance at all.
DEVICE double pivot_of(const Sizes& p, const T* x, Index sample, Index channel) {
  return finite_or_zero(Wide(x[sample * p.sample_size + channel * p.inner.value]));
}

template <int N>
struct Sums {
  double count, values[N], squares[N];

  static DEVICE Sums none() { return {}; }
  DEVICE void merge(const Sums& other) {
    count += other.count;
    EACH(c, N) values[c] += other.values[c], squares[c] += other.squares[c];
  }
};

// Squares of float64 can leave the range, so it is measured in a unit: a power of two near its largest magnitude.
constexpr bool SCALED = sizeof(T) == 8;
constexpr double LEAST_UNIT = 0x1p-1000, LARGEST_UNIT = 0x1p1000;

template <int N>
struct Peaks {
  double at[N];

  static DEVICE Peaks none() { return {}; }
  DEVICE void add(int c, double value) { at[c] = fabs(value) > at[c] ? fabs(value) : at[c]; }
  DEVICE void merge(const Peaks& other) { EACH(c, N) add(c, other.at[c]); }

  DEVICE double unit(int c) const {
    constexpr unsigned long long EXPONENT = 0x7ffull << 52;
    const double peak = at[c] < LEAST_UNIT ? LEAST_UNIT : at[c] > LARGEST_UNIT ? LARGEST_UNIT : at[c];
    return as<double>(as<unsigned long long>(peak) & EXPONENT);
  }
};

// Of a power of two, which takes no division.
DEVICE double inverse(double unit) { return as<double>((2046ull << 52) - as<unsigned long long>(unit)); }

struct Moments {
  double count, offset, deviations;  // in the unit: the mean less the pivot, and the sum of squares about the mean
  double unit;
};

// 1 / sqrt(var * unit * unit + epsilon), even where that product is out of range.
DEVICE double inverse_deviation(double var, double unit, double epsilon) {
  if (!SCALED) return rsqrt(var + epsilon);
  const double scaled_epsilon = epsilon * inverse(unit) * inverse(unit);
  const bool negligible = var == 0 || scaled_epsilon > var * 0x1p100;
  return rsqrt(negligible ? epsilon : var + scaled_epsilon) * (negligible ? 1 : inverse(unit));
}

// Where the statistics go: arrays of (samples, channels). None is wanted if `mean` is null.
struct Stats {
  Wide *mean, *var, *invstd, *running[2];  // the last by MEAN and VAR
  double momentum;
};

#define STATS_LIST Wide* batch_mean, Wide* batch_var, Wide* invstd, Wide* new_mean, Wide* new_var, double momentum
#define STATS Stats{batch_mean, batch_var, invstd, {new_mean, new_var}, momentum}

// From the moments of N channels to their maps, and to `stats`. The parameters' mean and var are the old running ones.
// `scaled` is where their scale and bias are, which differs from `channel` if that stands for a group.
template <int N>
DEVICE void conclude(const Sizes& p, const Parameters& given, Index sample, const Index (&channel)[N],
                     const Index (&scaled)[N], const double (&pivots)[N], const Moments (&moments)[N],
                     const Stats& stats, Map (&maps)[N]) {
  double batch[2][N], offsets[N], vars[N], invstd[N];
  EACH(c, N) {
    const double unit = SCALED ? moments[c].unit : 1;
    offsets[c] = moments[c].offset * unit, vars[c] = moments[c].deviations * (1 / moments[0].count);
    batch[MEAN][c] = pivots[c] + offsets[c], batch[VAR][c] = vars[c] * unit * unit;
    invstd[c] = inverse_deviation(vars[c], unit, given.epsilon);
  }
  if (stats.mean) {
    const Index at = sample * p.channels.value + channel[0];
    EACH(c, N) stats.mean[at + c] = batch[MEAN][c], stats.var[at + c] = batch[VAR][c], stats.invstd[at + c] = invstd[c];
    if (given.arrays[MEAN]) EACH(which, 2) {
      const Vector<double, N> old = given.read(Parameter(which), channel);
      EACH(c, N) stats.running[which][at + c] = stats.momentum * old.at[c] + (1 - stats.momentum) * batch[which][c];
    }
  }
  Vector<double, N> gains = given.read(SCALE, scaled);
  EACH(c, N) gains.at[c] *= vars[c] == 0 ? 0 : invstd[c];
  const Vector<double, N> biases = given.read(BIAS, scaled);
  EACH(c, N) maps[c] = Map::about(pivots[c], offsets[c], gains.at[c], biases.at[c]);
}
"""

AFFINE = (
    PARAMETERS
    + WALK
    + _HELD
    + r"""
// A thread loads its share of x, works out its channels' maps in float64 while the loads are on their way, and applies
// them. Its share must fit in HELD bursts.
KERNEL(LARGEST_TEAM) affine(const Sizes p, const T* x, const T* residual, T* y, PARAMETER_LIST) {
  const Walk walk(p, blockIdx.x);
  const Held held(p, walk, x);
  const Parameters given = PARAMETERS;
  const Index sample_start = walk.sample * p.channels.value;
  const Vector<double, OWN> gains = given.gains(walk.channel, sample_start);
  const Vector<double, OWN> means = given.read(MEAN, walk.channel, sample_start);
  const Vector<double, OWN> biases = given.read(BIAS, walk.channel, sample_start);
  Map maps[OWN];
  EACH(c, OWN) maps[c] = Map::about(means.at[c], 0, gains.at[c], biases.at[c]);
  held.apply(p, walk, maps, residual, y);
}
"""
)

_MEASURE = r"""
// One thread's moments of float16 or float32 data, in float32: most GPUs run float64 at 1/32 of its speed or less.
// The sums are about a centre that follows the mean from burst to burst, so their terms never cancel by much.
struct NarrowMoments {
  static constexpr Index MOST_STEPS = 128;  // of one thread; over more, the roundings could add up to the bound
  static constexpr float LEAST_DISTANCE = 0x1p-40f, LARGEST_SQUARES = 0x1p120f;

  float count = 0, centres[OWN], values[OWN] = {}, squares[OWN] = {};
  float farthest[OWN] = {};  // of the elements, each from the centre that it found

  DEVICE explicit NarrowMoments(const double (&pivots)[OWN]) { EACH(c, OWN) centres[c] = pivots[c]; }

  template <class Visit>
  static DEVICE void each_of(int c, const Sizes& p, const Burst& where, const Vector<T, VECTOR> (&burst)[BURST],
                             Visit visit) {
    EACH(b, BURST) EACH(j, VECTOR / OWN) if (where.mine[b] && where.has(p, b, c + j)) visit(float(burst[b].at[c + j]));
  }

  DEVICE void add(const Sizes& p, const Burst& where, const Vector<T, VECTOR> (&burst)[BURST]) {
    const float earlier = count;
    each_of(0, p, where, burst, [&](float) { ++count; });
    const float share = count ? 1 / count : 0;
    EACH(c, OWN) {
      float total = values[c];
      each_of(c, p, where, burst, [&](float v) {
        total += v - centres[c];
        farthest[c] = fmaxf(farthest[c], fabsf(v - centres[c]));
      });
      const float centre = ABOUT_ZERO ? 0 : centres[c] + total * share, moved = centre - centres[c];
      // The earlier elements' sums move to the new centre, and the burst's own are made about it.
      float more_values = -earlier * moved, more_squares = moved * (earlier * moved - 2 * values[c]);
      each_of(c, p, where, burst, [&](float v) {
        more_values += ABOUT_ZERO ? 0 : v - centre;
        more_squares += (v - centre) * (v - centre);
      });
      centres[c] = centre, values[c] += more_values, squares[c] += more_squares;
    }
  }

  // False after a NaN, an overflow, or an underflow that could matter. float16 has no value so small.
  DEVICE bool is_in_range() const {
    bool fits = true;
    EACH(c, OWN) {
      fits &= squares[c] <= LARGEST_SQUARES;
      if (sizeof(T) > 2) fits &= farthest[c] == 0 || farthest[c] >= LEAST_DISTANCE;
    }
    return fits;
  }

  DEVICE void move_to(const double (&pivots)[OWN], Sums<OWN>& sums) const {
    EACH(c, OWN) {
      const double distance = centres[c] - pivots[c], own = values[c];
      sums.values[c] = own + double(count) * distance;
      sums.squares[c] = squares[c] + distance * (own + sums.values[c]);
    }
  }
};

// float64 data has no wider type to absorb a pivot that is an outlier, so it is summed again about its mean. The first
// pass also finds the unit for the second. Its own keeps the plain sum of a team's share from overflowing.
constexpr int PASSES = SCALED ? 2 : 1;
constexpr double FIRST_UNIT = SCALED ? 0x1p24 : 1;

// The moments of a team's share. Each pass is a call of `add_share` or of `add_bursts`, and then one of `end_pass`.
// With ABOUT_ZERO, the mean counts as 0.
struct Measure {
  double pivots[OWN], units[OWN], centres[OWN] = {};
  Peaks<OWN> peaks = {};
  Sums<OWN> sums = {};
  Index count = 0;
  Moments moments[OWN];

  DEVICE Measure(const Sizes& p, const Walk& walk, const T* x) {
    EACH(c, OWN) {
      pivots[c] = ABOUT_ZERO ? 0 : pivot_of(p, x, walk.sample, walk.channel[c]), units[c] = FIRST_UNIT;
      peaks.add(c, pivots[c]);
    }
  }

  DEVICE double in_unit(int c, double value) const { return SCALED ? value * inverse(units[c]) : value; }

  DEVICE void add(const Sizes& p, int pass, const Burst& where, const Vector<T, VECTOR> (&values)[BURST]) {
    EACH(b, BURST) if (where.mine[b]) EACH(i, VECTOR) if (where.has(p, b, i)) {
      const int c = i % OWN;
      if (pass < PASSES - 1) peaks.add(c, Wide(values[b].at[i]));
      const double value = in_unit(c, Wide(values[b].at[i])) - in_unit(c, pivots[c]) - centres[c];
      count += c == 0, sums.values[c] += ABOUT_ZERO ? 0 : value, sums.squares[c] += value * value;
    }
  }

  // `each_burst(visit)` calls `visit(where, values)` on all the thread's share. It is called again if float32 fails.
  template <class EachBurst>
  DEVICE void add_bursts(const Sizes& p, int pass, EachBurst each_burst) {
    if constexpr (!SCALED) if (p.split_steps <= NarrowMoments::MOST_STEPS * p.members) {
      NarrowMoments narrow(pivots);
      each_burst([&](const Burst& where, const auto& values) { narrow.add(p, where, values); });
      if (narrow.is_in_range()) {
        narrow.move_to(pivots, sums), count = narrow.count;
        return;
      }
    }
    each_burst([&](const Burst& where, const auto& values) { add(p, pass, where, values); });
  }

  DEVICE void add_share(const Sizes& p, int pass, const Walk& walk, const T* x) {
    add_bursts(p, pass, [&](auto visit) {
      for (Index step = walk.first; step < walk.stop; step += BURST * p.members) {
        const Burst where(p, walk, step);
        Vector<T, VECTOR> values[BURST];
        load_all<RAGGED>(values, x, p.size, where.at, where.mine);
        visit(where, values);
      }
    });
  }

  DEVICE void end_pass(const Sizes& p, int pass) {
    sums.count = count;
    sums = merged_in_team(p, sums);
    const double share = 1 / (sums.count ? sums.count : 1);  // a last split may be empty
    EACH(c, OWN) {
      const double offset = sums.values[c] * share, deviations = sums.squares[c] - sums.values[c] * offset;
      moments[c] = {sums.count, centres[c] + offset, deviations < 0 ? 0 : deviations, units[c]};
    }
    if (!SCALED || pass == PASSES - 1) return;
    peaks = merged_in_team(p, peaks);
    EACH(c, OWN) units[c] = peaks.unit(c), centres[c] = in_unit(c, finite_or_zero(moments[c].offset)) * FIRST_UNIT;
    sums = {}, count = 0;
  }
};
"""

MEASURING = PARAMETERS + WALK + _MOMENTS + _MEASURE  # all that a kernel needs to find moments

STANDARDIZE = (
    MEASURING
    + _HELD
    + r"""
// A team loads whole channels into its registers, merges their moments, and applies the maps, so it reads x once. Each
// thread's share must fit in HELD bursts.
KERNEL(LARGEST_TEAM) standardize(const Sizes p, const T* x, const T* residual, T* y, STATS_LIST, PARAMETER_LIST) {
  const Walk walk(p, blockIdx.x);
  const Held held(p, walk, x);
  Measure measure(p, walk, x);
  EACH(pass, PASSES) {
    measure.add_bursts(p, pass, [&](auto visit) {
      EACH(h, HELD) visit(Held::burst(p, walk, h), held.values[h]);
    });
    measure.end_pass(p, pass);
  }
  Map maps[OWN];
  Stats stats = STATS;
  if (!walk.leader) stats.mean = nullptr;
  conclude(p, PARAMETERS, walk.sample, walk.channel, walk.channel, measure.pivots, measure.moments, stats, maps);
  if (!y) return;
  // The shuffle changes nothing, but it stops the compiler from keeping every address in a register as well.
  held.apply(p, HELD > 2 ? Walk(p, __shfl_xor_sync(ALL_LANES, blockIdx.x, 0)) : walk, maps, residual, y);
}
"""
)

PARTIAL_MOMENTS = (
    MEASURING
    + r"""
// A team leaves the moments of one split of its channels in `partial`, which is (samples, splits, columns). Blocks go
// from last to first, so that the cache holds what `affine` reads first.
KERNEL(LARGEST_TEAM) partial_moments(const Sizes p, const T* __restrict__ x, void* partial) {
  const Walk walk(p, gridDim.x - 1 - blockIdx.x);
  Measure measure(p, walk, x);
  EACH(pass, PASSES) {
    measure.add_share(p, pass, walk, x);
    measure.end_pass(p, pass);
  }
  if (walk.leader) EACH(c, OWN) static_cast<Moments*>(partial)[walk.partial_at(p) + c] = measure.moments[c];
}
"""
)

MERGE_MOMENTS = (
    PARAMETERS
    + _MOMENTS
    + r"""
DEVICE Index part_at(const Sizes& p, Index channel, Index step) {
  const Index beside = p.adjacent.peel(step);
  return (step * p.channels.value + channel) * p.adjacent.value + beside;
}

// From `partial`, which is (samples, steps / adjacent, channels, adjacent), to the statistics and the maps. A team has
// a channel, which may stand for a group. One pass over its parts finds the mean, and a second the squares about that.
KERNEL(LARGEST_TEAM) merge_moments(const Sizes p, const T* x, const void* partial, Wide* shifts, Wide* scales,
                                   Wide* biases, STATS_LIST, PARAMETER_LIST) {
  const Share share(p);
  Index sample = share.job;
  const Index channel = p.channels.peel(sample);
  const Moments* parts = static_cast<const Moments*>(partial) + sample * p.steps * p.channels.value;
  Moments moments = {0, 0, 0, 1};
  if (SCALED) {
    Peaks<1> units = {};
    for (Index step = share.first; step < share.stop; step += p.members)
      units.add(0, parts[part_at(p, channel, step)].unit);
    moments.unit = merged_in_team(p, units).unit(0);
  }
  EACH(pass, 2) {
    Sums<1> sums = {};
    for (Index step = share.first; step < share.stop; step += p.members) {
      Moments part = parts[part_at(p, channel, step)];
      const double ratio = SCALED ? part.unit * inverse(moments.unit) : 1;
      part.offset *= ratio, part.deviations *= ratio * ratio;
      const double distance = part.offset - moments.offset;
      sums.merge({part.count, {part.count * part.offset}, {part.deviations + part.count * distance * distance}});
    }
    sums = merged_in_team(p, sums);
    moments = {sums.count, sums.values[0] / sums.count, sums.squares[0], moments.unit};
  }
  if (!share.working) return;
  const double pivot = pivot_of(p, x, sample, channel);
  for (Index c = share.first; c < p.group; c += p.members) {
    Map map[1];
    Stats stats = STATS;
    if (c) stats.mean = nullptr;
    conclude(p, PARAMETERS, sample, {channel}, {channel * p.group + c}, {pivot}, {moments}, stats, map);
    const Index at = share.job * p.group + c;
    shifts[at] = map->shift, scales[at] = map->scale, biases[at] = map->bias;
  }
}
"""
)

FOLD_NORM = (
    PARAMETERS
    + r"""
// A thread folds one channel's norm into a scale and a bias, in float64.
KERNEL(THREADS) fold_norm(const Sizes p, Wide* scales, Wide* biases, PARAMETER_LIST) {
  const Index channel = thread_number();
  if (channel >= p.channels) return;
  const Parameters given = PARAMETERS;
  const double gain = *given.gains({channel}).at;
  scales[channel] = gain, biases[channel] = *given.read(BIAS, {channel}).at - gain * *given.read(MEAN, {channel}).at;
}
"""
)
