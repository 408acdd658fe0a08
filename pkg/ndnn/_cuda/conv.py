"""Chooses a convolution's algorithm."""

from __future__ import annotations

from .._backend import ConvKernel, ConvProblem
from . import conv_direct, conv_gemm, hand_made, winograd
from .conv_geometry import Geometry
from .device import Device


def plan(device: Device, problem: ConvProblem) -> ConvKernel:
    geometry = Geometry(problem)
    if conv_direct.suits(geometry):
        return conv_direct.plan(device, geometry)
    product = conv_gemm.plan(device, geometry)
    if winograd.pays(device, geometry):
        return hand_made.plan_choice(device, geometry, if_hand_made=product, if_learned=winograd.plan(device, geometry))
    return product
