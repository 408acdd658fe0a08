"""The adjoint of a convolution as ordinary convolutions, one for each phase of the stride.

With a stride of 2, the even elements of x meet only the even taps, and the odd elements only the odd ones. So each of
these phases gets its gradient from an ordinary convolution of stride 1, by its own taps in reverse order, and writes it
to every second element of the result. No zeros are inserted, and each device's convolution serves as it is.

If the stride divides the kernel, as 2 does 4, every phase has as many taps and reads the same windows. Then the phases
can be *merged*: they become more output channels of one convolution, which reads its input and writes its result once.
That gains 10 to 30%.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import PLAIN
from ..._core.geometry import Layout, ceil_div
from ..._core.problems import AffineProblem, Axis, ConvProblem, Placement
from ..._core.types import Array
from ..._core.weights import Memo, Weights
from ..norm.forward import norm_shape

_MOST_MERGED = 16  # phases, since a task may have to hold them all
_WORTH_WEAVING = 16  # channels read, to repay weaving the phases of a lone plane in one lane of each vector


class AxisPhase(NamedTuple):
    taps: slice  # of the convolution's filter, last first; if merged, of its runs of one tap for each phase
    axis: Axis
    placement: Placement


def _axis_phases(axis: Axis) -> Iterator[AxisPhase]:
    """Those that some tap reaches. Taps that are `period` apart reach the same one."""
    stride, dilation = axis.stride, axis.dilation
    period = stride // math.gcd(stride, dilation)
    for first_tap in range(min(period, axis.kernel)):
        taps = range(first_tap, axis.kernel, period)[::-1]
        start = (first_tap * dilation - axis.before) % stride
        if start < axis.size:
            phase = Axis(
                size=axis.out,
                out=ceil_div(axis.size - start, stride),
                kernel=len(taps),
                dilation=period * dilation // stride if len(taps) > 1 else 1,
                before=(taps[0] * dilation - axis.before - start) // stride,
            )
            yield AxisPhase(
                taps=slice(taps[0], None, -period),
                axis=phase._replace(after=phase.out - 1 + phase.span - phase.size - phase.before),
                placement=Placement(size=axis.size, start=start, step=stride if phase.out > 1 else 1),
            )


def _merged_phases(axis: Axis) -> AxisPhase:
    """The first and the last output may have only some of their phases in the result."""
    stride, kernel, start = axis.stride, axis.kernel // axis.stride, -(axis.before % axis.stride)
    out, before = ceil_div(axis.size - start, stride), kernel - 1 - axis.before // stride
    return AxisPhase(
        taps=slice(None, None, -1),
        axis=Axis(size=axis.out, out=out, kernel=kernel, before=before, after=out - 1 + kernel - axis.out - before),
        placement=Placement(size=axis.size, start=start, step=stride, phases=stride),
    )


def phases_by_axis(device: Device, conv: ConvProblem) -> list[list[AxisPhase]]:
    """Axes are merged from the last, whose phases are neighbours in memory."""
    is_lone_plane = conv.in_channels == 1 and not conv.x_channels_last
    pays = not is_lone_plane or conv.out_channels >= _WORTH_WEAVING
    can_merge = device.merges_phases and conv.groups == 1 and pays
    by_axis, merged = [], 1
    for axis in reversed(conv.axes):
        divides = axis.stride > 1 and axis.kernel % axis.stride == 0 and axis.dilation == 1
        if can_merge and divides and merged * axis.stride <= _MOST_MERGED:
            merged *= axis.stride
            by_axis.append([_merged_phases(axis)])
        else:
            by_axis.append(list(_axis_phases(axis)))
    return by_axis[::-1]


def _in_blocks(weight: Array, problem: ConvProblem) -> Array:
    """Merged filters, from the order (phase, channel) to the one that the problem asks for."""
    channels = np.arange(problem.out_channels) % (problem.out_channels // problem.phases)
    return weight[np.argsort(channels // problem.block, kind="stable")]


class Phase(NamedTuple):
    taps: tuple[slice, ...]
    problem: ConvProblem
    kernel: Kernel


class Phases:
    """A kernel for each phase."""

    def __init__(self, device: Device, conv: ConvProblem) -> None:
        self._device, self._conv, self._phases = device, conv, []
        pixels, covered = math.prod(axis.size for axis in conv.axes), 0
        for axes in itertools.product(*phases_by_axis(device, conv)) if conv.batch else ():
            phases = math.prod(each.placement.phases for each in axes)
            outputs = math.prod(each.placement.size if each.placement.phases > 1 else each.axis.out for each in axes)
            problem = conv._replace(
                in_channels=conv.out_channels,
                out_channels=conv.in_channels * phases,
                axes=tuple(each.axis for each in axes),
                x_channels_last=conv.y_channels_last,
                y_channels_last=conv.x_channels_last,
                placements=tuple(each.placement for each in axes) if outputs < pixels or phases > 1 else None,
            )
            taps = tuple(each.taps for each in axes)
            self._phases.append(Phase(taps=taps, problem=problem, kernel=make_kernel(device, problem)))
            covered += outputs
        self.has_gaps = bool(conv.batch) and covered < pixels  # elements that no tap reaches
        if self.has_gaps:
            shape = norm_shape(Layout(conv.batch, conv.in_channels, (pixels,), conv.x_channels_last), per_sample=False)
            self._finish_gaps = make_kernel(
                device, AffineProblem(dtype=conv.dtype, shape=shape, epilogue=conv.epilogue)
            )

    def _phase_weights(self, weights: Weights, phase: Phase) -> Weights:
        """The convolution's weight with the phase's taps, and with each group's inputs and outputs exchanged."""
        conv, problem = self._conv, phase.problem
        merged = [place.phases for place in problem.placements] if problem.placements else [1, 1, 1]
        runs = [(axis.kernel // phases, phases) for axis, phases in zip(conv.axes, merged, strict=True)]
        view = weights.weight.reshape(conv.groups, -1, conv.in_channels // conv.groups, *itertools.chain(*runs))
        # To (groups, *phases, the adjoint's outputs, its inputs, *taps).
        view = view.transpose(0, 4, 6, 8, 2, 1, 3, 5, 7)[(..., *phase.taps)]
        weight = self._device.dense(view, conv.dtype).reshape(problem.out_channels, *view.shape[-4:])
        if problem.phases > 1 and problem.block < conv.in_channels:
            weight = _in_blocks(weight, problem)
        if weights.packed is None:
            return Weights(weight, None, weights.bias)
        return Weights(self._device.store(self._device.download(weight)), None, weights.bias, Memo())

    def write_reached(self, dy: Array, weights: Weights, residual: Array | None, dx: Array, /) -> None:
        """Write all of `dx` but the gaps."""
        for phase in self._phases:
            if weights.packed is None:
                own = self._phase_weights(weights, phase)
            else:
                key = tuple((taps.start, taps.step) for taps in phase.taps)
                own = weights.packed.get(key, self._phase_weights, weights, phase)
            phase.kernel(dy, own, residual, dx)

    def write(self, dy: Array, weights: Weights, residual: Array | None, dx: Array, /) -> None:
        """If there are gaps, `dx` must not overlap the residual."""
        if self.has_gaps:
            with self._device.selected():
                dx.view("u1").fill(0)  # NumPy clears bytes fastest
            if weights.bias is not None or residual is not None or self._conv.epilogue != PLAIN:
                self._finish_gaps(dx, None, None, None, weights.bias, 0.0, residual, dx)
        self.write_reached(dy, weights, residual, dx)
