"""A convolution's adjoint by one product and a scatter. pyx/conv/scatter.pxd has the algorithm."""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.problems import Axis, ConvProblem, ScatterProblem
from ..._core.types import Array
from ..._core.verbose import announce
from ..._core.weights import Weights
from ..compiled import Cpu, variant
from .choice import new_search


def _with_long_rows(conv: ConvProblem) -> ConvProblem:
    """Where a window spans the whole width, its rows are one run of taps. That halves the time of a 7x7 scatter."""
    for _ in range(2):
        depth, height, width = conv.axes
        is_whole = width.kernel == width.size and width.out == width.dilation == 1 and not width.before
        if not is_whole or height.dilation > 1:
            break
        lengths = {name: getattr(height, name) * width.size for name in ("size", "kernel", "stride", "before", "after")}
        conv = conv._replace(axes=(Axis(), depth, height._replace(**lengths)))
    return conv


def plan(cpu: Cpu, problem: ScatterProblem) -> Kernel:
    scatter = variant("conv", cpu.isa, problem.conv.dtype).Scatter(new_search(cpu, _with_long_rows(problem.conv)))
    announce(cpu, problem, scatter, scatter.tasks)

    def kernel(dy: Array, weights: Weights, residual: Array | None, dx: Array, /) -> None:
        scatter(dy, weights.weight, weights.bias, residual, dx)

    return kernel
