"""CUDA source of the transforms of Winograd's F(4x4, 3x3), on the points 0, ±1/√2, ±√2 and infinity.

A Winograd tile is 4x4 outputs, which read a 6x6 patch of x. Each patch and each 3x3 kernel is transformed into 36
points, where convolution is plain multiplication, and the products are transformed back. Transformed, x is
(Winograd tiles, 36, in_channels), the weight is (36, out_channels, in_channels), and their product is
(Winograd tiles, 36, out_channels). The convolution must be float32, with two axes, one group and no stride or dilation.
"""

from ..epilogue import EPILOGUE
from .padding import PADDING

BOTH_AXES = r"""
constexpr int TAPS = 3, SIDE = 4, PATCH = 6;
constexpr double NEAR = 0.70710678118654752, FAR = 1.4142135623730950;

// Applies `Line` along both axes.
template <class Line, class Number, int FROM, int TO>
DEVICE void transform(const Number (&source)[FROM][FROM], Number (&target)[TO][TO]) {
  Number across[FROM][TO];
  EACH(i, FROM) Line::apply(source[i], across[i]);
  EACH(j, TO) {
    Number column[FROM], result[TO];
    EACH(i, FROM) column[i] = across[i][j];
    Line::apply(column, result);
    EACH(i, TO) target[i][j] = result[i];
  }
}
"""

WINOGRAD_TILE = (
    PADDING
    + r"""
// A thread has one channel of one Winograd tile. LANES neighbouring threads have neighbouring channels: a whole warp
// where channels are last, and otherwise one sector's worth, so that a warp also spans neighbours in a row.
struct WinogradTile {
  Index number, channel, sample, top, left;
  bool real;  // threads past an edge repeat the last channel or Winograd tile

  DEVICE WinogradTile(const Sizes& p, Index channels, Index warp = thread_number() / WARP) {
    channel = p.strips.peel(warp) * LANES + threadIdx.x % LANES;
    number = warp * (WARP / LANES) + threadIdx.x % WARP / LANES;
    real = (channel < channels) & (number < p.winograd_tiles);
    channel = lesser(channel, channels - 1), number = lesser(number, p.winograd_tiles - 1);
    locate(p, number);
  }

  DEVICE void locate(const Sizes& p, Index number_in_batch) {
    sample = number_in_batch, left = p.across.peel(sample) * SIDE, top = p.down.peel(sample) * SIDE;
  }

  DEVICE void write_points(const T (&points)[PATCH][PATCH], T* transformed, Index channels) const {
    EACH(i, PATCH) EACH(j, PATCH) transformed[((number * PATCH + i) * PATCH + j) * channels + channel] = points[i][j];
  }

  DEVICE void read_patch(const Sizes& p, const T* x, Index input, T (&patch)[PATCH][PATCH]) const {
    const Index origin = sample * p.x.sample + input * p.x.channel;
    EACH(i, PATCH) EACH(j, PATCH) {
      const Index h = top + i - p.h.before, w = left + j - p.w.before;
      const Index at = origin + h * p.h.step + w * p.w.step + detour(p.h, h) + detour(p.w, w);
      patch[i][j] = *load_or<1>(x, at, has_element(p.h, h) & has_element(p.w, w), T{}).at;
    }
  }
};
"""
)

TRANSFORM_WEIGHT = (
    BOTH_AXES
    + r"""
struct Line {
  static DEVICE void apply(const double (&g)[TAPS], double (&u)[PATCH]) {
    const double near = g[0] + g[2] / 2, far = g[0] + g[2] * 2;
    u[0] = g[0], u[5] = g[2];
    u[1] = (near + NEAR * g[1]) * (-2.0 / 3), u[2] = (near - NEAR * g[1]) * (-2.0 / 3);
    u[3] = (far + FAR * g[1]) * (1.0 / 6), u[4] = (far - FAR * g[1]) * (1.0 / 6);
  }
};

// A thread transforms one 3x3 kernel, in float64 so that each point is rounded once.
KERNEL(THREADS) winograd_weight(const Sizes p, const T* __restrict__ weight, T* __restrict__ transformed,
                                const int* skip) {
  const Index kernel = thread_number();
  if (kernel >= p.kernels || is_set(skip)) return;
  double weights[TAPS][TAPS], points[PATCH][PATCH];
  EACH(i, TAPS) EACH(j, TAPS) weights[i][j] = weight[(kernel * TAPS + i) * TAPS + j];
  transform<Line>(weights, points);
  EACH(i, PATCH) EACH(j, PATCH) transformed[(i * PATCH + j) * p.kernels + kernel] = points[i][j];
}
"""
)

