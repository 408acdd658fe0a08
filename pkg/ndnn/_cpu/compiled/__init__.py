"""The modules that are compiled from pyx/, and their types.

One that is built once has a stub here. A family of kernels is built for each instruction set and compute type, so it
has a protocol here instead, and a `load` that picks the variant. Its plan is a TypedDict, which Cython reads into the
struct of the same name.
"""

from __future__ import annotations

import importlib
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from ..._core.types import WIDE, DType

if TYPE_CHECKING:  # the core imports this package
    from ..._core.epilogue import Epilogue


class Cpu(Protocol):
    """All that a planner needs of the device."""

    isa: str


class Activation(TypedDict):
    kind: int
    slope: float


def activation_of(epilogue: Epilogue) -> Activation:
    return Activation(kind=epilogue.activation, slope=epilogue.slope)


@cache
def variant(family: str, isa: str, dtype: DType) -> Any:
    """The build of `family` that computes on the storage type `dtype`."""
    return importlib.import_module(f"{__name__}.{family}_{isa}_f{WIDE[dtype].itemsize * 8}")
