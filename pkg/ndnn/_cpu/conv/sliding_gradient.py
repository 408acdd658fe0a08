"""Plans the usual weight gradients of small or depthwise groups. pyx/conv/sliding_gradient.pxd has the algorithm."""

from __future__ import annotations

import math

import numpy as np

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem
from ..._core.types import FLOAT16, FLOAT64, Array, Shape
from ..compiled.conv import Kernels
from ..machine import NEAREST_CACHE
from .choice import Search
from .forward import THREADED_CYCLES
from .scheme import Method, Scheme
from .tables import compile_scheme

_TILES = 64  # in a box. Their sums are added one after another, in the compute type.
_MOST_CHANNELS = 8  # in a group. With more, outer products are as fast, though they fill few lanes.


def _parts_shape(kernels: Kernels, conv: ConvProblem, scheme: Scheme) -> Shape:
    taps, panel = scheme.slots * conv.in_channels // conv.groups, kernels.panel if conv.y_channels_last else 1
    return scheme.boxes, ceil_div(conv.out_channels, panel), taps, panel


def choose(kernels: Kernels, conv: ConvProblem) -> Scheme | None:
    """A scheme whose tiles can read dy in place, if there is one that does not waste most of them."""
    channels = conv.in_channels // conv.groups
    if conv.dtype == FLOAT16 or conv.x_channels_last != conv.y_channels_last or channels > _MOST_CHANNELS:
        return None
    search = Search(kernels, conv)
    schemes = [search.grown(index, 0) for index in range(len(search.forms))]
    if conv.y_channels_last:
        fits = [each.method == Method.DEPTHWISE and conv.groups % kernels.lanes == 0 for each in schemes]
    else:
        fits = [each.method == Method.PLANAR and each.slides and conv.axes[2].out > kernels.lanes for each in schemes]
    if not any(fits):
        return None
    scheme = search.filled(fits.index(True), _TILES, math.inf if conv.y_channels_last else 2 * NEAREST_CACHE)
    dy_size = conv.batch * conv.out_channels * math.prod([axis.out for axis in conv.axes])
    return scheme if math.prod(_parts_shape(kernels, conv, scheme)) <= dy_size else None


def plan(kernels: Kernels, conv: ConvProblem, scheme: Scheme, exactly: Kernel) -> Kernel:
    run = compile_scheme(kernels, conv, scheme, threaded=scheme.cycles > THREADED_CYCLES).sliding_gradient
    shape = _parts_shape(kernels, conv, scheme)

    def kernel(x: Array, dy: Array, dweight: Array, /) -> None:
        parts = np.zeros(shape, dweight.dtype)
        run(x, dy, parts)
        with np.errstate(all="ignore"):
            by_channel = parts.sum(axis=0, dtype=FLOAT64).transpose(0, 2, 1).reshape(-1, shape[2])
            dweight.reshape(conv.out_channels, -1)[...] = by_channel[: conv.out_channels]
        if not np.isfinite(dweight).all():
            exactly(x, dy, dweight)

    return kernel
