"""Chooses the algorithm for a convolution's weight gradient.

Each element is a sum over all the pixels of the batch, and there are few elements. So every algorithm cuts the pixels
into splits, which blocks sum side by side, and a last launch adds the splits in a fixed order.
"""

from __future__ import annotations

from ...._core.device import Kernel
from ...._core.problems import WeightGradientProblem
from ...runtime.device import CudaDevice
from ..direct import is_narrow
from ..shape import ConvShape
from . import direct, gemm, winograd


def plan(device: CudaDevice, problem: WeightGradientProblem) -> Kernel:
    shape = ConvShape(problem.conv)
    if is_narrow(shape):
        return direct.plan(device, shape)
    product = gemm.plan(device, shape)
    return winograd.plan(device, shape, if_spoilt=product) if winograd.pays(device, shape) else product
