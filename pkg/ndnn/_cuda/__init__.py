"""The CUDA back end: CuPy arrays, and kernels that NVRTC compiles from source strings when they are first called."""

from __future__ import annotations

from .._core.device import Device, Kernel
from .._core.problems import ConvProblem, FCProblem, NormProblem, PoolProblem
from .._core.types import Array, DType
from .._core.weights import Memo
from . import conv, fc, norm, pool
from .runtime.device import Device


class CudaBackend(Device):
    cached_bytes = 2**62  # filling the device matters more

    def abs_max(self, array: Array) -> Array:
        return pool.abs_max(self, array)

    def fold_norm(
        self, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
    ) -> tuple[Array, Array]:
        return norm.fold(self, mean, var, scale, bias, epsilon, dtype)

    def fc(self, problem: FCProblem) -> Kernel:
        return fc.plan(self, problem)

    def conv(self, problem: ConvProblem) -> Kernel:
        return conv.plan(self, problem)

    def affine(self, problem: NormProblem) -> Kernel:
        return norm.plan_affine(self, problem)

    def standardize(self, problem: NormProblem) -> Kernel:
        return norm.plan_standardize(self, problem)

    def pool(self, problem: PoolProblem) -> Kernel:
        return pool.plan(self, problem)


_backends = Memo()


def backend_for(index: int) -> Backend:
    return _backends.get(index, CudaBackend, index)
