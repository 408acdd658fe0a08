"""Chooses a convolution's algorithm."""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.problems import ConvProblem
from ..runtime.device import Device
from . import direct as conv_direct
from . import gemm as conv_gemm
from . import hand_made, winograd
from .geometry import Geometry


def plan(device: Device, problem: ConvProblem) -> Kernel:
    geometry = Geometry(problem)
    if conv_direct.suits(geometry):
        return conv_direct.plan(device, geometry)
    product = conv_gemm.plan(device, geometry)
    if winograd.pays(device, geometry):
        return hand_made.plan_choice(device, geometry, if_hand_made=product, if_learned=winograd.plan(device, geometry))
    return product
