"""Other forms of a convolution's operands: the weight in the order that a kernel reads, and `x` where it must be."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._core.geometry import ceil_div
from .._core.types import Array, DType, Shape
from .._core.weights import Weights
from .runtime.device import CudaDevice
from .runtime.launch import Divisor, Launch, flat_launch

_REPACK = r"""
struct Place {
  Index number, from, to;

  template <class Loop>
  DEVICE Index enter(const Loop& loop) {
    const Index i = loop.count.peel(number);
    from += i * loop.source, to += i * loop.target;
    return i;
  }
};

// A strided copy. A thread gathers one vector of the target, at the place in four loops that its number spells.
KERNEL(THREADS) repack(const Sizes p, const T* __restrict__ source, T* __restrict__ target, const int* skip) {
  if (is_set(skip)) return;
  Place place = {thread_number(), 0, 0};
  place.enter(p.inner);
  const Index channel = place.enter(p.vectors) * VECTOR;
  place.enter(p.middle), place.enter(p.outer);
  if (place.number) return;
  Vector<T, VECTOR> vector = {};
  EACH(i, VECTOR) if (channel + i < p.channels) vector.at[i] = source[place.from + i * p.channel_stride];
  store(target + place.to * VECTOR, vector);
}
"""


class Loop(NamedTuple):
    length: int = 1
    source: int = 0  # the stride, in elements
    target: int = 0  # in vectors


class Form(NamedTuple):
    """A launch that takes (source, target, skip), and the target that it needs."""

    name: str
    device: CudaDevice
    launch: Launch
    shape: Shape
    dtype: DType

    def of(self, source: Array, skip: Array | None = None) -> Array:
        target = self.device.empty(self.shape, self.dtype)
        self.launch(source, target, skip)
        return target

    def of_weight(self, weights: Weights, skip: Array | None = None) -> Array:
        """A prepared layer keeps the result, for every stream."""
        if weights.packed is None:
            return self.of(weights.weight, skip)
        return weights.packed.get((self.name, self.shape), self._lasting, weights.weight)

    def _lasting(self, source: Array) -> Array:
        target = self.device.lasting(self.shape, self.dtype)
        self.launch(source, target, None)
        self.device.wait()
        return target


def repacked(name: str, device: CudaDevice, dtype: DType, vector: int, *nest: Loop) -> Form:
    """A copy along four loops, from the outermost. The third gathers channels into vectors, padded with zeros."""
    outer, middle, channels, inner = nest
    vectors = Loop(ceil_div(channels.length, vector), channels.source * vector, channels.target)
    loops = {"outer": outer, "middle": middle, "vectors": vectors, "inner": inner}
    count = math.prod(loop.length for loop in loops.values())
    sizes = {
        key: {"count": Divisor(loop.length), "source": loop.source, "target": loop.target}
        for key, loop in loops.items()
    }
    launch = flat_launch(
        device,
        "repack",
        _REPACK,
        dtype,
        count=count,
        reach=count * vector,
        constants={"VECTOR": vector},
        sizes={"channels": channels.length, "channel_stride": channels.source, **sizes},
    )
    return Form(name, device, launch, (count, vector), dtype)
