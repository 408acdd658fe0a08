"""CUDA source of the norms' gradient: three sums for each channel, the terms that they give, and the map to dx.

`dz` is `dy` behind ReLU's mask. `xhat` is `(x - shift) * gain`: x normalised about its mean as rounded to Wide. What
that rounding leaves, the offset, comes out in float64 once the sums are known. With RECTIFIES, it is PReLU's
gradient: `xhat` is x itself, and the scale acts only where that is not positive.
"""

from .parameters import PARAMETERS
from .walk import WALK

_CHANNELS = (
    PARAMETERS
    + r"""
struct ChannelSums {
  double xhat, dz, product;
};

template <int N>
struct GradientSums {
  ChannelSums at[N];

  static DEVICE GradientSums none() { return {}; }
  DEVICE void add(int c, const ChannelSums& more, double weight = 1) {
    at[c].xhat += more.xhat, at[c].dz += more.dz * weight, at[c].product += more.product * weight;
  }
  DEVICE void merge(const GradientSums& other) { EACH(c, N) add(c, other.at[c]); }
};

// dx = dz * factor + xhat * slope + constant
struct Terms {
  Wide shift, gain, factor, slope, constant;
};

// With `invstd`, the moments are x's own, and each group of each sample has an entry. Otherwise they are stored ones.
template <int N>
struct KnownMoments {
  Vector<double, N> means, gains;

  DEVICE KnownMoments(const Sizes& p, const Parameters& given, const Wide* invstd, Index sample,
                      const Index (&channel)[N]) {
    Index at[N];
    EACH(c, N) at[c] = invstd ? p.group.quotient(sample * p.channels.value + channel[c]) : channel[c];
    means = given.read(MEAN, at), gains = given.read(VAR, at);
    if (invstd) EACH(c, N) gains.at[c] = invstd[at[c]] > LARGEST_DOUBLE ? 0 : invstd[at[c]];
    else EACH(c, N) gains.at[c] = given.arrays[VAR] ? rsqrt(gains.at[c] + given.epsilon) : 1;
  }
};
"""
)

_MASK = r"""
// A burst of dy, with zeros where ReLU's result, if there is one, is 0.
DEVICE void load_dz(const Sizes& p, const Burst& where, const T* dy, const T* y, Vector<T, VECTOR> (&dz)[BURST]) {
  Vector<T, VECTOR> results[BURST];
  load_all<RAGGED>(dz, dy, p.size, where.at, where.mine);
  load_all<RAGGED>(results, y, p.size, where.at, where.mine);
  if (y) EACH(b, BURST) EACH(i, VECTOR) if (Wide(results[b].at[i]) <= 0) dz[b].at[i] = T{};
}
"""

PARTIAL_SUMS = (
    _CHANNELS
    + WALK
    + _MASK
    + r"""
// A team leaves the sums of one split of its channels in `partial`, which is (samples, splits, columns). A burst is
// summed in Wide, and bursts in float64. x may be null. Blocks go from last to first, as in `partial_moments`.
KERNEL(LARGEST_TEAM) partial_sums(const Sizes p, const T* dy, const T* x, const T* y, void* partial,
                                  const Wide* invstd, PARAMETER_LIST) {
  const Walk walk(p, gridDim.x - 1 - blockIdx.x);
  const KnownMoments<OWN> moments(p, PARAMETERS, invstd, walk.sample, walk.channel);
  GradientSums<OWN> sums = {};
  for (Index step = walk.first; step < walk.stop; step += BURST * p.members) {
    const Burst where(p, walk, step);
    Vector<T, VECTOR> values[BURST], dz[BURST];
    load_all<RAGGED>(values, x, p.size, where.at, where.mine);
    load_dz(p, where, dy, y, dz);
    EACH(c, OWN) {
      Wide xhats = 0, dzs = 0, products = 0;
      EACH(b, BURST) EACH(j, VECTOR / OWN) if (where.mine[b] && where.has(p, b, c + j)) {
        const Wide xhat = (Wide(values[b].at[c + j]) - Wide(moments.means.at[c])) * Wide(moments.gains.at[c]);
        if (RECTIFIES && xhat > 0) continue;
        xhats += xhat, dzs += Wide(dz[b].at[c + j]), products += Wide(dz[b].at[c + j]) * xhat;
      }
      sums.add(c, {xhats, dzs, products});
    }
  }
  sums = merged_in_team(p, sums);
  if (walk.leader) EACH(c, OWN) static_cast<ChannelSums*>(partial)[walk.partial_at(p) + c] = sums.at[c];
}
"""
)

