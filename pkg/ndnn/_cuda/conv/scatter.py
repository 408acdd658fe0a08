"""A convolution's adjoint in one launch, with no buffer. Each element gathers what a scatter would add to it."""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.problems import ScatterProblem
from ..._core.types import Array
from ..._core.weights import Weights
from ..activation import activation_constants, activation_sizes
from ..epilogue import EPILOGUE
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Sizes, flat_launch
from .shape import ConvShape

_GATHER_WINDOWS = r"""
constexpr int TERMS = 64;  // added up before they join the float64 total

// Along one axis, the outputs whose windows span an element of x.
struct Covering {
  Index place, first, stop;  // `place` is the element's, counted from the start of the padding

  template <class Axis>
  DEVICE Covering(const Axis& axis, Index element) : place(element + axis.before) {
    first = place < axis.span ? 0 : axis.stride.quotient(place - axis.span) + 1;
    stop = lesser(axis.stride.quotient(place) + 1, axis.out);
  }

  // Whether one of an output's taps meets the element, and which. With a dilation, it may lie between two.
  template <class Axis>
  DEVICE bool meets(const Axis& axis, Index output, Index& tap) const {
    tap = place - output * axis.stride.value;
    return axis.dilation.peel(tap) == 0;
  }
};

// A thread makes one element of dx, which is the epilogue's y. Neighbours along the width read neighbouring taps.
KERNEL(THREADS) gather_windows(const Sizes p, const T* __restrict__ dy, const T* __restrict__ weight, EPILOGUE_LIST) {
  Index sample = thread_number();
  const Index x_w = p.w.size.peel(sample), x_h = p.h.size.peel(sample), x_d = p.d.size.peel(sample);
  const Index channel = p.channels.peel(sample);
  if (sample >= p.batch) return;
  const Covering d(p.d, x_d), h(p.h, x_h), w(p.w, x_w);
  Index group = channel;
  const Index input = p.inputs.peel(group), filter = p.inputs.value * p.taps;
  dy += sample * p.y.sample + group * p.y.group, weight += group * p.outputs * filter + input * p.taps;
  double total = 0;
  Wide sum = 0;
  Index tap_d, tap_h, tap_w, terms = 0;
  _Pragma("unroll 1") for (Index i = d.first; i < d.stop; ++i) if (d.meets(p.d, i, tap_d))
    _Pragma("unroll 1") for (Index j = h.first; j < h.stop; ++j) if (h.meets(p.h, j, tap_h))
      _Pragma("unroll 1") for (Index k = w.first; k < w.stop; ++k) if (w.meets(p.w, k, tap_w)) {
        const T* gradients = dy + ((i * p.h.out + j) * p.w.out + k) * p.y.pixel;
        const T* taps = weight + (tap_d * p.h.kernel + tap_h) * p.w.kernel + tap_w;
        for (Index first = 0; first < p.outputs; first += TERMS) {
          const Index stop = lesser(first + TERMS, p.outputs);
          _Pragma("unroll 4") for (Index output = first; output < stop; ++output)
            sum += Wide(gradients[output * p.y.channel]) * Wide(taps[output * filter]);
          terms += stop - first;
          if (terms >= TERMS) total += sum, sum = 0, terms = 0;
        }
      }
  const Index pixel = (x_d * p.h.size.value + x_h) * p.w.size.value + x_w;
  const Index at = sample * p.x.sample + channel * p.x.channel + pixel * p.x.pixel;
  EPILOGUE.write(Vector<Wide, 1>{{Wide(total + sum)}}, at, channel);
}
"""


def plan(device: CudaDevice, problem: ScatterProblem) -> Kernel:
    conv, shape = problem.conv, ConvShape(problem.conv)
    axes: Sizes = {
        name: {
            "size": Divisor(axis.size),
            "out": axis.out,
            "kernel": axis.kernel,
            "span": axis.span,
            "stride": Divisor(axis.stride),
            "dilation": Divisor(axis.dilation),
            "before": axis.before,
        }
        for name, axis in zip("dhw", conv.axes, strict=True)
    }
    launch = flat_launch(
        device,
        "gather_windows",
        EPILOGUE + _GATHER_WINDOWS,
        conv.dtype,
        count=conv.batch * shape.x.sample,
        reach=shape.reach(shape.x, conv.out_channels * shape.inputs * shape.taps),
        constants={"Y_LAST": False, "PLACED": False, **activation_constants(conv.epilogue)},
        sizes={
            **axes,
            "batch": conv.batch,
            "channels": Divisor(conv.in_channels),
            "inputs": Divisor(shape.inputs),
            "outputs": shape.outputs,
            "taps": shape.taps,
            "x": shape.x._asdict(),
            "y": shape.y._asdict(),
            **activation_sizes(conv.epilogue),
        },
    )

    def kernel(dy: Array, weights: Weights, residual: Array | None, dx: Array, /) -> None:
        launch(dy, weights.weight, None, weights.bias, residual, dx)

    return kernel
