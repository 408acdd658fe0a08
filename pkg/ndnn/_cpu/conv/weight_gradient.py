"""A convolution's weight gradient on the CPU. pyx/conv/gradient/ has its methods."""

from __future__ import annotations

from functools import cached_property

from ..._core.budget import counted
from ..._core.device import Kernel
from ..._core.epilogue import PLAIN
from ..._core.problems import WeightGradientProblem
from ..._core.types import BYTE, Array
from ..._core.verbose import announce
from ..compiled import Cpu, arrays, variant
from ..compiled.threads import thread_count
from .choice import Conv, cheaper, searches_for
from .forward import with_long_rows


def choose(cpu: Cpu, problem: WeightGradientProblem, may_refuse: bool, wanted: int = -1) -> Conv:
    """The cheapest scheme, or that with the number `wanted`. Unless `may_refuse`, it takes any data."""
    conv = with_long_rows(problem.conv._replace(epilogue=PLAIN, prepared=True))
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels  # its loop is no product of the engine
    conv = conv._replace(fast=conv.fast and may_refuse and not is_depthwise)
    plan_gradient = variant("conv", cpu.isa, conv.dtype).WeightGradient
    return cheaper(*[plan_gradient(search, may_refuse, wanted) for search in searches_for(cpu, conv)])


class _Kernel:
    def __init__(self, cpu: Cpu, problem: WeightGradientProblem, may_refuse: bool) -> None:
        self._cpu, self._problem = cpu, problem
        self._gradient = choose(cpu, problem, may_refuse)
        shared = self._gradient.for_threads(thread_count())
        announce(cpu, problem, shared, shared.tasks)

    @cached_property
    def _for_any_data(self) -> _Kernel:
        return counted(_Kernel(self._cpu, self._problem, may_refuse=False))

    def __call__(self, x: Array, dy: Array, dweight: Array, /) -> None:
        gradient = self._gradient.for_threads(thread_count())
        if not gradient(x, dy, dweight, arrays.empty((gradient.work_bytes,), BYTE)):
            self._for_any_data(x, dy, dweight)


def plan(cpu: Cpu, problem: WeightGradientProblem) -> Kernel:
    return _Kernel(cpu, problem, may_refuse=True)
