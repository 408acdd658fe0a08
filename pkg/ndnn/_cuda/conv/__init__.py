"""Chooses a convolution's algorithm."""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.problems import ConvProblem
from ..runtime.device import CudaDevice
from . import direct, gemm, hand_made, winograd
from .shape import ConvShape


def plan(device: CudaDevice, problem: ConvProblem) -> Kernel:
    shape = ConvShape(problem)
    if direct.suits(shape):
        return direct.plan(device, shape)
    product = gemm.plan(device, shape)
    if winograd.pays(device, shape):
        return hand_made.plan_choice(device, shape, if_hand_made=product, if_learned=winograd.plan(device, shape))
    return product
