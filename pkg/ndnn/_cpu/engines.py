"""The product engines of pyx/product/, as the capsules that fc, convolution and attention take."""

from __future__ import annotations

from .._core.types import FLOAT32, WIDE, DType
from .compiled import Cpu, variant

ALWAYS_ROUND = False  # for tests: a fast problem takes the int16 engine wherever that applies, whatever it costs
ROUNDING_MARGIN = 1.12  # on the estimate of rounding's cost, so that an error in it does not make a call slower


def float_engine(cpu: Cpu, dtype: DType) -> object:
    return variant("float_engine", cpu.isa, dtype).engine


def rounding_engine(cpu: Cpu, dtype: DType) -> object | None:
    """The engine of fast precision, if there is one for this instruction set and type."""
    if cpu.isa == "baseline" or WIDE[dtype] != FLOAT32:
        return None
    return variant("int16_engine", cpu.isa, dtype).engine


def rounding_pays(rounded_cycles: float, full_cycles: float) -> bool:
    return ALWAYS_ROUND or ROUNDING_MARGIN * rounded_cycles < full_cycles
