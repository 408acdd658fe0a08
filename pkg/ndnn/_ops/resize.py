"""Resizing, and its gradient."""

from __future__ import annotations

from typing import NamedTuple

from .._core.arrays import check_input, result, take_input
from .._core.calls import replayed, run_kernel
from .._core.device import Device, Kernel, make_kernel
from .._core.gather import Gather, Rule, gather_problem
from .._core.geometry import read_layout, window_rank
from .._core.gradients import Wrt, take_exactly, take_result, wanted_fields
from .._core.options import Frozen, Ints, flag, freeze, memoised, per_axis, text
from .._core.problems import Axis
from .._core.types import Array, DType, Shape

_MODES = "nearest", "nearest_exact", "linear"
_ADJOINTS = {Rule.NEAREST: Rule.NEAREST_ADJOINT, Rule.LINEAR: Rule.LINEAR_ADJOINT}
_LARGEST_PRODUCT = 2**60  # of an axis's old and new lengths, so that positions are exact in 64 bits


class _Plan(NamedTuple):
    shape: Shape  # of the forward result
    kernel: Kernel | None


def _gather(axis: Axis, mode: str | None, align_corners: bool) -> Gather:
    size, out = axis.size, axis.out
    if mode == "nearest" or size in (1, out) or (align_corners and out == 1):
        return Gather(rule=Rule.NEAREST, axis=axis, step=size, unit=out)
    if mode == "nearest_exact":
        return Gather(rule=Rule.NEAREST, axis=axis, step=2 * size, start=size, unit=2 * out)
    if align_corners:
        return Gather(rule=Rule.LINEAR, axis=axis, step=size - 1, unit=out - 1)
    return Gather(rule=Rule.LINEAR, axis=axis, step=2 * size, start=size - out, unit=2 * out)


@memoised
def _plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    output_size: Frozen,
    mode: str | None,
    align_corners: bool,
    data_format: str | None,
    backward: bool,
) -> _Plan:
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; expected 'nearest', 'nearest_exact' or 'linear', which serves 1 to 3 axes")
    if align_corners and mode != "linear":
        raise ValueError(f"align_corners is True and mode is {mode!r}; expected it only with 'linear'")
    x = read_layout(shape, data_format, least_rank=4)
    axes = list(map(Axis, x.spatial, per_axis("output_size", output_size, window_rank(x))))
    if not x.pixels:
        raise ValueError(f"x has shape {shape}; expected at least one element on each spatial axis")
    if any(axis.size * axis.out > _LARGEST_PRODUCT for axis in axes):
        raise ValueError(
            f"output_size is {output_size} and x has shape {shape}; expected a product of at most 2**60 on each axis"
        )
    resized = x.resized(x.channels, axes).shape
    outer, inner = (x.batch, x.channels) if x.channels_last else (x.batch * x.channels, 1)
    if not outer * inner:
        return _Plan(resized, None)
    gathers = [_gather(axis, mode, align_corners) for axis in axes]
    if backward:
        gathers = [gather._replace(rule=_ADJOINTS[gather.rule]) for gather in gathers]
    return _Plan(resized, make_kernel(device, gather_problem(dtype, outer, gathers, inner)))


def _frozen(
    output_size: Ints, mode: str, align_corners: bool, data_format: str | None
) -> tuple[Frozen, str | None, bool, str | None]:
    size = freeze("output_size", output_size)
    return size, text("mode", mode), flag("align_corners", align_corners), text("data_format", data_format)


@replayed
def resize(
    x: Array,
    output_size: Ints,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Resample 1 to 3 spatial axes. There is no antialiasing, so shrink photos with `adaptive_avg_pool`.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    output_size : int or one for each axis
    mode : {"linear", "nearest", "nearest_exact"}
        Output ``i`` of ``O`` over ``L`` elements reads position ``(i + 1/2) * L / O - 1/2``, clipped to the data; or
        element ``i * L // O``; or element ``(2 * i + 1) * L // (2 * O)``. An element whose weight is 0 plays no part.
    align_corners : bool
        With ``"linear"``, read position ``i * (L - 1) / max(O - 1, 1)``.
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HWC"``. It must be given unless `x` has 4 or 5.
    out : array, optional
        Where to write the result.

    Returns
    -------
    array
        With the axes and type of `x`.

    Examples
    --------
    >>> ndnn.resize(np.array([0.0, 3.0]), 4, data_format="L")
    array([0.  , 0.75, 2.25, 3.  ])
    """
    device, x = take_input(x)
    plan = _plan(device, x.shape, x.dtype, *_frozen(output_size, mode, align_corners, data_format), False)
    y = result(device, out, plan.shape, x.dtype, (x,))
    return run_kernel(device, plan.kernel, (x, y), y, out)


def resize_gradient(
    dy: Array,
    x: Array,
    output_size: Ints,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    data_format: str | None = None,
    result: Array | None = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.resize`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, output_size, mode, align_corners, data_format
        As in `ndnn.resize`. The values of `x` are not read.
    result : array, optional
        What `ndnn.resize` returned. It is checked, but not needed.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.resize(np.arange(4.0), np.zeros(2), 4, mode="nearest", data_format="L")
    array([1., 5.])
    """
    device, x, dtype = check_input(x)
    plan = _plan(device, x.shape, dtype, *_frozen(output_size, mode, align_corners, data_format), True)
    dy = take_exactly(device, "dy", dy, plan.shape, dtype)
    take_result(device, result, plan.shape, dtype)
    if not wanted_fields(wrt, x=x):
        return None
    dx = device.empty(x.shape, dtype)
    if plan.kernel:
        plan.kernel(dy, dx)
    return dx
