"""Resizing, and its gradient."""

from __future__ import annotations

from typing import NamedTuple

from .._core.arrays import check_input, result
from .._core.calls import replayed, run_kernel
from .._core.device import Device, Kernel, make_kernel
from .._core.gather import Filter, Gather, Rule, gather_problem
from .._core.geometry import axes_to_size, outer_and_inner, read_layout
from .._core.gradients import Wrt, take_exactly, take_result, wanted_fields
from .._core.options import Frozen, Ints, flag, freeze, memoised, text
from .._core.problems import Axis
from .._core.types import IMAGE_INTEGERS, Array, DType, Shape, pooled_type

_NEAREST_MODES, _MIXING_MODES = ("nearest", "nearest_exact"), ("linear", "cubic")
_ADJOINTS = {Rule.NEAREST: Rule.NEAREST_ADJOINT, Rule.LINEAR: Rule.LINEAR_ADJOINT, Rule.FILTERED: Rule.FILTERED_ADJOINT}
_LARGEST_PRODUCT = 2**60  # of an axis's old and new lengths, so that positions are exact in 64 bits


class _Plan(NamedTuple):
    shape: Shape  # of the forward result
    dtype: DType
    kernel: Kernel | None


def _filter(axis: Axis, mode: str | None, antialias: bool) -> Filter:
    if mode == "cubic":
        return Filter.ANTIALIASED_CUBIC if antialias else Filter.CUBIC
    return Filter.ANTIALIASED_LINEAR if antialias and axis.out < axis.size else Filter.NONE


def _gather(axis: Axis, mode: str | None, align_corners: bool, antialias: bool) -> Gather:
    size, out = axis.size, axis.out
    if mode == "nearest" or size in (1, out) or (align_corners and out == 1):
        return Gather(rule=Rule.NEAREST, axis=axis, step=size, unit=out)
    if mode == "nearest_exact":
        return Gather(rule=Rule.NEAREST, axis=axis, step=2 * size, start=size, unit=2 * out)
    weighing = _filter(axis, mode, antialias)
    rule = Rule.LINEAR if weighing == Filter.NONE else Rule.FILTERED
    if align_corners:
        return Gather(rule=rule, axis=axis, step=size - 1, unit=out - 1, filter=weighing)
    return Gather(rule=rule, axis=axis, step=2 * size, start=size - out, unit=2 * out, filter=weighing)


def _check_mode(mode: str | None, align_corners: bool, antialias: bool) -> None:
    if mode not in _NEAREST_MODES + _MIXING_MODES:
        raise ValueError(
            f"mode is {mode!r}; expected 'nearest', 'nearest_exact', 'linear' or 'cubic', which serve 1 to 3 axes"
        )
    if mode in _NEAREST_MODES and (align_corners or antialias):
        name = "align_corners" if align_corners else "antialias"
        raise ValueError(f"{name} is True and mode is {mode!r}; expected it only with 'linear' or 'cubic'")
    if align_corners and antialias:
        raise ValueError("antialias and align_corners are both True; expected at most one of them")


@memoised
def _plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    output_size: Frozen,
    mode: str | None,
    align_corners: bool,
    antialias: bool,
    data_format: str | None,
    backward: bool,
) -> _Plan:
    _check_mode(mode, align_corners, antialias)
    x = read_layout(shape, data_format, least_rank=4)
    axes = axes_to_size(x, output_size)
    if any(axis.size * axis.out > _LARGEST_PRODUCT for axis in axes):
        raise ValueError(
            f"output_size is {output_size} and x has shape {shape}; expected a product of at most 2**60 on each axis"
        )
    resized = x.resized(x.channels, axes).shape
    outer, inner = outer_and_inner(x.batch, x.channels, x.channels_last)
    widens = dtype in IMAGE_INTEGERS and mode in _MIXING_MODES
    if not outer * inner:
        return _Plan(resized, pooled_type(dtype, widens), None)
    gathers = [_gather(axis, mode, align_corners, antialias) for axis in axes]
    if backward:
        gathers = [gather._replace(rule=_ADJOINTS[gather.rule]) for gather in gathers]
    problem = gather_problem(dtype, outer, gathers, inner)._replace(widens=widens)
    return _Plan(resized, problem.target_dtype, make_kernel(device, problem))


def _frozen(
    output_size: Ints, mode: str, align_corners: bool, antialias: bool, data_format: str | None
) -> tuple[Frozen, str | None, bool, bool, str | None]:
    flags = flag("align_corners", align_corners), flag("antialias", antialias)
    return freeze("output_size", output_size), text("mode", mode), *flags, text("data_format", data_format)


@replayed
def resize(
    x: Array,
    output_size: Ints,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Resample 1 to 3 spatial axes.

    Parameters
    ----------
    x : array
        float16, float32 or float64; or bool, or an integer of 8 or 16 bits.
    output_size : int or one for each axis
    mode : {"linear", "cubic", "nearest", "nearest_exact"}
        Output ``i`` of ``O`` over ``L`` elements reads position ``(i + 1/2) * L / O - 1/2`` in the first two. In the
        others it is element ``i * L // O``, or ``(2 * i + 1) * L // (2 * O)``. An element whose weight is 0 plays no
        part. ``"cubic"`` is PyTorch's bicubic, and may overshoot the range of the data.
    align_corners : bool
        With ``"linear"`` or ``"cubic"``, read position ``i * (L - 1) / max(O - 1, 1)``.
    antialias : bool
        With ``"linear"`` or ``"cubic"``, use Pillow's filter, which widens as an axis shrinks. Use it for photos.
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HWC"``. It must be given unless `x` has 4 or 5.
    out : array, optional
        Where to write the result.

    Returns
    -------
    array
        With the axes and type of `x`. Integers give float32, except in the nearest modes.

    Examples
    --------
    >>> ndnn.resize(np.array([0.0, 3.0]), 4, data_format="L")
    array([0.  , 0.75, 2.25, 3.  ])
    >>> ndnn.resize(np.uint8([0, 0, 0, 70]), 2, antialias=True, data_format="L").round()
    array([ 0., 30.], dtype=float32)
    """
    device, x, dtype = check_input(x, integers=True)
    plan = _plan(device, x.shape, dtype, *_frozen(output_size, mode, align_corners, antialias, data_format), False)
    x = device.dense(x, dtype)
    y = result(device, out, plan.shape, plan.dtype, (x,))
    return run_kernel(device, plan.kernel, (x, y), y, out)


def resize_gradient(
    dy: Array,
    x: Array,
    output_size: Ints,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    data_format: str | None = None,
    result: Array | None = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.resize`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, output_size, mode, align_corners, antialias, data_format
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
    plan = _plan(device, x.shape, dtype, *_frozen(output_size, mode, align_corners, antialias, data_format), True)
    dy = take_exactly(device, "dy", dy, plan.shape, dtype)
    take_result(device, result, plan.shape, dtype)
    if not wanted_fields(wrt, x=x):
        return None
    dx = device.empty(x.shape, dtype)
    if plan.kernel:
        plan.kernel(dy, dx)
    return dx
