"""Plans softmax, layer and RMS norm, and their gradients."""

from __future__ import annotations

from typing import Any

from ..._core.device import Kernel
from ..._core.epilogue import PLAIN
from ..._core.problems import (
    AffineProblem,
    LayerNormGradientProblem,
    LayerNormProblem,
    LineShape,
    NormShape,
    SoftmaxGradientProblem,
    SoftmaxProblem,
    StatsArrays,
)
from ..._core.types import FLOAT64, WIDE, Array, DType
from ..machine import WARP
from ..norm.walk import Walk
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Launch, widest_vector
from ..runtime.teams import USUAL_TEAM, Teams
from . import source

_MOST_SPLITS = 1024  # since each team of a split line reads the items of all the others
_MAP_WORDS, _PAIR_WORDS = 3, 2  # fields in the kernels' Map and Pairs<1>


def _divided(teams: Teams) -> Teams:
    teams = teams._replace(members=min(teams.members, USUAL_TEAM // teams.lanes)).split_if_long()
    return teams._replace(splits=min(teams.splits, _MOST_SPLITS))


class _Passes:
    """Launches a kernel once, or if its lines are split, once for each pass and once more."""

    def __init__(self, launch: Launch, teams: Teams, item_words: int) -> None:
        self._launch, self._device, self.is_split = launch, teams.device, teams.splits > 1
        self._words = teams.jobs * teams.splits * teams.width * item_words

    def __call__(self, passes: int, *arguments: Any) -> None:
        partial = self._device.empty((passes, self._words), FLOAT64) if self.is_split else None
        for stage in range(passes + 1 if self.is_split else 1):
            self._launch(*arguments, partial, stage)


def _over_lines(device: CudaDevice, name: str, code: str, dtype: DType, shape: LineShape, **constants: int) -> _Passes:
    by_column = shape.inner > 1
    if by_column:
        as_norm = NormShape(samples=shape.outer, outer=shape.length, channels=shape.inner, inner=1)
    else:
        as_norm = NormShape(samples=shape.outer, outer=1, channels=1, inner=shape.length)
    walk = Walk(device, AffineProblem(dtype=dtype, shape=as_norm, epilogue=PLAIN), rows=int(by_column))
    teams = _divided(walk.teams())
    words = 1 + 3 * (widest_vector(dtype) if by_column else 1)  # of the largest item, which is Measured
    return _Passes(walk.launch(name, code, teams, LARGEST_TEAM=USUAL_TEAM, ITEM_WORDS=words, **constants), teams, words)


def plan_softmax(device: CudaDevice, problem: SoftmaxProblem) -> Kernel:
    run = _over_lines(device, "softmax", source.SOFTMAX, problem.dtype, problem.shape)
    return lambda x, y: run(2, int(problem.log), 0, None, x, y)


def plan_softmax_gradient(device: CudaDevice, problem: SoftmaxGradientProblem) -> Kernel:
    run = _over_lines(device, "softmax", source.SOFTMAX, problem.dtype, problem.shape)
    passes = 1 if problem.from_result else 2
    return lambda dy, values, dx: run(passes, int(problem.log), int(problem.from_result), dy, values, dx)


def _plan_layer_norm_lines(device: CudaDevice, problem: LayerNormProblem | LayerNormGradientProblem) -> Kernel:
    """It takes the kernel's arguments, from `dy` to `kept_maps`."""
    run = _over_lines(
        device, "layer_norm", source.LAYER_NORM, problem.dtype, problem.shape, ABOUT_ZERO=problem.about_zero
    )
    passes = (2 if problem.dtype == FLOAT64 else 1) + isinstance(problem, LayerNormGradientProblem)
    lines = problem.shape.outer, problem.shape.inner
    return lambda *arguments: run(passes, *arguments, device.empty(lines, FLOAT64) if run.is_split else None)


def plan_layer_norm(device: CudaDevice, problem: LayerNormProblem) -> Kernel:
    run = _plan_layer_norm_lines(device, problem)

    def layer_norm(
        x: Array, scale: Array | None, bias: Array | None, epsilon: float, y: Array, stats: StatsArrays | None, /
    ) -> None:
        wanted = (stats.mean, stats.var, stats.invstd) if stats else (None, None, None)
        run(None, x, scale, bias, epsilon, y, *wanted, None)

    return layer_norm


def _plan_parameter_sums(device: CudaDevice, dtype: DType, shape: LineShape) -> _Passes:
    lines = shape.outer * shape.inner
    work = (1, lines, shape.length, WARP) if shape.inner == 1 else (shape.length, lines, 1, 1)
    teams = _divided(Teams.whole(device, *work))
    constants = {"LARGEST_TEAM": USUAL_TEAM, "ITEM_WORDS": _PAIR_WORDS}
    sizes = {"length": shape.length, "inner": Divisor(shape.inner)}
    launch = teams.launch("parameter_sums", source.PARAMETER_SUMS, dtype, lines * shape.length, constants, sizes)
    return _Passes(launch, teams, _PAIR_WORDS)


def plan_layer_norm_gradient(device: CudaDevice, problem: LayerNormGradientProblem) -> Kernel:
    """It finds the moments again: a team that reads its lines anyway has them in cache."""
    dtype, shape = problem.dtype, problem.shape
    run, sum_parameters = _plan_layer_norm_lines(device, problem), _plan_parameter_sums(device, dtype, shape)

    def gradient(
        dy: Array,
        x: Array,
        scale: Array | None,
        epsilon: float,
        mean: Array | None,
        invstd: Array | None,
        dx: Array | None,
        dscale: Array | None,
        dbias: Array | None,
        /,
    ) -> None:
        maps = None if dscale is None else device.empty((shape.outer, shape.inner, _MAP_WORDS), WIDE[dtype])
        if dx is not None or maps is not None:
            run(dy, x, scale, None, epsilon, dx, None, None, None, maps)
        if dscale is not None or dbias is not None:
            sum_parameters(1, dy, x, maps, dscale, dbias)

    return gradient
