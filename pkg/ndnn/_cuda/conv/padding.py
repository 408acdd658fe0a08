"""Padding that repeats x: where a kernel finds such an element, and the adjoint, which adds the repeats together.

Edge padding clamps a coordinate. The other modes are periodic: a period is x, and then perhaps its mirror image.
"""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div, padding_period
from ..._core.problems import Axis, FoldPaddingProblem, PaddingMode
from ..axes import farthest
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Sizes, flat_launch, vector_for

PADDING = r"""
// A kernel works out a tap's address as if x had no ends. It reads there, plus each axis's detour, if every axis has an
// element for it, and otherwise takes zero. Unless REPEATS, there is no detour.
template <class Axis>
DEVICE bool has_element(const Axis& axis, Index coordinate) { return REPEATS || coordinate < axis.size; }

template <class Axis>
DEVICE Index detour(const Axis& axis, Index coordinate) {
#if REPEATS
  if (coordinate >= axis.size) {
    Index shifted = coordinate + axis.lead;
    const Index nearest = shifted < axis.lead ? 0 : axis.size - 1, phase = axis.period.peel(shifted);
    return ((axis.clamps ? nearest : phase < axis.size ? phase : axis.mirror - phase) - coordinate) * axis.step;
  }
#endif
  return 0;
}
"""

_FOLD_PADDING = r"""
// The places on a padded axis that hold one element of x: a run of them a period apart, and then a mirrored run.
struct Repeats {
  Index first, mirrored, upright, count, period;

  template <class Axis>
  DEVICE Repeats(const Axis& axis, Index element) : period(axis.period.value) {
    const Index image = axis.mirror - element, own = element + axis.before;
    Index turns = own, mirrored_turns = image + axis.before;
    first = axis.period.peel(turns), mirrored = axis.period.peel(mirrored_turns);
    count = upright = axis.period.quotient(axis.padded + period - 1 - first);
    if ((image >= axis.size) & (image < period)) count += axis.period.quotient(axis.padded + period - 1 - mirrored);
    if (axis.clamps) {
      first = element ? own : 0;
      count = upright = (element == axis.size - 1 ? axis.padded : own + 1) - first;
    }
  }

  DEVICE Index place(Index i) const { return i < upright ? first + i * period : mirrored + (i - upright) * period; }
};

// A thread gathers one vector of the result, in float64 since the padding may be of any width.
KERNEL(THREADS) fold_padding(const Sizes p, const T* __restrict__ padded, T* __restrict__ folded) {
  Index outer = thread_number();
  const Index vector = p.vectors.peel(outer);
  const Repeats w(p.w, p.w.elements.peel(outer)), h(p.h, p.h.elements.peel(outer)), d(p.d, p.d.elements.peel(outer));
  if (outer >= p.outer) return;
  double sums[VECTOR] = {};
  _Pragma("unroll 1") for (Index i = 0; i < d.count; ++i)
    _Pragma("unroll 1") for (Index j = 0; j < h.count; ++j) {
      const Index row = ((outer * p.d.padded + d.place(i)) * p.h.padded + h.place(j)) * p.w.padded;
      _Pragma("unroll 1") for (Index k = 0; k < w.count; ++k) {
        const auto values = load<VECTOR>(padded + ((row + w.place(k)) * p.vectors.value + vector) * VECTOR);
        EACH(v, VECTOR) sums[v] += Wide(values.at[v]);
      }
    }
  Vector<T, VECTOR> result;
  EACH(v, VECTOR) result.at[v] = T(Wide(sums[v]));
  store(folded + thread_number() * VECTOR, result);
}
"""


def repeat_sizes(axis: Axis, mode: PaddingMode) -> Sizes:
    """Element `i` is also at `mirror - i`, if in the period and past x. `lead` is `before` in whole periods."""
    if mode == PaddingMode.ZEROS:
        return {}
    period = padding_period(axis.size, mode)
    mirror = {PaddingMode.REFLECT: 2 * axis.size - 2, PaddingMode.SYMMETRIC: 2 * axis.size - 1}.get(mode, 0)
    lead = ceil_div(axis.before, period) * period
    return {"period": Divisor(period), "mirror": mirror, "lead": lead, "clamps": mode == PaddingMode.EDGE}


def farthest_repeat(axes: tuple[Axis, ...]) -> int:
    """A bound on what is divided by a period: the lead, plus a coordinate in a tile that hangs over the edge."""
    return 8 * farthest(axes)


def plan_fold(device: CudaDevice, problem: FoldPaddingProblem) -> Kernel:
    axes, inner, vector = problem.axes, problem.inner, vector_for(problem.dtype, problem.inner)
    padded_pixels = math.prod(axis.padded_size for axis in axes)
    sizes: Sizes = {
        name: {
            "size": axis.size,
            "elements": Divisor(axis.size),
            "before": axis.before,
            "padded": axis.padded_size,
            **repeat_sizes(axis, problem.mode),
        }
        for name, axis in zip("dhw", axes, strict=True)
    }
    return flat_launch(
        device,
        "fold_padding",
        _FOLD_PADDING,
        problem.dtype,
        count=problem.outer * math.prod(axis.size for axis in axes) * inner // vector,
        reach=max(problem.outer * padded_pixels * inner, farthest_repeat(axes)),
        constants={"VECTOR": vector},
        sizes={"outer": problem.outer, "vectors": Divisor(inner // vector), **sizes},
    )
