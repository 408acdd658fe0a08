"""The modules that are compiled from pyx/, and their types.

One that is built once has a stub here. A family of kernels is built for each instruction set and compute type, and
`variant` picks one. Its plan is a dict, which Cython reads into a struct, and refuses if a field is missing.
"""

from __future__ import annotations

import importlib
from collections.abc import Hashable
from functools import cache
from typing import Any, Protocol, TypeAlias

from ..._core.epilogue import Epilogue
from ..._core.types import WIDE, DType

Kernels: TypeAlias = Any  # one variant of a family's module


class Cpu(Hashable, Protocol):
    """All that a planner needs of the device."""

    isa: str


def activation_of(epilogue: Epilogue) -> dict[str, Any]:
    """The struct `Activation`."""
    return {"kind": epilogue.activation, "slope": epilogue.slope}


@cache
def variant(family: str, isa: str, dtype: DType) -> Kernels:
    """The build of `family` that computes on the storage type `dtype`."""
    return importlib.import_module(f"{__name__}.{family}_{isa}_f{WIDE[dtype].itemsize * 8}")
