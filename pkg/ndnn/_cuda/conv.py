"""Chooses a convolution's algorithm."""

from __future__ import annotations

from .._backend import ConvKernel, ConvProblem
from . import conv_direct, conv_gemm, winograd
from .conv_geometry import Geometry
from .device import Device


def plan(device: Device, problem: ConvProblem) -> ConvKernel:
    geometry = Geometry(problem)
    if conv_direct.suits(geometry):
        return conv_direct.plan(device, geometry)
    if winograd.pays(device, geometry):
        return winograd.plan(device, geometry)
    return conv_gemm.plan(device, geometry)
