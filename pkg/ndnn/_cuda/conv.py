"""Chooses a convolution's algorithm."""

from __future__ import annotations

from .._backend import ConvKernel, ConvProblem
from . import conv_direct, conv_gemm
from .conv_geometry import Geometry
from .device import Device


def plan(device: Device, problem: ConvProblem) -> ConvKernel:
    geometry = Geometry(problem)
    return (conv_direct if conv_direct.suits(geometry) else conv_gemm).plan(device, geometry)
