"""The end of every product: scale, bias, residual and activation, fused into its kernel or as a launch of its own."""

from __future__ import annotations

from typing import NamedTuple

from .._core.epilogue import Epilogue
from .._core.types import DType
from .activation import ACTIVATION, activation_constants, activation_sizes
from .runtime.device import CudaDevice
from .runtime.launch import Divisor, Launch, Sizes, flat_launch, vector_for

EPILOGUE = (
    ACTIVATION
    + r"""
#define EPILOGUE_LIST const Wide* scale, const Wide* bias, const T* residual, T* y
#define EPILOGUE Epilogue{p, scale, bias, residual, y}

struct Epilogue {
  const Sizes& p;
  const Wide *scale, *bias;
  const T* residual;  // may be y
  T* y;

  // Kernels number their results as if those were all of y. If PLACED, they are spread over a larger one.
  DEVICE Index place(Index at) const {
#if PLACED
    const auto& placed = p.placed;
    const Index within = placed.run.peel(at), w = placed.w.out.peel(at), h = placed.h.out.peel(at);
    const Index d = placed.d.out.peel(at);
    at = placed.start + at * placed.outer + d * placed.d.step + h * placed.h.step + w * placed.w.step + within;
#endif
    return at;
  }

  // Each vector is N neighbours in y: channels from `channel` on if Y_LAST, or else pixels of that channel. All the
  // loads come before the first store. Channels must exist even where `inside` is false.
  template <int N, int COUNT>
  DEVICE void write(const Vector<Wide, N> (&sums)[COUNT], const Index (&at)[COUNT], const Index (&channel)[COUNT],
                    const bool (&inside)[COUNT]) const {
    constexpr int OWN = Y_LAST ? N : 1;
    Vector<T, N> values[COUNT];
    EACH(v, COUNT) values[v] = load_or<N>(residual, place(at[v]), inside[v] & (residual != nullptr), T{});
    EACH(v, COUNT) {
      const Vector<Wide, OWN> scales = load_or<OWN>(scale, channel[v], scale != nullptr, Wide(1));
      const Vector<Wide, OWN> biases = load_or<OWN>(bias, channel[v], bias != nullptr, Wide(0));
      Vector<Wide, N> results;
      EACH(i, N) results.at[i] = sums[v].at[i] * scales.at[i % OWN] + biases.at[i % OWN] + Wide(values[v].at[i]);
      values[v] = activated(p, results);
    }
    EACH(v, COUNT) if (inside[v]) store(y + place(at[v]), values[v]);
  }

  template <int N>
  DEVICE void write(const Vector<Wide, N>& sums, Index at, Index channel) const {
    write<N, 1>({sums}, {at}, {channel}, {true});
  }
};
"""
)

_FINISH = r"""
// A thread adds up the splits of one vector of y, in order, and applies the epilogue. `partial` is (splits, size). It
// may be y, unless the residual is. A vector lies within one channel, or within one pixel if Y_LAST.
KERNEL(THREADS) finish(const Sizes p, const Wide* partial, EPILOGUE_LIST, const int* skip) {
  const Index at = thread_number() * VECTOR;
  if (at >= p.size || is_set(skip)) return;
  Vector<Wide, VECTOR> sums = load<VECTOR>(partial + at);
  _Pragma("unroll 4") for (Index split = 1; split < p.splits; ++split) {
    const Vector<Wide, VECTOR> more = load<VECTOR>(partial + (split * p.size + at));
    EACH(i, VECTOR) sums.at[i] += more.at[i];
  }
  Index row = p.inner.quotient(at);
  EPILOGUE.write(sums, at, p.channels.peel(row));
}
"""


class Placed(NamedTuple):
    """Where results go that fill only part of y. Kernels that end in `EPILOGUE` take this as their size `placed`."""

    run: int  # results that stay neighbours
    y_size: int
    sizes: Sizes


def plan_finish(
    device: CudaDevice,
    dtype: DType,
    epilogue: Epilogue,
    *,
    outer: int,
    channels: int,
    inner: int,
    splits: int,
    placed: Placed | None = None,
) -> Launch:
    """The epilogue alone, for y as (outer, channels, inner). It takes (partial, scale, bias, residual, y, skip)."""
    size, row = outer * channels * inner, channels if inner == 1 else inner
    vector = vector_for(dtype, placed.run if placed else row)
    return flat_launch(
        device,
        "finish",
        EPILOGUE + _FINISH,
        dtype,
        count=size // vector,
        reach=max(size * splits, placed.y_size if placed else 0),
        constants={
            "VECTOR": vector,
            "Y_LAST": inner == 1,
            "PLACED": placed is not None,
            **activation_constants(epilogue),
        },
        sizes={
            "size": size,
            "splits": splits,
            "inner": Divisor(inner),
            "channels": Divisor(channels),
            **activation_sizes(epilogue),
            **({"placed": placed.sizes} if placed else {}),
        },
    )
