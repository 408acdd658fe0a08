"""Plans a step of AdamW."""

from __future__ import annotations

from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.problems import AdamWFactors, AdamWProblem
from .._core.types import Array
from .runtime.device import CudaDevice
from .runtime.launch import flat_launch, widest_vector

_ADAMW = r"""
// A thread has one vector of each array, and loads all four before it uses the first. The arrays may end inside one.
DEVICE Vector<T, VECTOR> read(const T* array, Index at, Index size) {
  if (at + VECTOR <= size) return load<VECTOR>(array + at);
  Vector<T, VECTOR> part = {};
  EACH(i, VECTOR) if (at + i < size) part.at[i] = array[at + i];
  return part;
}

DEVICE void write(T* array, Index at, Index size, const Vector<T, VECTOR>& vector) {
  if (at + VECTOR <= size) store(array + at, vector);
  else EACH(i, VECTOR) if (at + i < size) array[at + i] = vector.at[i];
}

KERNEL(THREADS) adamw(const Sizes p, T* parameters, const T* gradients, T* means, T* vars, double shrink, double beta1,
                      double beta2, double rate, double root_gain, double epsilon) {
  const Index at = thread_number() * VECTOR;
  if (at >= p.size) return;
  const Vector<T, VECTOR> gradient = read(gradients, at, p.size);
  Vector<T, VECTOR> parameter = read(parameters, at, p.size);
  Vector<T, VECTOR> mean = read(means, at, p.size), var = read(vars, at, p.size);
  EACH(i, VECTOR) {
    mean.at[i] = T(beta1) * mean.at[i] + T(1 - beta1) * gradient.at[i];
    var.at[i] = T(beta2) * var.at[i] + T(1 - beta2) * gradient.at[i] * gradient.at[i];
    const T direction = mean.at[i] / (sqrt(var.at[i]) * T(root_gain) + T(epsilon));
    parameter.at[i] = T(shrink) * parameter.at[i] - T(rate) * direction;
  }
  write(parameters, at, p.size, parameter);
  write(means, at, p.size, mean);
  write(vars, at, p.size, var);
}
"""


def plan(device: CudaDevice, problem: AdamWProblem) -> Kernel:
    vector = widest_vector(problem.dtype)
    launch = flat_launch(
        device,
        "adamw",
        _ADAMW,
        problem.dtype,
        count=ceil_div(problem.size, vector),
        reach=problem.size,
        constants={"VECTOR": vector},
        sizes={"size": problem.size},
    )

    def kernel(parameter: Array, gradient: Array, mean: Array, var: Array, factors: AdamWFactors, /) -> None:
        launch(parameter, gradient, mean, var, *factors)

    return kernel
