"""A convolution's weights in the form that its scheme reads."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem
from ..._core.types import WIDE, Array
from ..._core.weights import Weights
from ..compiled import arrays
from ..compiled.conv import Filters, Kernels
from .scheme import Method, Scheme
from .slots import mixes_for

_THREADED_ELEMENTS = 20_000  # packing fewer takes a few microseconds


def filter_sizes(problem: ConvProblem) -> Filters:
    depth, height, width = (axis.kernel for axis in problem.axes)
    return Filters(
        groups=problem.groups,
        outputs=problem.out_channels // problem.groups,
        channels=problem.in_channels // problem.groups,
        depth=depth,
        height=height,
        width=width,
        storage=problem.dtype.num,
    )


class Packed(NamedTuple):
    values: Array | None  # or None if each task packs its own
    mixes: tuple[Array, ...] = ()  # for Winograd, the fields of `Mixes`
    amplitudes: Array | None = None  # how much each input channel counts in the result, for Winograd's guard


class Packer:
    """Makes what a scheme needs of the weights."""

    def __init__(self, kernels: Kernels, problem: ConvProblem, scheme: Scheme) -> None:
        self._kernels, self._method, self._wide = kernels, scheme.method, WIDE[problem.dtype]
        self._filters = filters = filter_sizes(problem)
        if scheme.method in (Method.DEPTHWISE, Method.STAGED_DEPTHWISE):
            filters["groups"], filters["outputs"] = 1, problem.groups
        panels = ceil_div(filters["outputs"], kernels.panel)
        self._shape = filters["groups"], panels, scheme.stored, filters["channels"], kernels.panel
        self._threaded = math.prod(self._shape) > _THREADED_ELEMENTS
        self._problem, self._scheme = problem, scheme
        self._mixes: tuple[Array, ...] = ()
        if scheme.method == Method.WINOGRAD:
            self._mixes = tuple(mixes_for(kernels, scheme.slot_layouts(), True, self._wide))
        self.key = scheme.method, *(axis.points for axis in scheme.axes[2:] if axis.window.kernel > 1)

    def _is_hand_made(self, weight: Array) -> bool:
        """Each phase is a filter of its own, and is judged by its first block."""
        phases, block = self._problem.phases, self._problem.block
        if phases == 1:
            return self._kernels.is_hand_made(self._filters, weight)
        one: Filters = {**self._filters, "outputs": block}
        return any(self._kernels.is_hand_made(one, weight[phase * block :]) for phase in range(phases))

    def __call__(self, weights: Weights) -> Packed | None:
        """None if the weights are unfit for Winograd."""
        kernels, filters, weight = self._kernels, self._filters, weights.weight
        if self._method == Method.PLANAR:
            return Packed(arrays.dense(weight, self._wide))
        if self._method == Method.DOTS:
            return Packed(weight)
        mixes, amplitudes, values = self._mixes, None, None
        if mixes:
            amplitudes = np.empty((filters["groups"], filters["channels"]), self._wide)
            if self._is_hand_made(weight) or not kernels.measure_amplitudes(
                filters, weight, weights.scale, amplitudes, weight.size > _THREADED_ELEMENTS
            ):
                return None
        if not self._scheme.packs_in_task:
            values = arrays.empty(self._shape, self._wide)
            kernels.pack(filters, weight, values, self._threaded, mixes)
        return Packed(values, mixes, amplitudes)
