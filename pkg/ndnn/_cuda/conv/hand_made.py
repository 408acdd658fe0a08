"""Tells hand-made 3x3 weights from learned ones, by the same rule as the CPU.

Users of masks, counts and whole numbers expect the exact results of a direct sum, which Winograd does not give.
"""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.types import FLOAT32, INT32, Array
from ..._core.weights import Weights
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor
from ..runtime.teams import Teams
from .gemm import SkippableKernel
from .shape import ConvShape

_MOST_SAMPLES = 128  # of the (output, input) kernels, as on the CPU

_JUDGE_WEIGHT = r"""
constexpr int TAPS = 9, MOST_REPEATS_PERCENT = 60;
constexpr double GOLDEN_RATIO = 0.6180339887, ROUND_STEP = 0x1p-12;

struct Evidence {
  unsigned unround;    // whether some weight is no multiple of ROUND_STEP
  unsigned repeats;    // how many are zero, or equal the same tap of the previous input channel
  unsigned used_taps;  // a bit for each tap that is not zero in some kernel

  static DEVICE Evidence none() { return {}; }
  DEVICE void merge(const Evidence& other) {
    unround |= other.unround, repeats += other.repeats, used_taps |= other.used_taps;
  }
};

// One team, with a step for each sampled kernel. It sets one of the two flags, and clears the other.
KERNEL(LARGEST_TEAM) judge_weight(const Sizes p, const T* weight, int* hand_made, int* learned) {
  const Share share(p);
  Evidence evidence = {};
  for (Index step = share.first; step < share.stop; step += p.members) {
    const double turns = step * GOLDEN_RATIO;
    Index kernel = p.steps == p.kernels ? step : Index((turns - floor(turns)) * p.kernels);
    const T* taps = weight + kernel * TAPS;
    const bool has_previous = p.inputs.peel(kernel) > 0;
    EACH(tap, TAPS) {
      const T value = taps[tap], previous = has_previous ? taps[tap - TAPS] : 0;
      const double multiple = value * (1 / ROUND_STEP);
      evidence.merge({multiple != floor(multiple), value == 0 || value == previous, value == 0 ? 0 : 1u << tap});
    }
  }
  evidence = merged_in_team(p, evidence);
  if (!share.leader) return;
  const bool repetitive = evidence.repeats * 100 > MOST_REPEATS_PERCENT * TAPS * p.steps;
  const bool verdict = !evidence.unround || repetitive || evidence.used_taps != (1u << TAPS) - 1;
  *hand_made = verdict, *learned = !verdict;
}
"""


def plan_choice(
    device: CudaDevice, shape: ConvShape, *, if_hand_made: SkippableKernel, if_learned: SkippableKernel
) -> Kernel:
    """A layer waits once for the verdict. A function may not wait, so it launches both, and one is skipped."""
    kernels = shape.inputs * shape.outputs
    sizes = {"kernels": kernels, "inputs": Divisor(shape.inputs)}
    team = Teams.whole(device, 1, min(kernels, _MOST_SAMPLES))
    launch = team.launch("judge_weight", _JUDGE_WEIGHT, FLOAT32, kernels * shape.taps, {}, sizes)

    def judge(weight: Array) -> tuple[Array, Array]:
        hand_made, learned = device.empty((1,), INT32), device.empty((1,), INT32)
        launch(weight, hand_made, learned)
        return hand_made, learned

    def is_hand_made(weight: Array) -> bool:
        hand_made, _ = judge(weight)
        return bool(device.download(hand_made)[0])

    def conv(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        if weights.packed is None:
            hand_made, learned = judge(weights.weight)
            if_learned(x, weights, residual, y, hand_made)
            if_hand_made(x, weights, residual, y, learned)
        elif weights.packed.get("hand-made", is_hand_made, weights.weight):
            if_hand_made(x, weights, residual, y)
        else:
            if_learned(x, weights, residual, y)

    return conv
