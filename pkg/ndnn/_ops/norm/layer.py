"""Layer norm, RMS norm and their gradients."""

from __future__ import annotations

from typing import Any

from ..._core.arrays import adopt, result, take_input, take_input_and_out
from ..._core.calls import replayed, run_kernel
from ..._core.device import Device, Kernel, make_kernel
from ..._core.gradients import (
    NormGradients,
    RmsNormGradients,
    Wrt,
    take_exactly,
    take_paired_result,
    take_result,
    wanted_fields,
)
from ..._core.lines import Lines, freeze_axes, read_lines
from ..._core.options import Ints, check_epsilon, flag, memoised
from ..._core.problems import LayerNormGradientProblem, LayerNormProblem
from ..._core.types import WIDE, Array, DType, Shape
from .forward import new_sums, with_stats


@memoised
def _plan(
    device: Device, shape: Shape, dtype: DType, axis: int | tuple[int, ...], backward: bool, about_zero: bool = False
) -> tuple[Lines, Kernel | None]:
    lines = read_lines(shape, axis)
    if 0 in shape:
        return lines, None
    if backward:
        return lines, make_kernel(
            device, LayerNormGradientProblem(dtype=dtype, shape=lines.shape, about_zero=about_zero)
        )
    return lines, make_kernel(device, LayerNormProblem(dtype=dtype, shape=lines.shape, about_zero=about_zero))


def _take_parameter(device: Device, name: str, value: Any, lines: Lines, dtype: DType) -> Array | None:
    if value is None:
        return None
    value = adopt(device, name, value)
    if value.shape != lines.along:
        raise ValueError(f"{name} has shape {value.shape}; expected {lines.along}, the shape of x along axis")
    return device.dense(value, WIDE[dtype])


@replayed
def layer_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    out: Array | None = None,
) -> Array:
    """Normalise each line along an axis by its own mean and biased variance, then apply a scale and a bias.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    scale, bias : array, optional
        With the shape of `x` along `axis`.
    axis : int or tuple of ints
        One axis, or several that are neighbours. With 1, it normalises the channels of an NCHW image.
    epsilon : float
    return_stats : bool
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    y : array
        With the shape and type of `x`.
    stats : record
        Only with `return_stats`. Its ``mean``, ``var`` and ``invstd`` have the shape of the other axes.

    Examples
    --------
    >>> ndnn.layer_norm(np.array([[1.0, 5.0], [8.0, 0.0]]), scale=[1, 10], epsilon=0)
    array([[ -1.,  10.],
           [  1., -10.]])
    """
    device, x, out = take_input_and_out(x, out)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    lines, kernel = _plan(device, shape, dtype, freeze_axes(axis), False)
    scale = _take_parameter(device, "scale", scale, lines, dtype)
    bias = _take_parameter(device, "bias", bias, lines, dtype)
    y = result(device, out, shape, dtype, (scale, bias), (x,))
    if not flag("return_stats", return_stats):
        return run_kernel(device, kernel, (x, scale, bias, epsilon, y, None), y, out)
    kernel_with_stats = with_stats(device, kernel, lines.across)
    return run_kernel(device, kernel_with_stats, (x, scale, bias, epsilon, y), y, out, paired=True)


def _take_moments(device: Device, stats: Any, lines: Lines, dtype: DType) -> tuple[Array | None, Array | None]:
    if stats is None:
        return None, None
    if not (hasattr(stats, "mean") and hasattr(stats, "invstd")):
        raise TypeError(f"result[1] is a {type(stats).__name__}; expected the statistics of the forward call")
    return (
        take_exactly(device, "result[1].mean", stats.mean, lines.across, WIDE[dtype]),
        take_exactly(device, "result[1].invstd", stats.invstd, lines.across, WIDE[dtype]),
    )


