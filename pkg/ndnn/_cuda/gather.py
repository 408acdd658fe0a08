"""Weighted gathers, for resizing and the gradients of resizing and pooling. A maximum's indices mask its taps."""

from __future__ import annotations

import math

from .._core.device import Kernel
from .._core.gather import Gather, GatherProblem, finding_indices, window_gathers
from .._core.geometry import ceil_div
from .._core.problems import MaxPoolGradientProblem
from . import gather_source
from .axes import farthest, window_sizes
from .machine import BUSY_THREADS
from .runtime.device import CudaDevice
from .runtime.launch import Divisor, Launch, Sizes, flat_launch, vector_for
from .runtime.teams import Teams, lanes_in_a_line, power_of_two

_MOST_HELD_TAPS = 4  # along an axis, for a thread to keep their weights in registers
_MOST_PLANES = 8  # that one thread takes, to repay working out its weights
_WAVES = 4  # times the threads that keep the device busy, before any takes a second plane
_BEYOND = 5  # elements: how far past the ends of an axis the arithmetic of a filter looks
_STEPS = 64  # of one member of a team, to repay finding its taps


def _axis_sizes(gather: Gather) -> Sizes:
    axis = gather.axis
    return {
        **window_sizes(axis, gather.exclusive),
        "rule": gather.rule,
        "step": Divisor(gather.step),
        "unit": Divisor(gather.unit),
        "ahead": max(gather.start, 0),
        "behind": max(-gather.start, 0),
        "sources": gather.sources,
        "targets": Divisor(gather.targets),
        "most_taps": Divisor(gather.most_taps),
        "filter": gather.filter,
        "width": gather.width,
        "radius": gather.radius,
        "span": axis.span,
        "by_stride": Divisor(axis.stride),
        "tap_step": Divisor(gather.tap_step),
        "common": Divisor(math.gcd(axis.dilation, axis.stride)),
        "stride_inverse": gather.stride_inverse,
    }


def _reach(problem: GatherProblem) -> int:
    gathers = problem.gathers
    pixels = max(math.prod(each.sources for each in gathers), math.prod(each.targets for each in gathers))
    products = (max(2 * (each.axis.size + _BEYOND) * (each.axis.out + _BEYOND), each.tap_step**2) for each in gathers)
    elements = (problem.outer + _MOST_PLANES) * pixels * problem.inner
    return max(elements, farthest(tuple(each.axis for each in gathers)), *products)


def _launch(device: CudaDevice, problem: GatherProblem, maximum: bool) -> Launch:
    dtype, gathers = problem.dtype, problem.gathers
    channels, pixels = vector_for(dtype, problem.inner), math.prod(gather.targets for gather in gathers)
    vectors, taps = problem.inner // channels, [gather.most_taps for gather in gathers]
    constants = {
        "CHANNELS": channels,
        "MAXIMUM": maximum,
        "FILTERS": any(gather.filter for gather in gathers),
        "BOOLEAN": dtype.kind == "b",
        "WIDENS": problem.widens,
    }
    sizes: Sizes = {
        **{name: _axis_sizes(gather) for name, gather in zip("dhw", gathers, strict=True)},
        "outer": problem.outer,
        "inner": problem.inner,
    }
    if max(taps) > _MOST_HELD_TAPS:
        lanes = lanes_in_a_line(dtype, channels)
        teams = Teams.whole(device, problem.outer * pixels, math.prod(taps), vectors, lanes, steps_each=_STEPS)
        return teams.launch("gather_teams", gather_source.GATHER_TEAMS, dtype, _reach(problem), constants, sizes)
    waves = problem.outer * pixels * vectors // (device.processors * BUSY_THREADS)
    planes = max(min(waves // _WAVES, _MOST_PLANES, problem.outer), 1)
    return flat_launch(
        device,
        "gather_few",
        gather_source.GATHER_FEW,
        dtype,
        count=ceil_div(problem.outer, planes) * pixels * vectors,
        reach=_reach(problem),
        constants=constants | {"TAPS": power_of_two(max(taps))},
        sizes={**sizes, "vectors": Divisor(vectors), "planes": planes, "volume": gathers[0] != Gather()},
    )


def plan(device: CudaDevice, problem: GatherProblem) -> Kernel:
    launch = _launch(device, problem, maximum=False)
    return lambda source, target: launch(source, None, target)


def plan_max_gradient(device: CudaDevice, problem: MaxPoolGradientProblem) -> Kernel:
    pool = problem.pool
    windows = GatherProblem(dtype=pool.dtype, outer=pool.outer, gathers=tuple(window_gathers(pool)), inner=pool.inner)
    launch = _launch(device, windows, maximum=True)
    return finding_indices(device, pool, lambda dy, x, indices, dx: launch(dy, indices, dx))
