"""The types of pyx/activation/activation.pyx."""

from __future__ import annotations

from typing import Protocol, TypedDict

from ..._core.device import Kernel
from ..._core.types import DType
from . import Activation, Cpu, variant


class Plan(TypedDict):
    size: int
    task_size: int
    storage: int
    activation: Activation
    threaded: bool


class Kernels(Protocol):
    def Activate(self, plan: Plan, /) -> Kernel: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("activation", cpu.isa, dtype)
