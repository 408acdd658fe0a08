"""The CPU's memory, and the instruction set that its kernels use."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from .._core.device import AdjointPrices
from .._core.types import Array
from .compiled import arrays, cpu
from .planners import PLANNERS

# Fitted to the times of both ways on 3,000 random shapes, on one Zen 5 core.
_ADJOINT_PRICES = AdjointPrices(
    phase=900_000,
    weight=50,
    staged=17,
    placed=20,
    broadcast=1.2,
    skips_padding=True,
    short_sum=44,
    start=160_000,
    read=11,
    product=1.1,
    addition=160,
    row=1.2,
    pixel=260,
    result=43,
)


def _chosen_isa() -> str:
    supported = cpu.supported_isas
    isa = os.environ.get("NDNN_ISA", "").strip().lower() or supported[-1]
    if isa not in supported:
        # Naming the package makes `python -m ndnn` print one line, not a traceback.
        raise ImportError(f"NDNN_ISA is {isa!r}; expected one that this CPU has: {', '.join(supported)}", name="ndnn")
    return isa


class CpuDevice:
    name = "cpu"
    planners = PLANNERS
    merges_phases = True
    widens_weights = True
    adjoint_prices = _ADJOINT_PRICES
    is_ready = staticmethod(arrays.is_ready)
    empty = staticmethod(arrays.empty)
    copy = staticmethod(arrays.copy)
    dense = staticmethod(arrays.dense)
    matrix = staticmethod(arrays.matrix)
    span = staticmethod(arrays.span)

    def __init__(self, isa: str | None = None) -> None:
        self.isa = isa or _chosen_isa()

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
