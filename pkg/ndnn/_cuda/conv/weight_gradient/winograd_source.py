"""CUDA source of Winograd's transforms for the weight's gradient: the convolution's own algorithm, transposed.

A patch of x becomes 36 points as in the convolution, and a Winograd tile of dy by the transpose of the outputs'
transform. Their products are summed over the Winograd tiles, and become 3x3 taps by the transpose of the weight's.
"""

from ..winograd_source import BOTH_AXES, INPUT_LINE, WINOGRAD_TILE

_IN_ROUNDS = r"""
// A thread transforms one channel of one Winograd tile of the round that starts at `first`. Past the batch is zeros.
KERNEL(THREADS) NAME(const Sizes p, const T* __restrict__ source, T* __restrict__ transformed, long long first) {
  WinogradTile place(p, p.channels);
  if (!place.real) return;
  place.locate(p, Index(first) + place.number);
  T values[VALUES][VALUES] = {}, points[PATCH][PATCH];
  if (place.sample < p.batch) read(p, place, source, values);
  transform<Line>(values, points);
  place.write_points(points, transformed, p.channels);
}
"""

TRANSFORM_X = (
    BOTH_AXES
    + WINOGRAD_TILE
    + INPUT_LINE
    + r"""
#define NAME winograd_x
constexpr int VALUES = PATCH;

DEVICE void read(const Sizes& p, const WinogradTile& place, const T* x, T (&patch)[PATCH][PATCH]) {
  place.read_patch(p, x, place.channel, patch);
}
"""
    + _IN_ROUNDS
)

TRANSFORM_DY = (
    BOTH_AXES
    + WINOGRAD_TILE
    + r"""
#define NAME winograd_dy
constexpr int VALUES = SIDE;

struct Line {
  static DEVICE void apply(const T (&y)[SIDE], T (&m)[PATCH]) {
    const T near_even = y[0] + y[2] / 2, near_odd = y[1] + y[3] / 2;
    const T far_even = y[0] + 2 * y[2], far_odd = y[1] + 2 * y[3];
    m[0] = y[0], m[5] = y[3];
    m[1] = near_even + T(NEAR) * near_odd, m[2] = near_even - T(NEAR) * near_odd;
    m[3] = far_even + T(FAR) * far_odd, m[4] = far_even - T(FAR) * far_odd;
  }
};

DEVICE void read(const Sizes& p, const WinogradTile& place, const T* dy, T (&values)[SIDE][SIDE]) {
  const Index origin = place.sample * p.y.sample + place.channel * p.y.channel;
  EACH(i, SIDE) EACH(j, SIDE) {
    const Index h = place.top + i, w = place.left + j, at = origin + (h * p.w.out.value + w) * p.y.pixel;
    values[i][j] = *load_or<1>(dy, at, (h < p.h.out.value) & (w < p.w.out.value), T{}).at;
  }
}
"""
    + _IN_ROUNDS
)

_PEAKS = r"""
// The largest magnitudes among the terms of the last transform, and among its results. NaN stays.
struct Peaks {
  float term, result;

  static DEVICE Peaks none() { return {}; }
  DEVICE void merge(const Peaks& other) { term = larger(term, other.term), result = larger(result, other.result); }
};
"""

TRANSFORM_SUMS = (
    BOTH_AXES
    + _PEAKS
    + r"""
struct Line {
  static DEVICE void apply(const double (&u)[PATCH], double (&g)[TAPS]) {
    const double near = (u[1] + u[2]) * (-2.0 / 3), far = (u[3] + u[4]) * (1.0 / 6);
    g[0] = u[0] + near + far, g[2] = near / 2 + far * 2 + u[5];
    g[1] = (u[1] - u[2]) * (NEAR * -2 / 3) + (u[3] - u[4]) * (FAR / 6);
  }

  static DEVICE constexpr float largest_factor(int point) { return point % 5 == 0 ? 1 : point < 3 ? 2.f / 3 : 1.f / 3; }
};

// A step adds up the splits of one 3x3 kernel's points and transforms them, in float64. `partial` is
// (splits, 36, outputs, columns). Each team leaves its peaks.
KERNEL(LARGEST_TEAM) winograd_taps(const Sizes p, const T* __restrict__ partial, T* __restrict__ dweight, T* peaks) {
  const Share share(p);
  Peaks own = {};
  _Pragma("unroll 1") for (Index kernel = share.first; kernel < share.stop; kernel += p.members) {
    Index output = kernel;
    const Index input = p.inputs.peel(output);
    double points[PATCH][PATCH] = {}, taps[TAPS][TAPS];
    _Pragma("unroll 1") for (Index split = 0; split < p.sums; ++split) EACH(i, PATCH) EACH(j, PATCH)
      points[i][j] += partial[((split * PATCH + i) * PATCH + j) * p.point_stride + output * p.columns + input];
    transform<Line>(points, taps);
    EACH(i, PATCH) EACH(j, PATCH)
      own.merge({T(fabs(points[i][j])) * Line::largest_factor(i) * Line::largest_factor(j)});
    EACH(i, TAPS) EACH(j, TAPS) {
      dweight[(kernel * TAPS + i) * TAPS + j] = T(taps[i][j]);
      own.merge({0, T(fabs(taps[i][j]))});
    }
  }
  own = merged_in_team(p, own);
  if (share.leader) store(peaks + 2 * share.split, as<Vector<T, 2>>(own));
}
"""
)

JUDGE_TAPS = (
    _PEAKS
    + r"""
constexpr float MOST_CANCELLATION = 4;  // random data has about 2, and flat data 0.5

// A large value that meets only zeros spreads over a Winograd tile's products, and must cancel in the last transform,
// which leaves its roundings behind. One team sets the flag if nothing of the kind has happened, and all is finite.
KERNEL(LARGEST_TEAM) judge_taps(const Sizes p, const T* peaks, int* unspoilt) {
  const Share share(p);
  Peaks all = {};
  for (Index step = share.first; step < share.stop; step += p.members) all.merge(as<Peaks>(load<2>(peaks + 2 * step)));
  all = merged_in_team(p, all);
  if (share.leader) *unspoilt = all.term / MOST_CANCELLATION <= all.result && all.result < infinity();
}
"""
)
