"""Channel affine, and the instance, group and batch norms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core.arrays import adopt, filled, lossless, result, take_channels, take_input_and_out, take_residual
from ..._core.calls import replayed, run_kernel
from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import ActivationName, Epilogue, check_activation
from ..._core.geometry import Layout, format_advice, read_layout
from ..._core.options import bounded, check_epsilon, check_momentum, flag, integer, memoised, text
from ..._core.problems import AffineProblem, NormShape, Running, StandardizeProblem, StatsArrays
from ..._core.records import Record
from ..._core.types import WIDE, Array, DType, Shape


class Stats(Record):
    """The mean, the biased variance and ``1 / sqrt(var + epsilon)`` that a norm used."""

    mean: Array
    var: Array
    invstd: Array


class BatchStats(Stats):
    """A batch's statistics, and the running ones after it."""

    running_mean: Array
    running_var: Array


def norm_shape(x: Layout, per_sample: bool) -> NormShape:
    samples, batch = (x.batch, 1) if per_sample else (1, x.batch)
    if x.channels == 1:
        outer, inner = 1, batch * x.pixels
    else:
        outer, inner = (batch * x.pixels, 1) if x.channels_last else (batch, x.pixels)
    return NormShape(samples=samples, outer=outer, channels=x.channels, inner=inner)


@memoised
def plan_affine(
    device: Device, shape: Shape, dtype: DType, data_format: str | None, epilogue: Epilogue, per_sample: bool
) -> tuple[Layout, Kernel | None]:
    x = read_layout(shape, data_format)
    problem = AffineProblem(dtype=dtype, shape=norm_shape(x, per_sample), epilogue=epilogue)
    return x, None if 0 in shape else make_kernel(device, problem)


@memoised
def plan_standardize(
    device: Device,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    epilogue: Epilogue,
    per_sample: bool,
    groups: int | None,
) -> tuple[Layout, Kernel | None]:
    """Without `groups`, each channel has its own moments."""
    x = read_layout(shape, data_format, least_rank=4 if per_sample else 2)
    if groups and x.channels % groups:
        advice = format_advice(x, lambda other: other.channels % groups == 0)
        raise ValueError(f"groups is {groups}; expected a divisor of the {x.channels} channels of x{advice}")
    if per_sample and not groups and not x.spatial:
        raise ValueError(
            f"x has shape {shape} and data_format {data_format!r} names no spatial axis; expected 1 to 3. "
            "To normalise each sample over its channels, use layer_norm"
        )
    group = x.channels // groups if groups else 1
    problem = StandardizeProblem(dtype=dtype, shape=norm_shape(x, per_sample), epilogue=epilogue, group=group)
    return x, None if 0 in shape else make_kernel(device, problem)


def check_groups(groups: Any) -> int:
    return bounded("groups", integer("groups", groups), 1)


def new_sums(device: Device, shape: Shape, dtype: DType, kernel: Kernel | None) -> Array:
    """An array of the compute type for a kernel to write, or zeros if there is none to run."""
    return device.empty(shape, WIDE[dtype]) if kernel else filled(device, shape, WIDE[dtype], 0)


def new_stats(device: Device, shape: Shape, dtype: DType, kernel: Kernel | None) -> StatsArrays:
    mean, var, invstd = [new_sums(device, shape, dtype, kernel) for _ in range(3)]
    return StatsArrays(mean=mean, var=var, invstd=invstd)


def with_stats(device: Device, kernel: Kernel | None, shape: Shape, *last: Any) -> Callable[..., Stats]:
    """A norm's kernel that returns its statistics. It takes the arguments before those, and `last` are the rest."""

    def run(x: Array, *arguments: Any) -> Stats:
        stats = new_stats(device, shape, x.dtype, kernel)
        if kernel:
            kernel(x, *arguments, stats, *last)
        return Stats(**stats._asdict())

    return run


def _take_gate(device: Device, name: str, value: Any, x: Layout) -> Array | None:
    if value is None:
        return None
    value = adopt(device, name, value)
    if value.ndim != 2:
        return take_channels(device, name, value, x.channels, None, x)
    if value.shape != (x.batch, x.channels):
        raise ValueError(f"{name} has shape {value.shape}; expected ({x.channels},) or ({x.batch}, {x.channels})")
    return lossless(device, value)


def take_gates(device: Device, scale: Any, bias: Any, x: Layout) -> tuple[Array | None, Array | None, bool]:
    """The parameters of `affine_channel`, and whether either has a row for each sample."""
    scale, bias = _take_gate(device, "scale", scale, x), _take_gate(device, "bias", bias, x)
    return scale, bias, (scale is not None and scale.ndim == 2) or (bias is not None and bias.ndim == 2)


def take_mean_and_var(device: Device, mean: Any, var: Any, x: Layout) -> tuple[Array, Array]:
    return (
        take_channels(device, "mean", mean, x.channels, None, x),
        take_channels(device, "var", var, x.channels, None, x),
    )


def take_scale_and_bias(device: Device, scale: Any, bias: Any, x: Layout) -> tuple[Array | None, Array | None]:
    return (
        None if scale is None else take_channels(device, "scale", scale, x.channels, None, x),
        None if bias is None else take_channels(device, "bias", bias, x.channels, None, x),
    )