INPUT_LINE = r"""
struct Line {
  static DEVICE void apply(const T (&d)[PATCH], T (&v)[PATCH]) {
    const T near_even = d[4] - 2 * d[2], near_odd = d[3] - 2 * d[1];
    const T far_even = d[4] - T(0.5) * d[2], far_odd = d[3] - T(0.5) * d[1];
    v[0] = d[0] - T(2.5) * d[2] + d[4], v[5] = d[1] - T(2.5) * d[3] + d[5];
    v[1] = near_even + T(NEAR) * near_odd, v[2] = near_even - T(NEAR) * near_odd;
    v[3] = far_even + T(FAR) * far_odd, v[4] = far_even - T(FAR) * far_odd;
  }
};
"""

TRANSFORM_INPUT = (
    BOTH_AXES
    + WINOGRAD_TILE
    + INPUT_LINE
    + r"""
// A thread transforms one channel of one patch.
KERNEL(THREADS) winograd_input(const Sizes p, const T* __restrict__ x, T* __restrict__ transformed, const int* skip) {
  if (is_set(skip)) return;
  const WinogradTile place(p, p.inputs);
  if (!place.real) return;
  T patch[PATCH][PATCH], points[PATCH][PATCH];
  place.read_patch(p, x, place.channel, patch);
  transform<Line>(patch, points);
  place.write_points(points, transformed, p.inputs);
}
"""
)

