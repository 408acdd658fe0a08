"""The CUDA back end: CuPy arrays, and kernels that NVRTC compiles from source strings when they are first called."""

from __future__ import annotations

from .._backend import (
    AffineKernel,
    Array,
    Backend,
    ConvKernel,
    ConvProblem,
    DType,
    FCKernel,
    FCProblem,
    Memo,
    NormProblem,
    PoolKernel,
    PoolProblem,
    StandardizeKernel,
)
from . import conv, fc, norm, pool
from .device import Device


class CudaBackend(Device):
    cached_bytes = 2**62  # filling the device matters more

    def abs_max(self, array: Array) -> Array:
        return pool.abs_max(self, array)

    def fold_norm(
        self, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
    ) -> tuple[Array, Array]:
        return norm.fold(self, mean, var, scale, bias, epsilon, dtype)

    def fc(self, problem: FCProblem) -> FCKernel:
        return fc.plan(self, problem)

    def conv(self, problem: ConvProblem) -> ConvKernel:
        return conv.plan(self, problem)

    def affine(self, problem: NormProblem) -> AffineKernel:
        return norm.plan_affine(self, problem)

    def standardize(self, problem: NormProblem) -> StandardizeKernel:
        return norm.plan_standardize(self, problem)

    def pool(self, problem: PoolProblem) -> PoolKernel:
        return pool.plan(self, problem)


_backends = Memo()


def backend_for(index: int) -> Backend:
    return _backends.get(index, CudaBackend, index)