def layer_norm_gradient(
    dy: Array,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    result: Any = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.layer_norm`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, scale, bias, axis, epsilon, return_stats
        As in `ndnn.layer_norm`.
    result : array or tuple, optional
        What `ndnn.layer_norm` returned. On the CPU, its statistics save a pass over `x`.
    wrt : str or tuple of str, optional
        The gradients to compute, from ``"x"``, ``"scale"`` and ``"bias"``. By default all.

    Returns
    -------
    record
        ``x``, ``scale`` and ``bias``. Its ``residual`` is None.

    Examples
    --------
    >>> g = ndnn.grad.layer_norm(np.ones((1, 2)), np.array([[1.0, 5.0]]), [1, 1], [0, 0], epsilon=0)
    >>> g.x, g.scale, g.bias
    (array([[0., 0.]]), array([-1.,  1.]), array([1., 1.]))
    """
    device, x = take_input(x)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    lines, kernel = _plan(device, shape, dtype, freeze_axes(axis), True)
    scale = _take_parameter(device, "scale", scale, lines, dtype)
    bias = _take_parameter(device, "bias", bias, lines, dtype)
    flag("return_stats", return_stats)
    dy = take_exactly(device, "dy", dy, shape, dtype)
    mean, invstd = _take_moments(device, take_paired_result(device, result, shape, dtype)[1], lines, dtype)
    wanted = wanted_fields(wrt, x=x, scale=scale, bias=bias, residual=None)
    dx = device.empty(shape, dtype) if "x" in wanted else None
    dscale = new_sums(device, lines.along, dtype, kernel) if "scale" in wanted else None
    dbias = new_sums(device, lines.along, dtype, kernel) if "bias" in wanted else None
    if kernel and wanted:
        kernel(dy, x, scale, epsilon, mean, invstd, dx, dscale, dbias)
    return NormGradients(x=dx, scale=dscale, bias=dbias, residual=None)


@replayed
def rms_norm(
    x: Array, scale: Array | None = None, *, axis: Ints = -1, epsilon: float = 1e-6, out: Array | None = None
) -> Array:
    """Compute ``x / sqrt(mean(x**2) + epsilon) * scale``, with a mean for each line along an axis.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    scale : array, optional
        With the shape of `x` along `axis`.
    axis : int or tuple of ints
        One axis, or several that are neighbours.
    epsilon : float
        A line of zeros gives zeros, even if this is 0.
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.rms_norm(np.array([[1.0, 7.0], [-3.0, 3.0]]), scale=[1, 10], epsilon=0)
    array([[ 0.2, 14. ],
           [-1. , 10. ]])
    """
    device, x, out = take_input_and_out(x, out)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    lines, kernel = _plan(device, shape, dtype, freeze_axes(axis), False, True)
    scale = _take_parameter(device, "scale", scale, lines, dtype)
    y = result(device, out, shape, dtype, (scale,), (x,))
    return run_kernel(device, kernel, (x, scale, None, epsilon, y, None), y, out)


def rms_norm_gradient(
    dy: Array,
    x: Array,
    scale: Array | None = None,
    *,
    axis: Ints = -1,
    epsilon: float = 1e-6,
    result: Array | None = None,
    wrt: Wrt = None,
) -> RmsNormGradients:
    """Compute the gradients of `ndnn.rms_norm`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, scale, axis, epsilon
        As in `ndnn.rms_norm`.
    result : array, optional
        What `ndnn.rms_norm` returned. It is checked, but not needed.
    wrt : str or tuple of str, optional
        The gradients to compute, from ``"x"`` and ``"scale"``. By default both.

    Returns
    -------
    record
        ``x`` and ``scale``.

    Examples
    --------
    >>> g = ndnn.grad.rms_norm(np.array([1.0, 0.0]), np.array([2.0, 2.0]), [1, 1], epsilon=0)
    >>> g.x, g.scale
    (array([ 0.25, -0.25]), array([1., 0.]))
    """
    device, x = take_input(x)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    lines, kernel = _plan(device, shape, dtype, freeze_axes(axis), True, True)
    scale = _take_parameter(device, "scale", scale, lines, dtype)
    dy = take_exactly(device, "dy", dy, shape, dtype)
    take_result(device, result, shape, dtype)
    wanted = wanted_fields(wrt, x=x, scale=scale)
    dx = device.empty(shape, dtype) if "x" in wanted else None
    dscale = new_sums(device, lines.along, dtype, kernel) if "scale" in wanted else None
    if kernel and wanted:
        kernel(dy, x, scale, epsilon, None, None, dx, dscale, None)
    return RmsNormGradients(x=dx, scale=dscale)
