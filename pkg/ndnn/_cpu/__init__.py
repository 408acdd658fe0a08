"""The CPU back end: NumPy arrays, and Cython kernels compiled for each instruction set."""

from __future__ import annotations

import importlib
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from .._backend import (
    WIDE,
    AffineKernel,
    Array,
    ConvKernel,
    ConvProblem,
    DType,
    FCKernel,
    FCProblem,
    NormProblem,
    PoolKernel,
    PoolProblem,
    StandardizeKernel,
)
from . import _runtime, conv, fc, norm, pool


def _chosen_isa() -> str:
    supported = _runtime.supported_isas()
    isa = os.environ.get("NDNN_ISA", "").strip().lower() or supported[-1]
    if isa not in supported:
        # Naming the package makes `python -m ndnn` print one line, not a traceback.
        raise ImportError(f"NDNN_ISA is {isa!r}; expected one that this CPU has: {', '.join(supported)}", name="ndnn")
    return isa


@cache
def _variant(family: str, isa: str, dtype: DType) -> Any:
    return importlib.import_module(f"{__name__}._{family}_{isa}_f{WIDE[dtype].itemsize * 8}")


class CpuBackend:
    name = "cpu"
    cached_bytes = 8 * 1024 * 1024
    is_ready = staticmethod(_runtime.is_ready)
    empty = staticmethod(_runtime.empty)
    dense = staticmethod(_runtime.dense)
    matrix = staticmethod(_runtime.matrix)

    def __init__(self, isa: str | None = None) -> None:
        self.isa = isa or _chosen_isa()

    def kernels(self, family: str, dtype: DType) -> Any:
        """The variant of pyx/_<family>.pyx for this instruction set that computes on `dtype`."""
        return _variant(family, self.isa, dtype)

    def selected(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def holds(self, value: object) -> bool:
        return type(value) is np.ndarray

    def view(self, tensor: Any) -> Array:
        return np.from_dlpack(tensor)

    def upload(self, array: Array) -> Array:
        return array

    store = download = upload

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative

    def span(self, array: Array) -> tuple[int, int]:
        return _runtime.span(array)

    def abs_max(self, array: Array) -> Array:
        return norm.abs_max(self.kernels("norm", array.dtype), array)

    def fold_norm(
        self, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
    ) -> tuple[Array, Array]:
        folded = self.empty(mean.shape, WIDE[dtype]), self.empty(mean.shape, WIDE[dtype])
        self.kernels("norm", dtype).fold(mean, var, scale, bias, epsilon, *folded)
        return folded

    def fc(self, problem: FCProblem) -> FCKernel:
        return fc.plan(self.kernels("product", problem.dtype), problem)

    def conv(self, problem: ConvProblem) -> ConvKernel:
        return conv.plan(self.kernels("product", problem.dtype), problem)

    def affine(self, problem: NormProblem) -> AffineKernel:
        return norm.plan_affine(self.kernels("norm", problem.dtype), problem)

    def standardize(self, problem: NormProblem) -> StandardizeKernel:
        return norm.plan_standardize(self.kernels("norm", problem.dtype), problem)

    def pool(self, problem: PoolProblem) -> PoolKernel:
        return pool.plan(self.kernels("pool", problem.dtype), problem)
