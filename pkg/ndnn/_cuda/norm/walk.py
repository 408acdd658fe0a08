"""How the threads of a norm's kernels cover `x`, seen as (samples, outer, channels, inner).

With ALONG_CHANNELS, a job is a sample, seen as rows of all channels, and a thread keeps one vector's place in the row.
Otherwise a job is one channel of one sample, and its runs of `inner` elements are covered by aligned vectors, which
overhang if RAGGED.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from ..._core.epilogue import PLAIN
from ..._core.problems import AffineProblem, StandardizeProblem
from ..activation import activation_constants, activation_sizes
from ..machine import WARP
from ..runtime.device import CudaDevice
from ..runtime.launch import BURST, Divisor, Launch, widest_vector
from ..runtime.teams import Teams, lanes_in_a_line, vectors_over

MAP_THREADS = 128  # in a block that maps x: few, since each holds its share in registers
USUAL_HELD = 2  # bursts in one thread's registers, with which a block leaves room for another
_Problem: TypeAlias = AffineProblem | StandardizeProblem

WALK = r"""
constexpr int OWN = ALONG_CHANNELS ? VECTOR : 1;  // channels of one thread

struct Walk : Share {
  Index sample, channel[OWN], origin;

  DEVICE Walk(const Sizes& p, unsigned block) : Share(p, block), sample(job) {
    EACH(c, OWN) {
      Index number = p.inner.quotient(column * OWN + c);
      channel[c] = p.channels.peel(ALONG_CHANNELS ? number : sample);
    }
    origin = sample * p.sample_size + (ALONG_CHANNELS ? column * VECTOR : channel[0] * p.inner.value);
  }

  // Where its first channel's result goes, in an array of (samples, splits, columns).
  DEVICE Index partial_at(const Sizes& p) const {
    const Index columns = ALONG_CHANNELS ? p.row_size : p.channels.value;
    return (sample * p.splits.value + split) * columns + (ALONG_CHANNELS ? column * OWN : channel[0]);
  }
};

// Where a thread's next few vectors are.
struct Burst {
  Index at[BURST], into_run[BURST];
  bool mine[BURST];

  DEVICE Burst(const Sizes& p, const Walk& walk, Index first) {
    EACH(b, BURST) {
      Index row = first + b * p.members;
      mine[b] = row < walk.stop;
      const Index slot = ALONG_CHANNELS ? 0 : p.slots.peel(row), run = walk.origin + row * p.row_size;
      at[b] = (run & ~Index(VECTOR - 1)) + slot * VECTOR, into_run[b] = at[b] - run;
    }
  }

  DEVICE bool has(const Sizes& p, int b, int element) const { return !RAGGED || into_run[b] + element < p.inner.value; }

  DEVICE void write(const Sizes& p, int b, T* array, const Vector<T, VECTOR>& values) const {
    if (has(p, b, 0) && has(p, b, VECTOR - 1)) store(array + at[b], values);
    else EACH(i, VECTOR) if (has(p, b, i)) array[at[b] + i] = values.at[i];
  }
};
"""


class Walk:
    """How teams cover `x`: along rows of all channels, or else along each channel's runs."""

    def __init__(self, device: CudaDevice, problem: _Problem, rows: int = 0, most_lanes: int = 0) -> None:
        """Unless `rows` is 0, so many of them are joined into one, which lets vectors fit a few channels, as in RGB."""
        dtype, shape = problem.dtype, problem.shape
        samples, outer, channels, inner = shape.samples, shape.outer, shape.channels, shape.inner
        size, row_size = samples * outer * channels * inner, channels * inner * max(rows, 1)
        vector = widest_vector(dtype)
        if rows:
            vector, slots = math.gcd(vector, row_size), 1
            lanes = most_lanes or lanes_in_a_line(dtype, vector)
            self._work = device, samples, outer // rows, row_size // vector, lanes
        else:
            slots = vectors_over(inner, vector, aligned=inner % vector == 0)
            self._work = device, samples * channels, outer * slots, 1, 1
        self._dtype, self._epilogue, self.reach, self.rows = dtype, problem.epilogue, size, rows
        self.ragged = not rows and inner % vector > 0
        self._constants = {
            "VECTOR": vector,
            "ALONG_CHANNELS": rows > 0,
            "RAGGED": self.ragged,
            "HELD": 1,
            "RESIDUAL": 0,
            "RECTIFIES": isinstance(problem, AffineProblem) and problem.rectifies,
            "ABOUT_ZERO": 0,
            **activation_constants(PLAIN),
        }
        self.sizes = {
            "size": size,
            "sample_size": outer * channels * inner,
            "row_size": row_size,
            "channels": Divisor(channels),
            "inner": Divisor(inner),
            "slots": Divisor(slots),
            **activation_sizes(problem.epilogue),
        }

    def teams(self, least: int = 1) -> Teams:
        return Teams.whole(*self._work, least=least)

    def launch(self, name: str, code: str, teams: Teams, **constants: int) -> Launch:
        return teams.launch(name, code, self._dtype, self.reach, self._constants | constants, self.sizes)

    def launches(self, name: str, code: str, teams: Teams, **constants: int) -> list[Launch]:
        """For a kernel that writes y: without a residual, and with one."""
        constants |= activation_constants(self._epilogue)
        return [self.launch(name, code, teams, RESIDUAL=residual, **constants) for residual in (False, True)]


def _rows_to_join(problem: _Problem, multiple: int) -> int:
    """As many as go towards a row of a multiple of so many elements."""
    return math.gcd(multiple // math.gcd(multiple, problem.shape.channels * problem.shape.inner), problem.shape.outer)


def walk_to_sum(device: CudaDevice, problem: _Problem, group: int = 1) -> Walk:
    """It sees each group of channels as one."""
    shape = problem.shape
    rows = _rows_to_join(problem, widest_vector(problem.dtype)) if shape.inner == 1 else 0
    by_group = shape._replace(channels=shape.channels // group, inner=shape.inner * group)
    return Walk(device, problem._replace(shape=by_group), rows)


def walk_to_map(device: CudaDevice, problem: _Problem) -> tuple[Walk, int]:
    """And the bursts for each thread."""
    vector, shape, inner = widest_vector(problem.dtype), problem.shape, problem.shape.inner
    rows = _rows_to_join(problem, WARP * vector)
    short_and_ragged = inner % vector and inner < WARP * vector and shape.outer >= rows * BURST
    if inner == 1 or (short_and_ragged and rows * shape.channels * inner % vector == 0):
        return Walk(device, problem, rows, WARP), USUAL_HELD  # to repay the maps of several channels
    # As samples, runs are taken in the order of memory.
    in_order = shape if shape.samples > 1 else shape._replace(samples=shape.outer, outer=1)
    return Walk(device, problem._replace(shape=in_order)), 1
