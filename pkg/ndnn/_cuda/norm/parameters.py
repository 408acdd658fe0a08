"""How a norm's kernels read parameters of any float type, and the map that those give each channel."""

from __future__ import annotations

from ..._core.types import Array

_PER_SAMPLE = 1  # as in the source below

PARAMETERS = r"""
enum Parameter { MEAN, VAR, SCALE, BIAS };

// Per-channel arrays of any float type. `formats` has a hexadecimal digit for each: its element's bytes, or 0 if it is
// absent, plus PER_SAMPLE if it is (samples, channels).
constexpr int PER_SAMPLE = 1;

struct Parameters {
  const void* arrays[4];
  long long formats;
  double epsilon;

  // Each branch covers all N channels: with branches for each channel, NVRTC takes a minute.
  template <int N>
  DEVICE Vector<double, N> read(Parameter which, const Index (&channel)[N], Index sample_start = 0) const {
    const int format = formats >> 4 * (BIAS - which) & 15, bytes = format & ~PER_SAMPLE;
    const Index skipped = format & PER_SAMPLE ? sample_start : 0;
    Vector<double, N> values;
    if (bytes == 2) EACH(c, N) values.at[c] = static_cast<const Half*>(arrays[which])[skipped + channel[c]];
    else if (bytes == 4) EACH(c, N) values.at[c] = static_cast<const float*>(arrays[which])[skipped + channel[c]];
    else if (bytes == 8) EACH(c, N) values.at[c] = static_cast<const double*>(arrays[which])[skipped + channel[c]];
    else EACH(c, N) values.at[c] = which == SCALE;
    return values;
  }

  // The scale, over the deviation if there is one.
  template <int N>
  DEVICE Vector<double, N> gains(const Index (&channel)[N], Index sample_start = 0) const {
    Vector<double, N> scales = read(SCALE, channel, sample_start), vars = read(VAR, channel, sample_start);
    if (arrays[VAR]) EACH(c, N) scales.at[c] *= rsqrt(vars.at[c] + epsilon);
    return scales;
  }
};

#define PARAMETER_LIST \
  const void* mean, const void* var, const void* scale, const void* bias, long long formats, double epsilon
#define PARAMETERS Parameters{{mean, var, scale, bias}, formats, epsilon}

DEVICE double finite_or_zero(double value) { return fabs(value) <= LARGEST_DOUBLE ? value : 0; }

// (x - shift) * scale + bias
struct Map {
  Wide shift, scale, bias;

  // For a mean of pivot + offset. What rounding takes off it moves into the bias.
  static DEVICE Map about(double pivot, double offset, double scale, double bias) {
    const Wide shift = Wide(pivot + offset);
    return {shift, Wide(scale), Wide(bias - finite_or_zero((pivot - shift + offset) * scale))};
  }
};
"""


def parameter_formats(
    channels: int, mean: Array | None, var: Array | None, scale: Array | None, bias: Array | None
) -> int:
    """A hexadecimal digit for each, as the kernels' Parameters reads them."""
    formats = 0
    for array in mean, var, scale, bias:
        formats <<= 4
        if array is not None:
            formats |= array.itemsize | (_PER_SAMPLE if array.size > channels else 0)
    return formats
