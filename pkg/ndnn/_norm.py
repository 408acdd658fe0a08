"""Channel affine, instance norm and batch norm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._arrays import deliver, filled, result, take_channels, take_input, take_residual
from ._backend import WIDE, AffineKernel, Array, Backend, DType, NormProblem, Shape, StandardizeKernel
from ._geometry import Layout, read_layout
from ._options import check_epsilon, check_momentum, flag, is_relu, memoised, text


@dataclass(frozen=True, eq=False)
class Stats:
    """The mean, the biased variance and ``1 / sqrt(var + epsilon)`` that a norm used."""

    mean: Array
    var: Array
    invstd: Array


@dataclass(frozen=True, eq=False)
class BatchStats(Stats):
    """A batch's statistics, and the running ones after it."""

    running_mean: Array
    running_var: Array


def _problem(x: Layout, dtype: DType, relu: bool, per_sample: bool) -> NormProblem:
    samples, batch = (x.batch, 1) if per_sample else (1, x.batch)
    if x.channels == 1:
        outer, inner = 1, batch * x.pixels
    else:
        outer, inner = (batch * x.pixels, 1) if x.channels_last else (batch, x.pixels)
    return NormProblem(dtype, samples, outer, x.channels, inner, relu)


@memoised
def _plan_affine(
    backend: Backend, shape: Shape, dtype: DType, data_format: str | None, relu: bool
) -> tuple[Layout, AffineKernel | None]:
    x = read_layout(shape, data_format)
    return x, None if 0 in shape else backend.affine(_problem(x, dtype, relu, per_sample=False))


@memoised
def _plan_standardize(
    backend: Backend, shape: Shape, dtype: DType, data_format: str | None, relu: bool, per_sample: bool
) -> tuple[Layout, StandardizeKernel | None]:
    x = read_layout(shape, data_format, least_rank=4 if per_sample else 2)
    return x, None if 0 in shape else backend.standardize(_problem(x, dtype, relu, per_sample))


def _scale_and_bias(backend: Backend, scale: Any, bias: Any, x: Layout) -> tuple[Array | None, Array | None]:
    return (
        None if scale is None else take_channels(backend, "scale", scale, x.channels, None, x),
        None if bias is None else take_channels(backend, "bias", bias, x.channels, None, x),
    )