TRANSFORM_OUTPUT = (
    EPILOGUE
    + BOTH_AXES
    + WINOGRAD_TILE
    + r"""
constexpr float MOST_CANCELLATION = 128;  // random data has about 5
constexpr float MOST_NOISE = 13;          // random data has about 4; errors reach 5e-7 of the noise
constexpr unsigned WARPS_COMPARED = 16;   // enough that their results are not all small by chance
constexpr Index CHAIN_INPUTS = 32;  // direct sums restart this often, so that roundings do not pile up

struct Line {
  static DEVICE void apply(const T (&m)[PATCH], T (&y)[SIDE]) {
    const T near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
    y[0] = m[0] + near_even + far_even;
    y[1] = T(NEAR) * near_odd + T(FAR) * far_odd;
    y[2] = T(0.5) * near_even + 2 * far_even;
    y[3] = T(NEAR / 2) * near_odd + T(FAR * 2) * far_odd + m[5];
  }
};

// Line with its coefficients squared.
struct SquaredLine {
  static DEVICE void apply(const T (&m)[PATCH], T (&y)[SIDE]) {
    const T near = m[1] + m[2], far = m[3] + m[4];
    y[0] = m[0] + near + far, y[1] = near / 2 + 2 * far, y[2] = near / 4 + 4 * far, y[3] = near / 8 + 8 * far + m[5];
  }
};

// Over `lanes` neighbouring threads.
DEVICE T largest_of(T value, unsigned lanes) {
  for (unsigned distance = 1; distance < lanes; distance *= 2)
    value = larger(value, as<T>(__shfl_xor_sync(ALL_LANES, as<unsigned>(value), distance)));
  return value;
}

// A Winograd tile's sums, and what tells whether they can stand. The whole warp must make one.
struct Sums {
  T at[SIDE][SIDE];
  bool even;  // whether each pixel, in some channel of these LANES, is near the largest product
  T noise;    // the Euclidean norm of a sum's terms, at the pixel where that is largest
  T largest;  // of the results in the warp's even Winograd tiles

  DEVICE Sums(const Sizes& p, const WinogradTile& place, const T* transformed, const T* scales, const T* biases) {
    T products[PATCH][PATCH], squares[PATCH][PATCH], noises[SIDE][SIDE], peak = 0;
    EACH(i, PATCH) EACH(j, PATCH)
      products[i][j] = transformed[((place.number * PATCH + i) * PATCH + j) * p.outputs.value + place.channel];
    const T scale = scales ? scales[place.channel] : 1, bias = biases ? biases[place.channel] : 0;
    transform<Line>(products, at);
    EACH(i, PATCH) EACH(j, PATCH) peak = larger(peak, T(fabs(products[i][j] * scale)));
    peak = largest_of(peak, LANES);
    const T to_peaks = peak == 0 ? 0 : scale / peak;  // so that squares stay in range
    EACH(i, PATCH) EACH(j, PATCH) squares[i][j] = (products[i][j] * to_peaks) * (products[i][j] * to_peaks);
    transform<SquaredLine>(squares, noises);

    unsigned near_peak = 0;  // a bit for each pixel
    noise = largest = 0;
    EACH(i, SIDE) EACH(j, SIDE) {
      const bool absent = (place.top + i >= p.h.out.value) | (place.left + j >= p.w.out.value);
      const T size = T(fabs(at[i][j] * scale)) + T(fabs(bias));
      near_peak |= (absent | (size * MOST_CANCELLATION > peak)) << (i * SIDE + j);
      if (!absent) largest = larger(largest, size), noise = larger(noise, noises[i][j]);
    }
    for (unsigned distance = 1; distance < LANES; distance *= 2)
      near_peak |= __shfl_xor_sync(ALL_LANES, near_peak, distance);
    even = peak == 0 || near_peak == (1u << SIDE * SIDE) - 1;
    noise = even ? sqrtf(noise) * peak : 0, largest = largest_of(even ? largest : 0, WARP);
  }
};

// A NaN or a large value spreads over all of a Winograd tile's products, and must cancel again in the outputs that it
// does not reach. Mostly that makes it uneven. But where it meets only tiny taps, as it may at a border, it just adds
// noise, and no result is large enough to excuse that. Results that are small by chance borrow from other warps'.
DEVICE bool trustworthy(const Sizes& p, const Sums& sums, const T* transformed, const T* scale, const T* bias) {
  const T most_noise = largest_of(sums.noise, WARP);
  T largest = sums.largest;
  _Pragma("unroll 1") for (unsigned other = 1; other < WARPS_COMPARED && most_noise > largest * MOST_NOISE; ++other) {
    const WinogradTile place(p, p.outputs.value, thread_number() / WARP ^ other);
    largest = larger(largest, Sums(p, place, transformed, scale, bias).largest);
  }
  return sums.even && most_noise <= largest * MOST_NOISE;  // one channel's products can be small by chance
}

DEVICE void sum_directly(const Sizes& p, const WinogradTile& place, const T* x, const T* weight,
                         T (&sums)[SIDE][SIDE]) {
  EACH(i, SIDE) EACH(j, SIDE) sums[i][j] = 0;
  _Pragma("unroll 1") for (Index first = 0; first < p.inputs; first += CHAIN_INPUTS) {
    T chain[SIDE][SIDE] = {};
    _Pragma("unroll 1") for (Index input = first; input < lesser(first + CHAIN_INPUTS, p.inputs); ++input) {
      const T* weights = weight + (place.channel * p.inputs + input) * (TAPS * TAPS);
      T patch[PATCH][PATCH];
      place.read_patch(p, x, input, patch);
      EACH(i, SIDE) EACH(j, SIDE) {
        T sum = 0;
        EACH(tap, TAPS * TAPS) sum += patch[i + tap / TAPS][j + tap % TAPS] * weights[tap];
        chain[i][j] += sum;
      }
    }
    EACH(i, SIDE) EACH(j, SIDE) sums[i][j] += chain[i][j];
  }
}

// A thread transforms one channel's products back to a Winograd tile. If they cannot be trusted, it sums that directly
// from x and the plain weight instead. Then it applies the epilogue.
KERNEL(THREADS) winograd_output(const Sizes p, const T* __restrict__ transformed, const T* __restrict__ x,
                                const T* __restrict__ weight, EPILOGUE_LIST, const int* skip) {
  if (is_set(skip)) return;
  const WinogradTile place(p, p.outputs.value);
  Sums sums(p, place, transformed, scale, bias);
  if (!trustworthy(p, sums, transformed, scale, bias)) sum_directly(p, place, x, weight, sums.at);

  constexpr int COUNT = SIDE * SIDE / Y_VECTOR;
  Vector<T, Y_VECTOR> vectors[COUNT];
  Index at[COUNT], channels[COUNT];
  bool inside[COUNT];
  EACH(v, COUNT) {
    const int i = v * Y_VECTOR / SIDE, j = v * Y_VECTOR % SIDE;
    const Index h = place.top + i, w = place.left + j;
    EACH(k, Y_VECTOR) vectors[v].at[k] = sums.at[i][j + k];
    channels[v] = place.channel, inside[v] = place.real & (h < p.h.out.value) & (w < p.w.out.value);
    at[v] = place.sample * p.y.sample + (h * p.w.out.value + w) * p.y.pixel + place.channel * p.y.channel;
  }
  EPILOGUE.write(vectors, at, channels, inside);
}
"""
)
