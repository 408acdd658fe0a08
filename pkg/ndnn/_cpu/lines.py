"""Plans softmax, layer and RMS norm, and their gradients. pyx/lines/bands.pxd says what bands and boxes are."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeAlias

from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.problems import (
    LayerNormGradientProblem,
    LayerNormProblem,
    LineShape,
    SoftmaxGradientProblem,
    SoftmaxProblem,
)
from .._core.types import FLOAT64, WIDE
from .._core.verbose import announce
from .compiled import Cpu, variant
from .integers import even_part, round_up
from .machine import ENOUGH_TASKS, NEAREST_CACHE, OWN_CACHE, PLANNED_CORES, THREADED_CYCLES

_SHORTEST_ROW = 32  # a shorter line costs less to transpose than to reduce across its lanes
_SMALL_SAMPLE = 512  # elements: too few for a band of their own. Sharing one is twice as fast for 1024x10x25
_NARROWEST_BAND = 64  # columns, so that each row that is read is several cache lines
_MOST_LINES = 512  # in a band, so that its tables leave room in the cache
_LEAST_SUMMED_LINES = 32  # in a band, to repay adding to the parameters' sums
_FEW_LINES = 64  # too few to repay the parameters' sums for each task. Parts are 1.7 times as fast for 16x16384
_TASK_SIZE = 8192  # elements: a few microseconds of work
_ELEMENT_CYCLES = 1.45  # for all the steps
_PREFETCH_BYTES = 1024  # how far ahead in a row
_MOST_PARTS = 4 * PLANNED_CORES
_PARAMETER_SUMS_BYTES = 8 << 20  # of all tasks together; each has two float64 sums for each place
_Problem: TypeAlias = SoftmaxProblem | SoftmaxGradientProblem | LayerNormProblem | LayerNormGradientProblem


def _orientation(shape: LineShape, lanes: int, mostly_copies: bool) -> tuple[bool, bool]:
    """Whether lines are the columns of a box, and whether it takes a transposition to make them so, or rows."""
    if shape.inner == 1:
        # A transposition weighs more beside little arithmetic: rows are 1.4 times as fast for a gradient of 21 classes.
        shortest = _SHORTEST_ROW // 2 if mostly_copies else _SHORTEST_ROW
        is_short = shape.length < shortest
        return is_short, is_short
    many_small_samples = shape.length * shape.inner <= _SMALL_SAMPLE and shape.outer >= lanes
    if many_small_samples or (shape.inner < lanes and shape.length < _SHORTEST_ROW):
        return True, True
    return (True, False) if shape.inner >= lanes else (False, True)


def plan_lines(problem: _Problem, lanes: int) -> dict[str, Any]:
    """The struct `LinePlan`."""
    shape, dtype = problem.shape, problem.dtype
    sums_parameters = isinstance(problem, LayerNormGradientProblem)
    outer, length, inner = shape.outer, shape.length, shape.inner
    size, itemsize = outer * length * inner, WIDE[dtype].itemsize
    small_box, large_box = NEAREST_CACHE // 2 // itemsize, OWN_CACHE // 4 // itemsize
    if sums_parameters:
        small_box //= 2  # which keeps a place's sum over a band's lines short
    by_column, transposed = _orientation(shape, lanes, isinstance(problem, SoftmaxGradientProblem))

    # A band has `outers` by `inners` lines.
    outers, inners = 1, inner
    if by_column and transposed:
        most_lines = min(small_box // length, _MOST_LINES)
        outers = even_part(outer, max(most_lines // inner, lanes), lanes)
    elif by_column:
        wanted = min(large_box // length, outer * inner // PLANNED_CORES, _MOST_LINES)
        inners = even_part(inner, max(wanted, _NARROWEST_BAND), lanes)
    elif not transposed:
        least = min(_LEAST_SUMMED_LINES, ceil_div(outer, 2), large_box // length) if sums_parameters else 1
        outers = even_part(outer, max(small_box // length, least))
    bands = ceil_div(outer, outers) * ceil_div(inner, inners)

    # All threads share each step of a band that is too large for one of them.
    band_size = outers * inners * length
    parts, box_length = 0, length
    few_long_rows = not by_column and length > small_box and outer * inner < _FEW_LINES
    is_large = band_size > 2 * large_box or (bands == 1 and band_size >= large_box)
    if is_large or (sums_parameters and few_long_rows):
        if not by_column and not transposed:  # several lines share the cost of starting each step
            least = _LEAST_SUMMED_LINES if sums_parameters else 1
            outers = even_part(outer, max(OWN_CACHE // itemsize // length, least))
        places = max(_TASK_SIZE // (outers * inners), _SHORTEST_ROW)
        box_length = min(round_up(places, lanes), length)
        parts = min(length // box_length, _MOST_PARTS)

    # Otherwise a task takes a few bands.
    task_bands = max(min(4 * _TASK_SIZE // band_size, bands // PLANNED_CORES), 1)
    if sums_parameters:
        repaid = max(outer * inner // (2 * _LEAST_SUMMED_LINES), 4)
        room = _PARAMETER_SUMS_BYTES // (2 * FLOAT64.itemsize * length)
        tasks = max(min(ENOUGH_TASKS, repaid, room), 1)
        task_bands = ceil_div(bands, tasks)

    ahead = inners if by_column else _PREFETCH_BYTES // itemsize
    return {
        "outer": outer,
        "length": length,
        "inner": inner,
        "by_column": by_column,
        "transposed": transposed,
        "band_outers": outers,
        "band_inners": inners,
        "task_bands": task_bands,
        "parts": parts,
        "box_length": box_length,
        "sums_parameters": sums_parameters,
        "about_zero": isinstance(problem, LayerNormProblem | LayerNormGradientProblem) and problem.about_zero,
        "ahead": 0 if parts else ahead,
        "storage": dtype.num,
        "threaded": size * _ELEMENT_CYCLES > THREADED_CYCLES,
    }


def _compiled(cpu: Cpu, problem: _Problem) -> Any:
    kernels = variant("lines", cpu.isa, problem.dtype)
    planned = plan_lines(problem, kernels.lanes)
    compiled = kernels.Lines(planned)
    method = "columns" if planned["by_column"] else "rows"
    announce(cpu, problem, f"transposed {method}" if planned["transposed"] else method, compiled.tasks)
    return compiled


def plan_softmax(cpu: Cpu, problem: SoftmaxProblem) -> Kernel:
    return partial(_compiled(cpu, problem).softmax, problem.log)


def plan_softmax_gradient(cpu: Cpu, problem: SoftmaxGradientProblem) -> Kernel:
    return partial(_compiled(cpu, problem).softmax_gradient, problem.log, problem.from_result)


def plan_layer_norm(cpu: Cpu, problem: LayerNormProblem) -> Kernel:
    return _compiled(cpu, problem).layer_norm


def plan_layer_norm_gradient(cpu: Cpu, problem: LayerNormGradientProblem) -> Kernel:
    return _compiled(cpu, problem).layer_norm_gradient