@replayed
def affine_channel(
    x: Array,
    scale: Array | None,
    bias: Array | None = None,
    *,
    activation: ActivationName = None,
    residual: Array | None = None,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Compute ``activation(x * scale + bias + residual)``, with one scale and bias for each channel.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    scale, bias : array of shape (C,) or (N, C)
        A missing scale is 1, and a missing bias is 0.
    activation, residual
        As in `activate`.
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
    device, x, out = take_input_and_out(x, out)
    shape, dtype = x.shape, x.dtype
    data_format, epilogue = text("data_format", data_format), check_activation(activation)
    layout, kernel = plan_affine(device, shape, dtype, data_format, epilogue, False)
    scale, bias, per_sample = take_gates(device, scale, bias, layout)
    if per_sample:
        _, kernel = plan_affine(device, shape, dtype, data_format, epilogue, True)
    residual = take_residual(device, residual, shape, dtype)
    y = result(device, out, shape, dtype, (scale, bias), (x, residual))
    return run_kernel(device, kernel, (x, None, None, scale, bias, 0.0, residual, y), y, out)


@replayed
def batch_norm(
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    activation: ActivationName = None,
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
    activation : str or (str, float), optional
        As in `activate`.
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
    device, x, out = take_input_and_out(x, out)
    epsilon, data_format = check_epsilon(epsilon), text("data_format", data_format)
    layout, kernel = plan_affine(device, x.shape, x.dtype, data_format, check_activation(activation), False)
    mean, var = take_mean_and_var(device, mean, var, layout)
    scale, bias = take_scale_and_bias(device, scale, bias, layout)
    residual = take_residual(device, residual, x.shape, x.dtype)
    y = result(device, out, x.shape, x.dtype, (mean, var, scale, bias), (x, residual))
    return run_kernel(device, kernel, (x, mean, var, scale, bias, epsilon, residual, y), y, out)


def _by_sample(
    x: Any,
    groups: int | None,
    scale: Any,
    bias: Any,
    epsilon: float,
    activation: ActivationName,
    residual: Any,
    return_stats: bool,
    data_format: str | None,
    out: Any,
) -> Array:
    device, x, out = take_input_and_out(x, out)
    shape, dtype, epsilon = x.shape, x.dtype, check_epsilon(epsilon)
    data_format, epilogue = text("data_format", data_format), check_activation(activation)
    layout, kernel = plan_standardize(device, shape, dtype, data_format, epilogue, True, groups)
    scale, bias = take_scale_and_bias(device, scale, bias, layout)
    residual = take_residual(device, residual, shape, dtype)
    y = result(device, out, shape, dtype, (scale, bias), (x, residual))
    if not flag("return_stats", return_stats):
        return run_kernel(device, kernel, (x, scale, bias, epsilon, residual, y, None, None), y, out)

    kernel_with_stats = with_stats(device, kernel, (layout.batch, groups or layout.channels), None)
    return run_kernel(device, kernel_with_stats, (x, scale, bias, epsilon, residual, y), y, out, paired=True)


@replayed
def instance_norm(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    activation: ActivationName = None,
    residual: Array | None = None,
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
    activation, residual
        As in `activate`. They apply after the scale and bias.
    return_stats : bool
    data_format : str, optional
        The axes of `x`, at least one of them spatial. It must be given unless `x` has 4 or 5.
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
    return _by_sample(x, None, scale, bias, epsilon, activation, residual, return_stats, data_format, out)


@replayed
def group_norm(
    x: Array,
    groups: int,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    activation: ActivationName = None,
    residual: Array | None = None,
    return_stats: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Normalise each group of neighbouring channels, in each sample, by its own mean and biased variance.

    Parameters
    ----------
    x, scale, bias, epsilon, activation, residual, return_stats, data_format, out
        As in `instance_norm`, but `x` needs no spatial axis.
    groups : int
        A divisor of the number of channels.

    Returns
    -------
    y : array
        With the shape and type of `x`.
    stats : record
        Only with `return_stats`. Its ``mean``, ``var`` and ``invstd`` are ``(N, groups)``.

    Examples
    --------
    >>> ndnn.group_norm(np.array([[1.0, 5.0, 10.0, 30.0]]), 2, epsilon=0, data_format="NC")
    array([[-1.,  1., -1.,  1.]])
    """
    groups = check_groups(groups)
    return _by_sample(x, groups, scale, bias, epsilon, activation, residual, return_stats, data_format, out)


@replayed
def batch_norm_training(
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    activation: ActivationName = None,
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
    device, x, out = take_input_and_out(x, out)
    momentum, epsilon, epilogue = check_momentum(momentum), check_epsilon(epsilon), check_activation(activation)
    layout, kernel = plan_standardize(device, x.shape, x.dtype, text("data_format", data_format), epilogue, False, None)
    mean, var = take_mean_and_var(device, mean, var, layout)
    scale, bias = take_scale_and_bias(device, scale, bias, layout)
    residual = take_residual(device, residual, x.shape, x.dtype)
    y = result(device, out, x.shape, x.dtype, (mean, var, scale, bias), (x, residual))
    shape, wide = mean.shape, WIDE[x.dtype]

    def with_running(mean: Array, var: Array, *arguments: Any) -> BatchStats:
        stats = new_stats(device, shape, wide, kernel)
        new_mean, new_var = device.empty(shape, wide), device.empty(shape, wide)
        if kernel:
            running = Running(momentum=momentum, old_mean=mean, old_var=var, new_mean=new_mean, new_var=new_var)
            kernel(*arguments, stats, running)
        else:
            with device.selected(), np.errstate(all="ignore"):
                new_mean[...], new_var[...] = mean, var
        return BatchStats(**stats._asdict(), running_mean=new_mean, running_var=new_var)

    return run_kernel(device, with_running, (mean, var, x, scale, bias, epsilon, residual, y), y, out, paired=True)
