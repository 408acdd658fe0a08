"""The activations and their derivatives, each written once, with `activate` and its gradient.

NaN stays NaN, and an infinity gives the function's limit. A derivative treats corners and NaN as PyTorch does.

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
from .._core.problems import ActivationGradientProblem, ActivationProblem
from .._core.types import DType
from .runtime.device import CudaDevice
from .runtime.launch import BURST, Launch, Sizes, enum_source, flat_launch, widest_vector

_FORMULAS = r"""
constexpr Wide FLAT = 2000;  // below -FLAT, whatever tends to 0 is 0 in every type
constexpr double GELU_GAIN = 1.5957691216057308, GELU_CUBIC = 0.044715;  // the first is 2 * sqrt(2 / pi)
constexpr double NORMAL_PEAK = 0.3989422804014327;                      // 1 / sqrt(2 * pi)
constexpr double QUICK_GAIN = 1.702;
constexpr Wide MISH_IS_LINEAR = 20;  // from here on, to the last bit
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
DEVICE Wide gelu_tanh_logit(Wide v) { return v < -GELU_TAIL ? Wide(gelu_logit<double>(v)) : gelu_logit(v); }

// The derivative of `v * sigmoid(logit)`, where `gain` is `v` times the logit's derivative.
DEVICE Wide gated_derivative(Wide logit, Wide gain) {
  const Wide root = exp(Wide(fabs(logit)) / -2), share = 1 / (1 + root * root);
  return share * (logit > 0 ? 1 + gain * root * root * share : (1 + gain * share) * root * root);
}

// Where an activation is flat, its gradient is 0 whatever `dy` holds.
DEVICE Wide unless_outside(Wide dy, Wide v, Wide low, Wide high) { return (v <= low) | (v >= high) ? Wide(0) : dy; }

// Each activation, and then `dy` times its derivative: at `v`, or with `from_result` where its result is `v`. Where one
// factor tends to 0, the other is kept finite.
DEVICE Wide relu6(Wide v) { return clipped(v, 0, 6); }
DEVICE Wide through_relu6(Wide dy, Wide v) { return unless_outside(dy, v, 0, 6); }

DEVICE Wide leaky_relu(Wide v, Wide slope) { return v > 0 ? v : v * slope; }
DEVICE Wide through_leaky_relu(Wide dy, Wide v, Wide slope) { return v > 0 ? dy : dy * slope; }

DEVICE Wide sigmoid(Wide v) { return times_sigmoid(1, v); }
DEVICE Wide through_sigmoid(Wide dy, Wide v, bool from_result) {
  if (from_result) return dy * (v * (1 - v));
  const Wide power = exp(-Wide(fabs(v)));
  return dy * (power / ((1 + power) * (1 + power)));
}

DEVICE Wide through_tanh(Wide dy, Wide v, bool from_result) {
  return dy * (from_result ? (1 - v) * (1 + v) : through_sigmoid(4, 2 * v, false));
}

DEVICE Wide silu(Wide v) { return times_sigmoid(floored(v, -FLAT), v); }
DEVICE Wide through_silu(Wide dy, Wide v) { return dy * gated_derivative(v, clipped(v, -FLAT, FLAT)); }

DEVICE Wide gelu(Wide v) { return floored(v, -FLAT) * normcdf(v); }  // 1 + erf would cancel for negative v
DEVICE Wide through_gelu(Wide dy, Wide v) {
  return dy * (normcdf(v) + clipped(v, -FLAT, FLAT) * Wide(NORMAL_PEAK) * exp(v * v / -2));
}

DEVICE Wide gelu_tanh(Wide v) { return times_sigmoid(floored(v, -FLAT), gelu_tanh_logit(v)); }
DEVICE Wide through_gelu_tanh(Wide dy, Wide v) {
  v = clipped(v, -FLAT, FLAT);
  return dy * gated_derivative(gelu_tanh_logit(v), v * (v * v * Wide(3 * GELU_GAIN * GELU_CUBIC) + Wide(GELU_GAIN)));
}

DEVICE Wide hardsigmoid(Wide v) { return relu6(v + 3) * Wide(1.0 / 6); }
DEVICE Wide through_hardsigmoid(Wide dy, Wide v, bool from_result) {
  return unless_outside(dy * Wide(1.0 / 6), v, from_result ? 0 : -3, from_result ? 1 : 3);
}

DEVICE Wide hardswish(Wide v) { return floored(v, -3) * hardsigmoid(v); }
DEVICE Wide through_hardswish(Wide dy, Wide v) {
  return v >= 3 ? dy : unless_outside(dy * (v * Wide(1.0 / 3) + Wide(0.5)), v, -3, 3);
}

