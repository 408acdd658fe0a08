"""Gathers channels into whole vectors: weights into the order that kernels read, and `x` where it must be."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, DType, Weights
from .device import Device
from .launch import Divisor, Launch, ceil_div

_THREADS = 256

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

KERNEL(THREADS) repack(const Sizes p, const T* __restrict__ source, T* __restrict__ target) {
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


class Repack:
    """A copy along four loops, of which `inner` runs across threads. The last vector of `channels` ends in zeros."""

    def __init__(
        self, device: Device, dtype: DType, vector: int, outer: Loop, middle: Loop, channels: Loop, inner: Loop
    ) -> None:
        vectors = Loop(ceil_div(channels.length, vector), channels.source * vector, channels.target)
        loops = {"outer": outer, "middle": middle, "vectors": vectors, "inner": inner}
        count = math.prod(loop.length for loop in loops.values())
        self._device, self._dtype, self._shape = device, dtype, (count, vector)
        self._launch = Launch(
            device,
            "repack",
            _REPACK,
            dtype,
            blocks=ceil_div(count, _THREADS),
            threads=_THREADS,
            reach=count * vector,
            constants={"THREADS": _THREADS, "VECTOR": vector},
            sizes={
                "channels": channels.length,
                "channel_stride": channels.source,
                **{
                    name: {"count": Divisor(length), "source": source, "target": target}
                    for name, (length, source, target) in loops.items()
                },
            },
        )

    def __call__(self, source: Array) -> Array:
        return self._into(self._device.empty, source)

    def weight(self, weights: Weights, form: str) -> Array:
        """The repacked weight, which a prepared layer keeps under the name `form`."""
        if weights.packed is None:
            return self(weights.weight)
        return weights.packed.get((form, self._shape), self._lasting, weights.weight)

    def _lasting(self, source: Array) -> Array:
        target = self._into(self._device.lasting, source)
        self._device.wait()
        return target

    def _into(self, allocate: Callable[..., Array], source: Array) -> Array:
        target = allocate(self._shape, self._dtype)
        self._launch(source, target)
        return target
