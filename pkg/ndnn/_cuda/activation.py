"""The activations, each written once, and `activate`. NaN stays NaN, and an infinity gives the function's limit.

A kernel that ends in an activation is compiled in at most two variants. One has only the identity and ReLU, which cost
a comparison. The other, with ANY_ACTIVATION, calls a function that chooses at run time, once for each vector. So a
further activation adds no kernel to compile, and an unrolled kernel holds one copy of the formulas.

Such a kernel starts with `ACTIVATION`, and its launch takes `activation_constants` and `activation_sizes`.
"""

from __future__ import annotations

import struct

from .._core.device import Kernel
from .._core.epilogue import Activation, Epilogue
from .._core.geometry import ceil_div
from .._core.problems import ActivationProblem
from .runtime.device import CudaDevice
from .runtime.launch import BURST, ELEMENTWISE_THREADS, Launch, Sizes, widest_vector

_KINDS = f"enum Kind {{ {', '.join(f'{kind.name} = {kind.value}' for kind in Activation)} }};\n"

_FORMULAS = r"""
constexpr Wide FLAT = 2000;  // below -FLAT, whatever tends to 0 is 0 in every type
constexpr double GELU_GAIN = 1.5957691216057308, GELU_CUBIC = 0.044715;  // the first is 2 * sqrt(2 / pi)
constexpr Wide GELU_TAIL = 6;  // below -GELU_TAIL, exp magnifies float32's roundings of the logit towards the bound

// These keep NaN, as fmax and fmin would not.
DEVICE Wide floored(Wide v, Wide low) { return v < low ? low : v; }
DEVICE Wide clipped(Wide v, Wide low, Wide high) { return v > high ? high : floored(v, low); }

// factor * sigmoid(logit). The exponential cannot overflow, and comes as two roots so that it underflows no sooner than
// the product.
DEVICE Wide times_sigmoid(Wide factor, Wide logit) {
  const Wide root = exp(Wide(fabs(logit)) / -2);
  return (logit < 0 ? factor * root * root : factor) / (1 + root * root);
}

// (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel for negative u. This is 2 * u.
template <class Number>
DEVICE Number gelu_logit(Number v) { return v * (v * v * Number(GELU_GAIN * GELU_CUBIC) + Number(GELU_GAIN)); }

// Where one factor tends to 0, the other is kept finite.
DEVICE Wide relu6(Wide v) { return clipped(v, 0, 6); }
DEVICE Wide leaky_relu(Wide v, Wide slope) { return v > 0 ? v : v * slope; }
DEVICE Wide sigmoid(Wide v) { return times_sigmoid(1, v); }
DEVICE Wide silu(Wide v) { return times_sigmoid(floored(v, -FLAT), v); }
DEVICE Wide gelu(Wide v) { return floored(v, -FLAT) * normcdf(v); }  // 1 + erf would cancel for negative v
DEVICE Wide gelu_tanh(Wide v) {
  return times_sigmoid(floored(v, -FLAT), v < -GELU_TAIL ? Wide(gelu_logit<double>(v)) : gelu_logit(v));
}
DEVICE Wide hardsigmoid(Wide v) { return relu6(v + 3) * Wide(1.0 / 6); }
DEVICE Wide hardswish(Wide v) { return floored(v, -3) * hardsigmoid(v); }

template <int N>
__device__ __noinline__ Vector<Wide, N> any_activation(Vector<Wide, N> v, int kind, Wide slope) {
  switch (kind) {
    case RELU6: EACH(i, N) v.at[i] = relu6(v.at[i]); break;
    case LEAKY_RELU: EACH(i, N) v.at[i] = leaky_relu(v.at[i], slope); break;
    case SIGMOID: EACH(i, N) v.at[i] = sigmoid(v.at[i]); break;
    case TANH: EACH(i, N) v.at[i] = tanh(v.at[i]); break;
    case SILU: EACH(i, N) v.at[i] = silu(v.at[i]); break;
    case GELU: EACH(i, N) v.at[i] = gelu(v.at[i]); break;
    case GELU_TANH: EACH(i, N) v.at[i] = gelu_tanh(v.at[i]); break;
    case HARDSIGMOID: EACH(i, N) v.at[i] = hardsigmoid(v.at[i]); break;
    case HARDSWISH: EACH(i, N) v.at[i] = hardswish(v.at[i]); break;
  }
  return v;
}

// The launch's activation of N values, rounded to the storage type.
template <int N>
DEVICE Vector<T, N> activated(const Sizes& p, Vector<Wide, N> v) {
  if constexpr (ANY_ACTIVATION) {
    const Vector<unsigned, 2> slope = {{unsigned(p.activation.slope_low), unsigned(p.activation.slope_high)}};
    v = any_activation(v, p.activation.kind, Wide(as<double>(slope)));
  } else {
    EACH(i, N) v.at[i] = (p.activation.kind != IDENTITY) & (v.at[i] < 0) ? Wide(0) : v.at[i];
  }
  Vector<T, N> rounded;
  EACH(i, N) rounded.at[i] = T(v.at[i]);
  return rounded;
}
"""

ACTIVATION = _KINDS + _FORMULAS

_ACTIVATE = r"""
// A thread has BURST vectors, a block's width apart, and loads them all before it uses the first. The arrays start at
// whole vectors, but may end inside one. y may be x or the residual.
KERNEL(THREADS) activate(const Sizes p, const T* x, const T* residual, T* y) {
  Index at[BURST];
  bool inside[BURST];
  EACH(b, BURST) at[b] = ((Index(blockIdx.x) * BURST + b) * THREADS + threadIdx.x) * VECTOR, inside[b] = at[b] < p.size;
  Vector<T, VECTOR> values[BURST], residuals[BURST];
  load_all<true>(values, x, p.size, at, inside);
  load_all<true>(residuals, residual, p.size, at, inside);
  EACH(b, BURST) if (inside[b]) {
    Vector<Wide, VECTOR> sums;
    EACH(i, VECTOR) sums.at[i] = values[b].at[i];
    if (residual) EACH(i, VECTOR) sums.at[i] += Wide(residuals[b].at[i]);
    const Vector<T, VECTOR> result = activated(p, sums);
    if (at[b] + VECTOR <= p.size) store(y + at[b], result);
    else EACH(i, VECTOR) if (at[b] + i < p.size) y[at[b] + i] = result.at[i];
  }
}
"""


def activation_constants(epilogue: Epilogue) -> dict[str, int]:
    return {"ANY_ACTIVATION": epilogue.activation not in (Activation.IDENTITY, Activation.RELU)}


def activation_sizes(epilogue: Epilogue) -> Sizes:
    """Sizes are whole numbers, so the slope goes as the two halves of a float64."""
    low, high = struct.unpack("<II", struct.pack("<d", epilogue.slope))
    return {"activation": {"kind": epilogue.activation, "slope_low": low, "slope_high": high}}


def plan(device: CudaDevice, problem: ActivationProblem) -> Kernel:
    vector = widest_vector(problem.dtype)
    constants = {"THREADS": ELEMENTWISE_THREADS, "BURST": BURST, "VECTOR": vector}
    return Launch(
        device,
        "activate",
        ACTIVATION + _ACTIVATE,
        problem.dtype,
        blocks=ceil_div(problem.size, ELEMENTWISE_THREADS * BURST * vector),
        threads=ELEMENTWISE_THREADS,
        reach=problem.size,
        constants=constants | activation_constants(problem.epilogue),
        sizes={"size": problem.size, **activation_sizes(problem.epilogue)},
    )