DEVICE Wide elu(Wide v, Wide alpha) { return v > 0 ? v : alpha * expm1(v); }
DEVICE Wide through_elu(Wide dy, Wide v, Wide alpha, bool from_result) {
  return v > 0 ? dy : dy * (from_result ? v + alpha : alpha * exp(v));
}

DEVICE Wide softplus(Wide v) { return floored(v, 0) + log1p(exp(-Wide(fabs(v)))); }
DEVICE Wide through_softplus(Wide dy, Wide v, bool from_result) { return dy * (from_result ? -expm1(-v) : sigmoid(v)); }

// tanh(softplus(v)) is n / (n + 2), where n is e * (e + 2) and e is exp(v). As in times_sigmoid, e comes as two roots.
DEVICE Wide mish(Wide v) {
  if (v > MISH_IS_LINEAR) return v;
  const Wide root = exp(v / 2), e = root * root;
  return floored(v, -FLAT) * root * root * ((e + 2) / (e * (e + 2) + 2));
}
DEVICE Wide through_mish(Wide dy, Wide v) {
  v = clipped(v, -FLAT, MISH_IS_LINEAR);
  const Wide root = exp(v / 2), e = root * root, share = 1 / (e * (e + 2) + 2);
  return dy * (share * (e + 2 + 4 * v * (e + 1) * share) * root * root);
}

DEVICE Wide quick_gelu(Wide v) { return times_sigmoid(floored(v, -FLAT), v * Wide(QUICK_GAIN)); }
DEVICE Wide through_quick_gelu(Wide dy, Wide v) { return through_silu(dy, v * Wide(QUICK_GAIN)); }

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
    case ELU: EACH(i, N) v.at[i] = elu(v.at[i], slope); break;
    case SOFTPLUS: EACH(i, N) v.at[i] = softplus(v.at[i]); break;
    case MISH: EACH(i, N) v.at[i] = mish(v.at[i]); break;
    case QUICK_GELU: EACH(i, N) v.at[i] = quick_gelu(v.at[i]); break;
  }
  return v;
}

template <int N>
__device__ __noinline__ Vector<Wide, N> through_any_activation(Vector<Wide, N> dy, Vector<Wide, N> v, int kind,
                                                               Wide slope, bool from_result) {
  switch (kind) {
    case RELU6: EACH(i, N) dy.at[i] = through_relu6(dy.at[i], v.at[i]); break;
    case LEAKY_RELU: EACH(i, N) dy.at[i] = through_leaky_relu(dy.at[i], v.at[i], slope); break;
    case SIGMOID: EACH(i, N) dy.at[i] = through_sigmoid(dy.at[i], v.at[i], from_result); break;
    case TANH: EACH(i, N) dy.at[i] = through_tanh(dy.at[i], v.at[i], from_result); break;
    case SILU: EACH(i, N) dy.at[i] = through_silu(dy.at[i], v.at[i]); break;
    case GELU: EACH(i, N) dy.at[i] = through_gelu(dy.at[i], v.at[i]); break;
    case GELU_TANH: EACH(i, N) dy.at[i] = through_gelu_tanh(dy.at[i], v.at[i]); break;
    case HARDSIGMOID: EACH(i, N) dy.at[i] = through_hardsigmoid(dy.at[i], v.at[i], from_result); break;
    case HARDSWISH: EACH(i, N) dy.at[i] = through_hardswish(dy.at[i], v.at[i]); break;
    case ELU: EACH(i, N) dy.at[i] = through_elu(dy.at[i], v.at[i], slope, from_result); break;
    case SOFTPLUS: EACH(i, N) dy.at[i] = through_softplus(dy.at[i], v.at[i], from_result); break;
    case MISH: EACH(i, N) dy.at[i] = through_mish(dy.at[i], v.at[i]); break;
    case QUICK_GELU: EACH(i, N) dy.at[i] = through_quick_gelu(dy.at[i], v.at[i]); break;
  }
  return dy;
}

DEVICE Wide slope_of(const Sizes& p) {
  return Wide(as<double>(Vector<unsigned, 2>{{unsigned(p.activation.slope_low), unsigned(p.activation.slope_high)}}));
}

// The launch's activation of N values, rounded to the storage type.
template <int N>
DEVICE Vector<T, N> activated(const Sizes& p, Vector<Wide, N> v) {
  if constexpr (ANY_ACTIVATION) v = any_activation(v, p.activation.kind, slope_of(p));
  else EACH(i, N) v.at[i] = (p.activation.kind != IDENTITY) & (v.at[i] < 0) ? Wide(0) : v.at[i];
  Vector<T, N> rounded;
  EACH(i, N) rounded.at[i] = T(v.at[i]);
  return rounded;
}

