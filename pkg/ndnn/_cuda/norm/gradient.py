"""Plans the norms' gradient, and the sum of each channel, which is its first half."""

from __future__ import annotations

from ..._core.device import Kernel
from ..._core.epilogue import PLAIN
from ..._core.problems import AffineProblem, ChannelSumProblem, GradientArrays, KnownMoments, NormGradientProblem
from ..._core.types import FLOAT64, WIDE, Array
from ..runtime.device import CudaDevice
from ..runtime.launch import BURST, Divisor
from ..runtime.teams import USUAL_TEAM, Teams
from . import gradient_source as source
from .parameters import parameter_formats
from .walk import MAP_THREADS, walk_to_map, walk_to_sum

_SUMS_WORDS, _TERMS_WORDS = 3, 5  # fields in the kernels' ChannelSums and Terms


def plan_gradient(device: CudaDevice, problem: NormGradientProblem) -> Kernel:
    dtype, shape, group = problem.dtype, problem.shape, problem.group
    layout = AffineProblem(dtype=dtype, shape=shape, epilogue=PLAIN, rectifies=problem.rectifies)
    planes = shape.samples * shape.channels
    walk = walk_to_sum(device, layout)
    map_walk, bursts = walk_to_map(device, layout)
    sizes = {
        "group": Divisor(group),
        "group_elements": shape.outer * group * shape.inner,
        "terms_step": shape.channels if shape.samples > 1 else 0,
    }
    walk.sizes |= sizes
    map_walk.sizes |= sizes
    teams = walk.teams().split_to_fill()
    parts = teams.splits * max(walk.rows, 1)
    measure = walk.launch("partial_sums", source.PARTIAL_SUMS, teams, LARGEST_TEAM=USUAL_TEAM)
    merge = Teams.whole(device, planes, parts).launch(
        "merge_sums", source.MERGE_SUMS, dtype, walk.reach, {}, walk.sizes
    )
    merge_groups = Teams.whole(device, planes // group, group).launch(
        "group_sums", source.GROUP_SUMS, dtype, walk.reach, {}, walk.sizes
    )
    map_teams = map_walk.teams().split(bursts * BURST, MAP_THREADS)
    apply = map_walk.launch("input_gradient", source.INPUT_GRADIENT, map_teams, LARGEST_TEAM=MAP_THREADS)

    def gradient(
        dy: Array, x: Array, y: Array | None, moments: KnownMoments, scale: Array | None, out: GradientArrays, /
    ) -> None:
        formats = parameter_formats(shape.channels, moments.mean, moments.var, scale, None)
        given = moments.invstd, moments.mean, moments.var, scale, None, formats, moments.epsilon
        own_moments = moments.invstd is not None
        partial = terms = None
        if own_moments or out.scale is not None or out.bias is not None:
            partial = device.empty((planes * parts, _SUMS_WORDS), FLOAT64)
            measure(dy, x if own_moments or out.scale is not None else None, y, partial, *given)
        if out.x is not None or out.residual is not None:
            terms = device.empty((planes, _TERMS_WORDS), WIDE[dtype])
        totals = device.empty((planes, _SUMS_WORDS), FLOAT64) if group > 1 else None
        merge(partial, totals, out.scale, out.bias, terms, *given)
        if totals is not None:
            merge_groups(totals, out.scale, out.bias, terms, *given)
        if terms is not None:
            apply(dy, x if own_moments or problem.rectifies else None, y, terms, out.x, out.residual)

    return gradient


def plan_channel_sum(device: CudaDevice, problem: ChannelSumProblem) -> Kernel:
    gradient = plan_gradient(device, NormGradientProblem(dtype=problem.dtype, shape=problem.shape))
    return lambda x, sums: gradient(x, x, None, KnownMoments(), None, GradientArrays(bias=sums))
