"""Shares out long loops among threads, for few large reductions and for many small ones alike.

The work is `jobs` tables, each of `steps` rows and `width` columns, to be reduced or mapped column by column. A team
takes a strip of `lanes` columns, which are neighbours in memory, and its `members` take turns at the rows. Small teams
share a warp, and the largest is a block. A table too long for one team is cut into `splits`, whose results a second
launch merges in a fixed order, so nothing needs atomics.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..._core.geometry import ceil_div
from ..._core.types import DType
from ..machine import BUSY_THREADS, CACHE_LINE, WARP
from .device import CudaDevice
from .launch import BURST, Divisor, Launch, Sizes

LARGEST_TEAM = 512  # the most threads that can each have 128 of a multiprocessor's registers
# Several such blocks share a multiprocessor, and cover one another's barriers. It is the most that `split` gives, and a
# kernel that takes it for its LARGEST_TEAM may have twice the registers.
USUAL_TEAM = 256
_SMALLEST_BLOCK = 128  # a multiprocessor holds only so many blocks, so small teams share one
_USUAL_STEPS = 8  # of one member, to repay finding its place and merging its result
_STEPS_WORTH_A_LAUNCH = 2**14  # of a whole team; fewer take less time than the launch that would merge splits
_MOST_SPLIT_STEPS = 128  # of one member, so that the last blocks do not leave the device idle for long
_BLOCKS_PER_PROCESSOR = BUSY_THREADS // USUAL_TEAM

TEAMS = r"""
struct Share {
  Index job, column, split;
  Index first, stop;  // the thread takes every p.members-th step of these
  bool working, leader;

  DEVICE explicit Share(const Sizes& p, unsigned block = blockIdx.x) {
    const Index member = (threadIdx.x >> p.lane_bits) & (p.members - 1);
    job = Index(block) * (blockDim.x >> p.team_bits) + (threadIdx.x >> p.team_bits);
    column = p.strips.peel(job) << p.lane_bits | (threadIdx.x & ((1u << p.lane_bits) - 1));
    split = p.splits.peel(job);
    working = job < p.jobs && column < p.width;
    leader = working && member == 0;
    if (!working) job = column = 0;  // idle threads stay for the barriers
    first = split * p.split_steps + member;
    stop = working ? lesser((split + 1) * p.split_steps, p.steps) : 0;
  }
};

template <class Item>
DEVICE Item merged_in_warp(const Sizes& p, Item item) {
  for (unsigned distance = 1u << p.lane_bits; distance < WARP && distance < 1u << p.team_bits; distance *= 2) {
    unsigned words[sizeof(Item) / 4];
    Item other;
    memcpy(words, &item, sizeof item);
    EACH(i, int(sizeof(Item) / 4)) words[i] = __shfl_xor_sync(ALL_LANES, words[i], distance);
    memcpy(&other, words, sizeof other);
    item.merge(other);
  }
  return item;
}

// Gives each member what its column's members hold together. The whole block must call it.
template <class Item>
DEVICE Item merged_in_team(const Sizes& p, Item item) {
  __shared__ Item parts[LARGEST_TEAM / WARP][MOST_LANES];
  item = merged_in_warp(p, item);
  const unsigned warps = (1u << p.team_bits) / WARP, lanes = 1u << p.lane_bits;
  if (warps <= 1) return item;
  const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x & (lanes - 1);
  const unsigned member = threadIdx.x % WARP >> p.lane_bits;
  __syncthreads();  // an earlier call's readers
  if (member == 0) parts[warp][lane] = item;
  __syncthreads();
  item = Item::none();
  for (unsigned part = member; part < warps; part += WARP >> p.lane_bits)
    item.merge(parts[(warp & ~(warps - 1)) + part][lane]);
  return merged_in_warp(p, item);
}
"""

# The item of a plain sum.
TOTAL = r"""
struct Total {
  double value;

  static DEVICE Total none() { return {}; }
  DEVICE void merge(const Total& other) { value += other.value; }
};
"""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def lanes_in_a_line(dtype: DType, vector: int) -> int:
    """How many neighbouring vectors make a cache line, up to a warp's worth."""
    return min(CACHE_LINE // (dtype.itemsize * vector), WARP)


class Teams(NamedTuple):
    device: CudaDevice
    jobs: int
    steps: int
    width: int
    most_lanes: int
    lanes: int
    members: int
    splits: int = 1

    @classmethod
    def whole(
        cls,
        device: CudaDevice,
        jobs: int,
        steps: int,
        width: int = 1,
        most_lanes: int = 1,
        *,
        steps_each: int = _USUAL_STEPS,
        least: int = 1,
    ) -> Teams:
        """One team for each strip of each job, with more members than `steps_each` needs if the device would idle."""
        lanes = min(power_of_two(width), most_lanes)
        busy = ceil_div(device.processors * BUSY_THREADS, jobs * width)
        usual = min(ceil_div(steps, steps_each), USUAL_TEAM // lanes)
        members = power_of_two(min(max(usual, busy, least), steps, LARGEST_TEAM // lanes))
        return cls(
            device=device, jobs=jobs, steps=steps, width=width, most_lanes=most_lanes, lanes=lanes, members=members
        )

    @property
    def number(self) -> int:
        return self.jobs * ceil_div(self.width, self.lanes) * self.splits

    def split(self, steps_each: int, threads: int = USUAL_TEAM) -> Teams:
        """No member has more than `steps_each`."""
        members = min(power_of_two(ceil_div(self.steps, steps_each)), threads // self.lanes)
        return self._replace(members=members, splits=ceil_div(self.steps, members * steps_each))

    def split_to_fill(self) -> Teams:
        """Into enough blocks to keep the device busy, none of which is very short or very long."""
        wanted = ceil_div(self.device.processors * _BLOCKS_PER_PROCESSOR, self.number)
        finest, coarsest = self.split(2 * BURST), self.split(_MOST_SPLIT_STEPS)
        return finest._replace(splits=min(finest.splits, max(coarsest.splits, wanted)))

    def split_if_long(self) -> Teams:
        return self.split_to_fill() if self.steps * self.lanes > _STEPS_WORTH_A_LAUNCH else self

    def launch(
        self, name: str, source: str, dtype: DType, reach: int, constants: Mapping[str, int], sizes: Sizes
    ) -> Launch:
        team = self.lanes * self.members
        threads = max(team, _SMALLEST_BLOCK)
        return Launch(
            self.device,
            name,
            TEAMS + source,
            dtype,
            blocks=ceil_div(self.number * team, threads),
            threads=threads,
            reach=max(reach, self.number, self.steps + self.splits * self.members),
            constants={"LARGEST_TEAM": LARGEST_TEAM, "BURST": BURST, "MOST_LANES": self.most_lanes, **constants},
            sizes={
                "jobs": self.jobs,
                "steps": self.steps,
                "width": self.width,
                "members": self.members,
                "lane_bits": self.lanes.bit_length() - 1,
                "team_bits": team.bit_length() - 1,
                "strips": Divisor(ceil_div(self.width, self.lanes)),
                "splits": Divisor(self.splits),
                "split_steps": ceil_div(self.steps, self.splits * self.members) * self.members,
                **sizes,
            },
        )


def vectors_over(length: int, vector: int, aligned: bool) -> int:
    """How many aligned vectors it takes to cover `length` elements, which start anywhere unless `aligned`."""
    return ceil_div(length if aligned else length + vector - 1, vector)