// `dy` times the derivative of the launch's activation: at `v`, or with `from_result` where its result is `v`.
template <int N>
DEVICE Vector<Wide, N> through_activation(const Sizes& p, Vector<Wide, N> dy, const Vector<Wide, N>& v,
                                          bool from_result) {
  if constexpr (ANY_ACTIVATION) dy = through_any_activation(dy, v, p.activation.kind, slope_of(p), from_result);
  else EACH(i, N) dy.at[i] = (p.activation.kind != IDENTITY) & (v.at[i] <= 0) ? Wide(0) : dy.at[i];
  return dy;
}
"""

ACTIVATION = enum_source(Activation) + _FORMULAS

_BURSTS = r"""
// A thread has BURST vectors, a block's width apart, and loads them all before it uses the first. The arrays start at
// whole vectors, but may end inside one. The result may be any of the inputs.
struct Burst {
  Index size, at[BURST];
  bool inside[BURST];
  Vector<T, VECTOR> values[BURST], residuals[BURST];

  DEVICE Burst(const Sizes& p, const T* x, const T* residual) : size(p.size) {
    EACH(b, BURST) at[b] = ((Index(blockIdx.x) * BURST + b) * THREADS + threadIdx.x) * VECTOR, inside[b] = at[b] < size;
    load_all<true>(values, x, size, at, inside);
    load_all<true>(residuals, residual, size, at, inside);
  }

  DEVICE Vector<Wide, VECTOR> sums(int b, bool with_residual) const {
    Vector<Wide, VECTOR> sums;
    EACH(i, VECTOR) sums.at[i] = values[b].at[i];
    if (with_residual) EACH(i, VECTOR) sums.at[i] += Wide(residuals[b].at[i]);
    return sums;
  }

  DEVICE void write(T* y, int b, const Vector<T, VECTOR>& result) const {
    if (at[b] + VECTOR <= size) store(y + at[b], result);
    else EACH(i, VECTOR) if (at[b] + i < size) y[at[b] + i] = result.at[i];
  }
};
"""

_ACTIVATE = r"""
KERNEL(THREADS) activate(const Sizes p, const T* x, const T* residual, T* y) {
  const Burst burst(p, x, residual);
  EACH(b, BURST) if (burst.inside[b]) burst.write(y, b, activated(p, burst.sums(b, residual != nullptr)));
}
"""

_ACTIVATE_GRADIENT = r"""
KERNEL(THREADS) activate_gradient(const Sizes p, const T* dy, const T* values, const T* residual, T* dx) {
  const Burst burst(p, values, residual);
  Vector<T, VECTOR> gradients[BURST];
  load_all<true>(gradients, dy, p.size, burst.at, burst.inside);
  EACH(b, BURST) if (burst.inside[b]) {
    Vector<Wide, VECTOR> wide;
    EACH(i, VECTOR) wide.at[i] = gradients[b].at[i];
    wide = through_activation(p, wide, burst.sums(b, residual != nullptr), p.from_result);
    EACH(i, VECTOR) gradients[b].at[i] = T(wide.at[i]);
    burst.write(dx, b, gradients[b]);
  }
}
"""


def activation_constants(epilogue: Epilogue) -> dict[str, int]:
    return {"ANY_ACTIVATION": epilogue.activation not in (Activation.IDENTITY, Activation.RELU)}


def activation_sizes(epilogue: Epilogue) -> Sizes:
    """Sizes are whole numbers, so the slope goes as the two halves of a float64."""
    low, high = struct.unpack("<II", struct.pack("<d", epilogue.slope))
    return {"activation": {"kind": epilogue.activation, "slope_low": low, "slope_high": high}}


def _in_bursts(
    device: CudaDevice, name: str, source: str, dtype: DType, size: int, epilogue: Epilogue, **sizes: int
) -> Launch:
    vector = widest_vector(dtype)
    return flat_launch(
        device,
        name,
        ACTIVATION + _BURSTS + source,
        dtype,
        count=ceil_div(size, BURST * vector),
        reach=size,
        constants={"BURST": BURST, "VECTOR": vector, **activation_constants(epilogue)},
        sizes={"size": size, **sizes, **activation_sizes(epilogue)},
    )


def plan(device: CudaDevice, problem: ActivationProblem) -> Kernel:
    return _in_bursts(device, "activate", _ACTIVATE, problem.dtype, problem.size, problem.epilogue)


def plan_gradient(device: CudaDevice, problem: ActivationGradientProblem) -> Kernel:
    dtype, size, epilogue, from_result = problem.dtype, problem.size, problem.epilogue, problem.from_result
    return _in_bursts(device, "activate_gradient", _ACTIVATE_GRADIENT, dtype, size, epilogue, from_result=from_result)
