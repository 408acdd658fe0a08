"""What pooling, gathers and convolution share about windows."""

from __future__ import annotations

from .._core.geometry import ceil_div
from .._core.problems import Axes, Axis
from .runtime.launch import Divisor, Sizes

WINDOWS = r"""
// One output's window along one axis: `taps` elements of x from `start`, and what an average divides by.
struct Window {
  Index start = 0, taps = 1, divisor = 1;

  Window() = default;

  template <class Axis>
  DEVICE Window(const Axis& axis, Index output, bool adaptive) {
    if (adaptive) {
      start = axis.out.quotient(output * axis.size);
      divisor = taps = axis.out.quotient((output + 1) * axis.size + axis.out.value - 1) - start;
      return;
    }
    const Index origin = output * axis.stride;  // counted from the start of the padding
    const auto taps_below = [&](Index end) {
      return end <= origin ? 0 : lesser(axis.dilation.quotient(end - origin - 1) + 1, axis.kernel);
    };
    const Index skipped = taps_below(axis.before);
    start = origin + skipped * axis.dilation.value - axis.before;
    taps = taps_below(axis.before + axis.size) - skipped;
    divisor = axis.counted_end ? taps_below(axis.counted_end) : taps;
  }
};
"""


def most_taps(axis: Axis) -> int:
    """The most elements of x in a window."""
    return min(axis.kernel, ceil_div(axis.size, axis.dilation))


def window_sizes(axis: Axis, exclusive: bool) -> Sizes:
    """What a kernel's `Window` reads."""
    return {
        "size": axis.size,
        "out": Divisor(axis.out),
        "kernel": axis.kernel,
        "stride": axis.stride,
        "dilation": Divisor(axis.dilation),
        "before": axis.before,
        "counted_end": 0 if exclusive else axis.padded_size,
    }


def farthest(axes: Axes) -> int:
    """A bound on any coordinate of a tap, counted from the start of the padding."""
    return max(abs(axis.before) + axis.size + abs(axis.after) + axis.out * axis.stride + axis.span for axis in axes)


def upright(axes: Axes) -> Axes:
    """A lone axis as the height, along which threads reuse what they load. The memory is the same."""
    depth, height, width = axes
    return (depth, width, height) if height == Axis() else axes
