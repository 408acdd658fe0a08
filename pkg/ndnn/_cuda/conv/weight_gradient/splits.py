"""Adds up the splits of a weight's gradient, and puts it in the weight's order."""

from __future__ import annotations

from ...._core.types import WIDE
from ...runtime.device import CudaDevice
from ...runtime.launch import Divisor, Launch, Sizes
from ...runtime.teams import TOTAL, Teams, lanes_in_a_line
from ..shape import ConvShape

_ADD_SPLITS = r"""
// A column is an element of dweight, and a step is a split.
KERNEL(LARGEST_TEAM)
add_splits(const Sizes p, const T* __restrict__ partial, T* __restrict__ dweight, const int* skip) {
  if (is_set(skip)) return;
  const Share share(p);
  Index output = share.column;
  const Index tap = p.taps.peel(output), input = p.inputs.peel(output);
  partial += output * p.strides.output + input * p.strides.input + tap * p.strides.tap;
  Total total = {};
  _Pragma("unroll 4") for (Index split = share.first; split < share.stop; split += p.members)
    total.value += partial[split * p.strides.split];
  total = merged_in_team(p, total);
  if (share.leader) dweight[share.column] = T(total.value);
}
"""


def plan_add_splits(
    device: CudaDevice, shape: ConvShape, splits: int, *, output_stride: int, input_stride: int, tap_stride: int
) -> Launch:
    """It takes (partial, dweight, skip). The strides are those within a split."""
    wide, out_channels = WIDE[shape.problem.dtype], shape.problem.out_channels
    split = out_channels * output_stride
    sizes: Sizes = {
        "taps": Divisor(shape.taps),
        "inputs": Divisor(shape.inputs),
        "strides": {"split": split, "output": output_stride, "input": input_stride, "tap": tap_stride},
    }
    teams = Teams.whole(device, 1, splits, out_channels * shape.inputs * shape.taps, lanes_in_a_line(wide, 1))
    return teams.launch("add_splits", TOTAL + _ADD_SPLITS, wide, splits * split, {}, sizes)
