"""Convolution on the CPU: choose a scheme, pack the weights for it, and run its kernel."""

from __future__ import annotations

import math
from functools import cache, cached_property

from ..._core.budget import counted
from ..._core.device import Kernel
from ..._core.problems import Axis, ConvProblem, FCProblem
from ..._core.types import BYTE, Array
from ..._core.verbose import announce
from ..._core.weights import Weights
from .. import fc
from ..compiled import Cpu, arrays
from ..compiled.threads import thread_count
from . import choice


def _pack(conv: choice.Conv, weights: Weights) -> Array | None:
    """None if the method refuses the weights."""
    if conv.refuses(weights.weight):
        return None
    packed = arrays.empty((conv.packed_bytes,), BYTE)
    return packed if conv.pack(weights.weight, weights.scale, packed) else None


class _Kernel:
    def __init__(self, cpu: Cpu, problem: ConvProblem, may_refuse: bool) -> None:
        self._cpu, self._problem, self._may_refuse = cpu, problem, may_refuse
        self._conv = choice.choose(cpu, with_long_rows(problem), may_refuse)
        shared = self._conv.for_threads(thread_count())
        announce(cpu, problem, shared, shared.tasks)

    @cached_property
    def _for_refused_weights(self) -> _Kernel:
        """First with a method that takes any weights, and then at full precision too."""
        problem = self._problem if self._may_refuse else self._problem._replace(fast=False)
        return counted(_Kernel(self._cpu, problem, may_refuse=False))

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        conv = self._conv.for_threads(thread_count())
        packed = weights.packed.get(conv.form, _pack, conv, weights) if weights.packed else _pack(conv, weights)
        if packed is None:
            self._for_refused_weights(x, weights, residual, y)
        else:
            conv(x, weights.weight, packed, weights.scale, weights.bias, residual, y)

    def bind(self, weights: Weights) -> Kernel:
        """For a layer's weights."""
        assert weights.packed
        conv, weight, scale, bias = self._conv, weights.weight, weights.scale, weights.bias
        packed = weights.packed.get(conv.form, _pack, conv, weights)
        if packed is None:
            return self._for_refused_weights.bind(weights)
        return lambda x, residual, y: conv.for_threads(thread_count())(x, weight, packed, scale, bias, residual, y)


def with_long_rows(problem: ConvProblem) -> ConvProblem:
    """The same problem, without the trailing axes that the filter merely passes along.

    Pointwise layers of few channels on small planes are then up to 1.9 times as fast.
    """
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


def _is_fully_connected(problem: ConvProblem) -> bool:
    """Whether each filter has several taps, and meets one whole sample in the order of its memory."""
    is_whole = all(
        axis.kernel == axis.size and axis.dilation == axis.out == 1 and not axis.before for axis in problem.axes
    )
    has_taps = any(axis.kernel > 1 for axis in problem.axes)
    return is_whole and has_taps and problem.groups == 1 and not (problem.x_channels_last or problem.placements)


def _plan_as_fc(cpu: Cpu, problem: ConvProblem) -> Kernel:
    """fc needs no packed weights, and can split the long sums. That is 2 to 3 times as fast for a small batch."""
    depth = problem.in_channels * math.prod(axis.size for axis in problem.axes)
    product = FCProblem(
        dtype=problem.dtype,
        rows=problem.batch,
        depth=depth,
        columns=problem.out_channels,
        epilogue=problem.epilogue,
        prepared=False,
        fast=problem.fast,
    )
    multiply, convolve = fc.plan(cpu, product), cache(lambda: counted(_Kernel(cpu, problem, may_refuse=True)))

    def kernel(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        if weights.scale is None:
            multiply(x, Weights(weights.weight.reshape(-1, depth).T, None, weights.bias), residual, y)
        else:
            convolve()(x, weights, residual, y)

    return kernel


def plan(cpu: Cpu, problem: ConvProblem) -> Kernel:
    if not problem.prepared and _is_fully_connected(problem):
        return _plan_as_fc(cpu, problem)
    return _Kernel(cpu, problem, may_refuse=True)