def affine_channel(
    x: Array,
    scale: Array | None,
    bias: Array | None = None,
    *,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Compute ``x * scale + bias``, with one scale and bias for each channel.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    scale, bias : array of shape (C,)
        A missing scale is 1, and a missing bias is 0.
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HWC"``. By default batch, channels, then the rest.
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.affine_channel(np.ones((1, 3)), [1, 2, 3], [0, 0, 0.5])
    array([[1. , 2. , 3.5]])
    """
    backend, x = take_input(x)
    shape, dtype = x.shape, x.dtype
    layout, kernel = _plan_affine(backend, shape, dtype, text("data_format", data_format), False)
    scale, bias = _scale_and_bias(backend, scale, bias, layout)
    y = result(backend, out, shape, dtype, (scale, bias), (x,))
    if kernel:
        kernel(x, None, None, scale, bias, 0.0, None, y)
    return deliver(backend, y, out)


def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    activation: str | None = None,
    residual: Array | None = None,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Compute ``activation((x - mean) / sqrt(var + epsilon) * scale + bias + residual)``.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    mean, var : array of shape (C,)
    scale, bias : array of shape (C,), optional
    epsilon : float
    activation : {None, "relu"}
    residual : array of the shape of `x`, optional
    data_format, out
        As in `affine_channel`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.batch_norm(np.array([[3.0, 3.0]]), mean=[1, 5], var=[4, 4], epsilon=0)
    array([[ 1., -1.]])
    """
    backend, x = take_input(x)
    epsilon = check_epsilon(epsilon)
    layout, kernel = _plan_affine(backend, x.shape, x.dtype, text("data_format", data_format), is_relu(activation))
    mean = take_channels(backend, "mean", mean, layout.channels, None, layout)
    var = take_channels(backend, "var", var, layout.channels, None, layout)
    scale, bias = _scale_and_bias(backend, scale, bias, layout)
    residual = take_residual(backend, residual, x.shape, x.dtype)
    y = result(backend, out, x.shape, x.dtype, (mean, var, scale, bias), (x, residual))
    if kernel:
        kernel(x, mean, var, scale, bias, epsilon, residual, y)
    return deliver(backend, y, out)


def instance_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    return_stats: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Normalise each channel of each sample by its own mean and biased variance.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    scale, bias : array of shape (C,), optional
    epsilon : float
    return_stats : bool
    data_format : str, optional
        The axes of `x`. It must be given unless `x` has 4 or 5.
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    y : array
        With the shape and type of `x`.
    stats : record
        Only with `return_stats`. Its ``mean``, ``var`` and ``invstd`` are ``(N, C)``.

    Examples
    --------
    >>> y, stats = ndnn.instance_norm(np.array([1.0, 5.0]), epsilon=0, return_stats=True, data_format="L")
    >>> y, stats.mean, stats.var
    (array([-1.,  1.]), array([[3.]]), array([[4.]]))
    """
    backend, x = take_input(x)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    layout, kernel = _plan_standardize(backend, shape, dtype, text("data_format", data_format), False, True)
    scale, bias = _scale_and_bias(backend, scale, bias, layout)
    y = result(backend, out, shape, dtype, (scale, bias), (x,))
    stats = None
    if flag("return_stats", return_stats):
        stats_shape = 3, layout.batch, layout.channels
        stats = backend.empty(stats_shape, WIDE[dtype]) if kernel else filled(backend, stats_shape, WIDE[dtype], 0)
    if kernel:
        kernel(x, scale, bias, epsilon, None, y, stats, None)
    y = deliver(backend, y, out)
    return y if stats is None else (y, Stats(*stats))


def batch_norm_training(
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    activation: str | None = None,
    residual: Array | None = None,
    data_format: str | None = None,
    out: Array | None = None,
) -> tuple[Array, BatchStats]:
    """Normalise each channel by the batch's own mean and biased variance.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    mean, var : array of shape (C,)
        The running statistics so far. They are not changed.
    momentum : float
        The weight of the old running values. PyTorch's momentum is one minus this.
    scale, bias, epsilon, activation, residual, data_format, out
        As in `batch_norm`.

    Returns
    -------
    y : array
        With the shape and type of `x`.
    stats : record
        The batch's ``mean``, ``var`` and ``invstd``, and the new ``running_mean`` and ``running_var``, each ``(C,)``.
        The running variance follows the biased one, where PyTorch's follows the unbiased.

    Examples
    --------
    >>> y, stats = ndnn.batch_norm_training(np.array([[1.0], [5.0]]), [0], [1], momentum=0.5)
    >>> stats.running_mean, stats.running_var
    (array([1.5]), array([2.5]))
    """
    backend, x = take_input(x)
    momentum, epsilon, relu = check_momentum(momentum), check_epsilon(epsilon), is_relu(activation)
    layout, kernel = _plan_standardize(backend, x.shape, x.dtype, text("data_format", data_format), relu, False)
    mean = take_channels(backend, "mean", mean, layout.channels, None, layout)
    var = take_channels(backend, "var", var, layout.channels, None, layout)
    scale, bias = _scale_and_bias(backend, scale, bias, layout)
    residual = take_residual(backend, residual, x.shape, x.dtype)
    y = result(backend, out, x.shape, x.dtype, (mean, var, scale, bias), (x, residual))
    stats = backend.empty((5, layout.channels), WIDE[x.dtype])
    if kernel:
        kernel(x, scale, bias, epsilon, residual, y, stats, (mean, var, momentum))
    else:
        with backend.selected(), np.errstate(all="ignore"):
            stats[:3], stats[3], stats[4] = 0, mean, var
    return deliver(backend, y, out), BatchStats(*stats)
