"""Convolution on the CPU: choose a scheme, pack the weights for it, and run its kernel."""

from __future__ import annotations

from functools import cached_property

from ..._core.budget import counted
from ..._core.device import Kernel
from ..._core.problems import Axis, ConvProblem
from ..._core.types import Array
from ..._core.weights import Weights
from ..compiled import Cpu
from ..compiled.conv import Kernels, load
from ..compiled.threads import thread_count
from . import choice
from .tables import compile_scheme
from .weights import Packer

THREADED_CYCLES = 20_000  # a few times what it costs to hand work to a waiting thread


class _Kernel:
    def __init__(self, kernels: Kernels, problem: ConvProblem, winograd: bool) -> None:
        self._kernels, self._problem = kernels, problem
        scheme = choice.choose(kernels, problem, winograd)
        self._run = compile_scheme(kernels, problem, scheme, threaded=scheme.cycles > THREADED_CYCLES)
        self._pack = Packer(kernels, problem, scheme)

    @cached_property
    def _without_winograd(self) -> _Kernel:
        return counted(_Kernel(self._kernels, self._problem, winograd=False))

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        self.bind(weights)(x, residual, y)

    def bind(self, weights: Weights) -> Kernel:
        pack = self._pack
        packed = weights.packed.get(pack.key, pack, weights) if weights.packed else pack(weights)
        if packed is None:
            return self._without_winograd.bind(weights)
        run, weight, scale, bias = self._run, weights.weight, weights.scale, weights.bias
        return lambda x, residual, y: run(x, weight, *packed, scale, bias, residual, y, thread_count())


def with_long_rows(problem: ConvProblem) -> ConvProblem:
    """The same problem, without the trailing axes that the filter merely passes along."""
    if problem.placements:
        return problem
    axes = list(problem.axes)

    def is_plain(axis: Axis) -> bool:
        return axis.kernel == 1 and axis.before == 0 and axis.size == axis.out and (axis.stride == 1 or axis.size == 1)

    for _ in range(2):
        # A second long axis would come under Winograd, and so give a layer more forms to pack.
        if is_plain(axes[2]) and axes[2].size == 1 and 1 in (axes[0].kernel, axes[1].kernel):
            axes = [Axis(), *axes[:2]]
        elif is_plain(axes[2]) and is_plain(axes[1]):
            axes = [Axis(), axes[0], Axis(axes[1].size * axes[2].size, axes[1].size * axes[2].size)]
    if problem.x_channels_last and problem.y_channels_last and all(map(is_plain, axes)):
        pixels = problem.batch * axes[2].size
        return problem._replace(batch=1, axes=(Axis(), Axis(), Axis(pixels, pixels)))
    return problem._replace(axes=tuple(axes))


def plan(cpu: Cpu, problem: ConvProblem) -> Kernel:
    return _Kernel(load(cpu, problem.dtype), with_long_rows(problem), winograd=True)