_CONCLUDE = r"""
// From the sums of one channel, and those of its group weighted by the scales, to its gradients and its terms.
DEVICE void conclude(const Sizes& p, const Parameters& given, const Wide* invstd, Index sample, Index channel,
                     const ChannelSums& own, const ChannelSums& group, Wide* dscale, Wide* dbias, void* terms) {
  const KnownMoments<1> moments(p, given, invstd, sample, {channel});
  const double mean = *moments.means.at, gain = *moments.gains.at, share = 1.0 / p.group_elements;
  const double offset = invstd ? group.xhat * share : finite_or_zero((mean - Wide(mean)) * gain);
  const Index sample_start = sample * p.channels.value, at = sample_start + channel;
  if (dscale) dscale[at] = own.product - offset * own.dz;
  if (dbias) dbias[at] = own.dz;
  if (!terms) return;
  const double factor = gain * *given.read(SCALE, {channel}, sample_start).at;
  const double slope = -gain * share * (group.product - offset * group.dz);
  const double constant = -gain * share * group.dz - slope * offset;
  static_cast<Terms*>(terms)[at] = {Wide(mean), Wide(gain), Wide(factor), Wide(slope), Wide(constant)};
}
"""

MERGE_SUMS = (
    _CHANNELS
    + _CONCLUDE
    + r"""
// A team adds up one channel's parts in `partial`, which is (samples, steps, channels). A channel that is a group by
// itself is then concluded. Otherwise its sums go to `totals`, for `group_sums`.
KERNEL(LARGEST_TEAM) merge_sums(const Sizes p, const void* partial, void* totals, Wide* dscale, Wide* dbias,
                                void* terms, const Wide* invstd, PARAMETER_LIST) {
  const Share share(p);
  Index sample = share.job;
  const Index channel = p.channels.peel(sample);
  const ChannelSums* parts = static_cast<const ChannelSums*>(partial) + sample * p.steps * p.channels.value + channel;
  GradientSums<1> sums = {}, weighted = {};
  if (partial) for (Index step = share.first; step < share.stop; step += p.members)
    sums.add(0, parts[step * p.channels.value]);
  sums = merged_in_team(p, sums);
  if (!share.leader) return;
  if (totals) {
    static_cast<ChannelSums*>(totals)[share.job] = *sums.at;
    return;
  }
  const Parameters given = PARAMETERS;
  weighted.add(0, *sums.at, *given.read(SCALE, {channel}).at);
  conclude(p, given, invstd, sample, channel, *sums.at, *weighted.at, dscale, dbias, terms);
}
"""
)

GROUP_SUMS = (
    _CHANNELS
    + _CONCLUDE
    + r"""
// A team has one group of one sample, and its members take turns at the channels. `totals` is (samples, channels).
KERNEL(LARGEST_TEAM) group_sums(const Sizes p, const void* totals, Wide* dscale, Wide* dbias, void* terms,
                                const Wide* invstd, PARAMETER_LIST) {
  const Share share(p);
  const Parameters given = PARAMETERS;
  Index sample = share.job * p.group.value;
  const ChannelSums* own = static_cast<const ChannelSums*>(totals) + sample;
  const Index first = p.channels.peel(sample);
  GradientSums<1> group = {};
  for (Index c = share.first; c < share.stop; c += p.members) group.add(0, own[c], *given.read(SCALE, {first + c}).at);
  group = merged_in_team(p, group);
  for (Index c = share.first; c < share.stop; c += p.members)
    conclude(p, given, invstd, sample, first + c, own[c], *group.at, dscale, dbias, terms);
}
"""
)

INPUT_GRADIENT = (
    _CHANNELS
    + WALK
    + _MASK
    + r"""
// A thread applies its channels' terms to a few bursts. Without x, dx is dz times the factor. dx and dresidual may be
// null, or the very memory of dy or y. Each sample has its own `terms` if `terms_step` is not 0.
KERNEL(LARGEST_TEAM) input_gradient(const Sizes p, const T* dy, const T* x, const T* y, const void* terms, T* dx,
                                    T* dresidual) {
  const Walk walk(p, blockIdx.x);
  Terms own[OWN];
  EACH(c, OWN) own[c] = static_cast<const Terms*>(terms)[walk.sample * p.terms_step + walk.channel[c]];
  for (Index step = walk.first; step < walk.stop; step += BURST * p.members) {
    const Burst where(p, walk, step);
    Vector<T, VECTOR> values[BURST], dz[BURST];
    load_all<RAGGED>(values, x, p.size, where.at, where.mine);
    load_dz(p, where, dy, y, dz);
    EACH(b, BURST) if (where.mine[b]) {
      Vector<T, VECTOR> result;
      EACH(i, VECTOR) {
        const Terms& t = own[i % OWN];
        const Wide value = values[b].at[i], factor = RECTIFIES && value > 0 ? 1 : t.factor;
        const Wide through_moments = x && !RECTIFIES ? (value - t.shift) * t.gain * t.slope + t.constant : 0;
        result.at[i] = T(Wide(dz[b].at[i]) * factor + through_moments);
      }
      if (dx) where.write(p, b, dx, result);
      if (dresidual) where.write(p, b, dresidual, dz[b]);
    }
  }
}
"""
)
