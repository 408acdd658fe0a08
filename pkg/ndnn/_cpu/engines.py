"""The product engines of pyx/product/, as the capsules that fc and convolution take."""

from __future__ import annotations

from .._core.types import DType
from .compiled import Cpu, variant


def float_engine(cpu: Cpu, dtype: DType) -> object:
    return variant("float_engine", cpu.isa, dtype).engine
