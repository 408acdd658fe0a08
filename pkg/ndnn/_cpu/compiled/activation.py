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
    from_result: bool
    threaded: bool


class Activate(Protocol):
    forward: Kernel
    backward: Kernel


class Kernels(Protocol):
    def Activate(self, plan: Plan, /) -> Activate: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("activation", cpu.isa, dtype)
