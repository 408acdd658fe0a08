"""Chooses a convolution's scheme, and limits the packed forms of its weights that a layer may come to hold.

A layer keeps each form that it has used. So it has a short menu of them, which follows from its filter alone: then its
memory is bounded, nothing is ever packed twice, and a call's bits do not depend on which shapes came before.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..._core.problems import Axis, ConvProblem
from ..._core.types import FLOAT16, FLOAT32, WIDE
from ..compiled import conv_search
from ..compiled.conv import Kernels
from ..fc import CHUNK
from .prices import prices_for
from .scheme import Method, Scheme

_MOST_PACKED = 6  # times the weight, in all of a layer's forms
_MOST_FORMS = 3
# Of the results by which a menu is judged. Few sides are whole tiles, as in use.
_SAMPLE_PIXELS = [side**2 for side in (150, 75, 38, 28, 14, 9, 7, 4)]


class Form(NamedTuple):
    """A method, and how it packs the weights."""

    method: int
    points: tuple[int, ...]  # for each axis that Winograd could transform
    size: float  # over that of the weight


def _is_cropped(problem: ConvProblem) -> bool:
    return any(
        place.start < 0 or place.start + (axis.out - 1) * place.step + place.phases > place.size
        for axis, place in zip(problem.axes, problem.placements or (), strict=False)
    )


class Search:
    """The schemes for one problem."""

    def __init__(self, kernels: Kernels, problem: ConvProblem, prices: Mapping[str, float] | None = None) -> None:
        itemsize = WIDE[problem.dtype].itemsize
        sizes = {
            "windows": [axis._asdict() for axis in (Axis(problem.batch, problem.batch), *problem.axes)],
            "channels": problem.in_channels // problem.groups,
            "outputs": problem.out_channels // problem.groups,
            "pads_with_zeros": not problem.padding_mode,
            "is_spread": bool(problem.placements and problem.placements[2].step > 1),
            "is_cropped": _is_cropped(problem),
            "phases": problem.phases,
            "block": problem.block,
            "is_float32": problem.dtype == FLOAT32,
            "widens": problem.dtype == FLOAT16,
        }
        target = {name: getattr(kernels, name) for name in ("lanes", "panel", "tile_rows", "widest", "few_channels")}
        target |= {"itemsize": itemsize, "chunk": CHUNK}
        prices = prices or prices_for(kernels.lanes * itemsize)
        self._search = conv_search.Search(problem._asdict() | sizes, target, prices)
        is_long = [axis.kernel > 1 for axis in problem.axes[1:]]
        self.forms = [
            Form(method, (down,) * is_long[0] + (across,) * is_long[1], size if method <= Method.WINOGRAD else 0)
            for method, down, across, size in self._search.forms()
        ]

    def best(self, allowed: list[Form]) -> Scheme:
        return Scheme.from_search(self._search.best([at for at, form in enumerate(self.forms) if form in allowed]))

    def cycles(self, form: Form) -> float:
        return self._search.cycles(self.forms.index(form))

    def filled(self, index: int, rows: int, most_bytes: float) -> Scheme:
        """The scheme of `forms[index]`, with a box whose product has about so many rows, if they fit."""
        return Scheme.from_search(self._search.filled(index, rows, most_bytes))

    def grown(self, index: int, steps: int) -> Scheme:
        """The scheme of `forms[index]`, with a box that is so many steps larger than its smallest."""
        return Scheme.from_search(self._search.grown(index, steps))


def _sample_problem(filters: ConvProblem, pixels: int) -> ConvProblem:
    """One image with about so many outputs, spread over the axes that the filter is long on."""
    rank = sum(axis.kernel > 1 for axis in filters.axes)
    axes = []
    for axis in filters.axes:
        out = max(round(pixels ** (1 / rank)), axis.kernel * axis.dilation) if axis.kernel > 1 else 1
        axes.append(axis._replace(size=out * axis.stride, out=out, before=(axis.kernel - 1) * axis.dilation // 2))
    return filters._replace(axes=tuple(axes))


@lru_cache(maxsize=256)
def _menu(kernels: Kernels, filters: ConvProblem) -> tuple[Form, ...]:
    """The forms that fit together, and that serve inputs of all sizes best in geometric mean."""
    searches = [Search(kernels, _sample_problem(filters, pixels)) for pixels in _SAMPLE_PIXELS]
    forms = [form for form in searches[0].forms if 0 < form.size <= _MOST_PACKED]
    unpacked = [min(search.cycles(form) for form in search.forms if not form.size) for search in searches]
    cycles = {form: [search.cycles(form) for search in searches] for form in forms}
    menus = (menu for count in range(1, _MOST_FORMS + 1) for menu in itertools.combinations(forms, count))
    return min(
        (menu for menu in menus if sum([form.size for form in menu]) <= _MOST_PACKED),
        key=lambda menu: math.prod(map(min, unpacked, *[cycles[form] for form in menu])),
    )


def _filters_only(problem: ConvProblem) -> ConvProblem:
    """The problem, less all that differs between the calls of one layer."""
    depth, height, width = (
        Axis(kernel=axis.kernel, stride=axis.stride, dilation=axis.dilation) if axis.kernel > 1 else Axis()
        for axis in problem.axes
    )
    return problem._replace(
        batch=1, placements=None, axes=(depth, width, height) if width.kernel == 1 else (depth, height, width)
    )


def choose(kernels: Kernels, problem: ConvProblem, winograd: bool = True) -> Scheme:
    search = Search(kernels, problem)
    allowed = [form for form in search.forms if winograd or form.method != Method.WINOGRAD]
    if problem.prepared and winograd and any(axis.kernel > axis.stride for axis in problem.axes[1:]):
        menu = _menu(kernels, _filters_only(problem))
        allowed = [form for form in allowed if not form.size or form in menu]
    scheme = search.best(allowed)
    assert scheme.cycles < math.inf  # the planar method takes any problem, and packs nothing
    return scheme
