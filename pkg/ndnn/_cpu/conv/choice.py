"""Chooses a convolution's scheme, and limits the packed forms of its weights that a layer may come to hold.

A layer keeps each form that it has used. So it has a short menu of them, which follows from its filter alone: then its
memory is bounded, nothing is ever packed twice, and a call's bits do not depend on which shapes came before.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..._core.problems import Axis, ConvProblem, Placement
from ..._core.types import WIDE
from ..compiled import Cpu, activation_of, variant
from ..engines import ROUNDING_MARGIN, float_engine, rounding_engine, rounding_pays
from .prices import prices_for

Search: TypeAlias = Any  # these two are classes of pyx/conv/conv.pyx
Conv: TypeAlias = Any

_MOST_PACKED = 6  # times the weight, in all of a layer's forms
_MOST_FORMS = 3
# Of the results by which a menu is judged. Few sides are whole tiles, as in use.
_SAMPLE_PIXELS = [side**2 for side in (150, 75, 38, 28, 14, 9, 7, 4)]


class Form(NamedTuple):
    """A way to pack the weights."""

    key: Hashable
    size: float  # over that of the weight, or 0 if there is too little to count
    may_refuse: bool  # weights, by their values


def new_search(
    cpu: Cpu, problem: ConvProblem, prices: Mapping[str, float] | None = None, engine: object = None
) -> Search:
    """By default, on the float engine."""
    kernels, full = variant("conv", cpu.isa, problem.dtype), float_engine(cpu, problem.dtype)
    placements = problem.placements or [Placement(axis.out) for axis in problem.axes]
    fields = problem._asdict() | {
        "windows": [axis._asdict() for axis in (Axis(problem.batch, problem.batch), *problem.axes)],
        "placements": [place._asdict() for place in (Placement(problem.batch), *placements)],
        "is_placed": problem.placements is not None,
        "channels": problem.in_channels // problem.groups,
        "outputs": problem.out_channels // problem.groups,
        "y_channels": problem.out_channels // problem.phases,
        "phases": problem.phases,
        "block": problem.block,
        "storage": problem.dtype.num,
        "activation": activation_of(problem.epilogue),
    }
    prices = prices or prices_for(kernels.lanes * WIDE[problem.dtype].itemsize)
    return kernels.Search(fields, prices, engine or full, full)


def searches_for(cpu: Cpu, problem: ConvProblem) -> list[Search]:
    """One at full precision, and then one that rounds if the problem and the CPU allow that."""
    engine = rounding_engine(cpu, problem.dtype) if problem.fast else None
    return [new_search(cpu, problem), new_search(cpu, problem, engine=engine)] if engine else [new_search(cpu, problem)]


def cheaper(full: Conv, rounded: Conv | None = None) -> Conv:
    return rounded if rounded and rounding_pays(rounded.cycles, full.cycles) else full


def forms_of(search: Search) -> list[Form]:
    """One for each of its candidates."""
    return [Form(*form) for form in search.forms()]


def _sample_problem(filters: ConvProblem, pixels: int) -> ConvProblem:
    """One image with about so many outputs, spread over the axes that the filter is long on."""
    rank = sum(axis.kernel > 1 for axis in filters.axes)
    axes = []
    for axis in filters.axes:
        out = max(round(pixels ** (1 / rank)), axis.kernel) if axis.kernel > 1 else 1
        axes.append(axis._replace(size=out * axis.stride, out=out, before=(axis.span - 1) // 2))
    return filters._replace(axes=tuple(axes))


def _cycles_by_form(searches: list[Search]) -> dict[Form | None, float]:
    """The fewest of each form that fits in a layer. Those that take no room are all under None."""
    cycles: dict[Form | None, float] = {}
    for search, margin in zip(searches, (1, ROUNDING_MARGIN), strict=False):
        for index, form in enumerate(forms_of(search)):
            if form.size <= _MOST_PACKED:
                key = form if form.size else None
                cycles[key] = min(margin * search.cycles(index), cycles.get(key, math.inf))
    return cycles


@lru_cache(maxsize=256)
def _menu(cpu: Cpu, filters: ConvProblem) -> tuple[Form, ...]:
    """The forms that fit together, and that serve inputs of all sizes best in geometric mean.

    In fast precision, they must also serve each size as well as the menu of full precision does.
    """
    samples = [_cycles_by_form(searches_for(cpu, _sample_problem(filters, pixels))) for pixels in _SAMPLE_PIXELS]
    forms = [form for form in samples[0] if form]
    cycles = {form: [sample.get(form, math.inf) for sample in samples] for form in [None, *forms]}

    def cycles_with(menu: tuple[Form, ...]) -> list[float]:
        return list(map(min, cycles[None], *[cycles[form] for form in menu]))

    menus = [menu for count in range(1, _MOST_FORMS + 1) for menu in itertools.combinations(forms, count)]
    menus = [menu for menu in menus if sum([form.size for form in menu]) <= _MOST_PACKED]
    if filters.fast:
        limits = cycles_with(_menu(cpu, filters._replace(fast=False)))
        menus = [menu for menu in menus if all(map(operator.le, cycles_with(menu), limits))]
    return min(menus, key=lambda menu: math.prod(cycles_with(menu)))


def _filters_only(problem: ConvProblem) -> ConvProblem:
    """The problem, less all that differs between the calls of one layer."""
    depth, height, width = (
        Axis(kernel=axis.kernel, stride=axis.stride, dilation=axis.dilation) if axis.kernel > 1 else Axis()
        for axis in problem.axes
    )
    axes = (depth, width, height) if width.kernel == 1 else (depth, height, width)
    return problem._replace(batch=1, placements=None, axes=axes)


def choose(cpu: Cpu, problem: ConvProblem, may_refuse: bool = True) -> Conv:
    """Unless `may_refuse`, the scheme's method takes any weights. The planar one always does, and packs nothing."""
    windows_overlap = any(axis.kernel > axis.stride for axis in problem.axes[1:])  # or else an engine has one form
    menu = _menu(cpu, _filters_only(problem)) if problem.prepared and may_refuse and windows_overlap else None

    def is_allowed(form: Form) -> bool:
        is_on_menu = menu is None or not form.size or form in menu
        return is_on_menu and (may_refuse or not form.may_refuse)

    def best(search: Search) -> Conv | None:
        return search.best([index for index, form in enumerate(forms_of(search)) if is_allowed(form)])

    return cheaper(*map(best, searches_for(cpu, problem)))
