"""The gradients of channel affine and of the instance, group and batch norms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..._core.arrays import take_input, take_residual
from ..._core.conversion import converted
from ..._core.device import Device
from ..._core.epilogue import PLAIN, RELU, ActivationName, Epilogue, check_activation
from ..._core.geometry import read_layout
from ..._core.gradients import NormGradients, Wrt, take_exactly, take_paired_result, take_result, wanted_fields
from ..._core.options import check_epsilon, check_momentum, flag, memoised, text
from ..._core.problems import KnownMoments
from ..._core.types import WIDE, Array
from ..activation import before_activation, residual_gradient
from .forward import (
    check_groups,
    new_stats,
    plan_affine,
    plan_standardize,
    take_gates,
    take_mean_and_var,
    take_scale_and_bias,
)
from .gradient_plan import Norm, take_stats

_Forward = Callable[[Epilogue], Array]
_layout_of = memoised(read_layout)


def _through_activation(
    norm: Norm,
    dy: Array,
    epilogue: Epilogue,
    y: Array | None,
    wanted: set[str],
    forward: _Forward,
    moments: Callable[[], KnownMoments],
) -> NormGradients:
    """`forward` is as in `before_activation`. `moments` is asked after it, as it may have found them."""
    device, dtype = norm.device, dy.dtype
    if not (wanted and norm.x.size):
        return norm.backward(dy, None, KnownMoments(), wanted)
    if epilogue == PLAIN:
        return norm.backward(dy, None, moments(), wanted)
    if epilogue == RELU and epilogue.is_told_by_result(dtype):  # the kernel applies this mask itself
        spare = forward(RELU) if y is None else None
        return norm.backward(dy, spare if y is None else y, moments(), wanted, spare)
    dz = before_activation(device, dy, epilogue, y, forward)
    dresidual = residual_gradient(device, dy, dz) if "residual" in wanted else None
    norm = norm._replace(x=converted(device, norm.x, dz.dtype))
    gradients = norm.backward(dz, None, moments(), wanted - {"residual"}, spare=None if dresidual is dz else dz)
    return replace(gradients, x=converted(device, gradients.x, dtype), residual=dresidual)


def _by_stored_moments(
    norm: Norm,
    dy: Any,
    moments: KnownMoments,
    activation: ActivationName,
    residual: Any,
    data_format: str | None,
    result: Any,
    wrt: Wrt,
) -> NormGradients:
    device, x, shape, dtype = norm.device, norm.x, norm.x.shape, norm.x.dtype
    wanted = wanted_fields(wrt, x=x, scale=norm.scale, bias=norm.bias, residual=residual)
    dy, y = take_exactly(device, "dy", dy, shape, dtype), take_result(device, result, shape, dtype)
    residual = take_residual(device, residual, shape, dtype)

    def forward(epilogue: Epilogue) -> Array:
        wide = WIDE[dtype]
        _, kernel = plan_affine(device, shape, wide, data_format, epilogue, norm.per_sample)
        wide_x, wide_residual = converted(device, x, wide), converted(device, residual, wide)
        values = device.empty(shape, wide)
        if kernel:
            kernel(wide_x, moments.mean, moments.var, norm.scale, norm.bias, moments.epsilon, wide_residual, values)
        return values

    return _through_activation(norm, dy, check_activation(activation), y, wanted, forward, lambda: moments)


def _by_own_moments(
    device: Device,
    dy: Any,
    x: Array,
    scale: Any,
    bias: Any,
    per_sample: bool,
    groups: int | None,
    epsilon: float,
    activation: ActivationName,
    residual: Any,
    data_format: str | None,
    result: Any,
    wrt: Wrt,
) -> NormGradients:
    shape, dtype, epsilon, data_format = x.shape, x.dtype, check_epsilon(epsilon), text("data_format", data_format)
    layout, _ = plan_standardize(device, shape, dtype, data_format, PLAIN, per_sample, groups)
    scale, bias = take_scale_and_bias(device, scale, bias, layout)
    wanted = wanted_fields(wrt, x=x, scale=scale, bias=bias, residual=residual)
    dy = take_exactly(device, "dy", dy, shape, dtype)
    y, stats = take_paired_result(device, result, shape, dtype)
    residual = take_residual(device, residual, shape, dtype)
    stats_shape = (layout.batch, groups or layout.channels) if per_sample else (layout.channels,)
    known = [] if stats is None else [take_stats(device, "result[1]", stats, stats_shape, dtype)]

    def run(epilogue: Epilogue, source: Array, added: Array | None, values: Array | None) -> Array:
        _, kernel = plan_standardize(device, shape, source.dtype, data_format, epilogue, per_sample, groups)
        found = new_stats(device, stats_shape, dtype, kernel)
        if kernel:
            kernel(source, scale, bias, epsilon, added, values, found, None)
        known.append(KnownMoments(mean=found.mean, invstd=found.invstd))
        return values

    def moments() -> KnownMoments:
        if not known:
            run(PLAIN, x, None, None)
        return known[-1]

    def forward(epilogue: Epilogue) -> Array:
        wide = WIDE[dtype]
        return run(epilogue, converted(device, x, wide), converted(device, residual, wide), device.empty(shape, wide))

    norm = Norm(device, x, layout, scale, bias, per_sample, layout.channels // groups if groups else 1)
    return _through_activation(norm, dy, check_activation(activation), y, wanted, forward, moments)


def affine_channel_gradient(
    dy: Array,
    x: Array,
    scale: Array | None,
    bias: Array | None = None,
    *,
    activation: ActivationName = None,
    residual: Array | None = None,
    data_format: str | None = None,
    result: Array | None = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.affine_channel`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, scale, bias, activation, residual, data_format
        As in `ndnn.affine_channel`.
    result : array, optional
        What the forward call returned. With most activations, that saves running it again, except in float16.
    wrt : str or tuple of str, optional
        The fields that are wanted. By default, all.

    Returns
    -------
    record
        ``x``, ``scale``, ``bias`` and ``residual``, each with its argument's shape, or None. Those of the parameters
        are float32, or float64 for float64 data.

    Examples
    --------
    >>> g = ndnn.grad.affine_channel(np.ones((1, 2)), np.array([[3.0, 4.0]]), scale=[5, 6])
    >>> g.x, g.scale
    (array([[5., 6.]]), array([3., 4.]))
    """
    device, x = take_input(x)
    layout = _layout_of(x.shape, text("data_format", data_format))
    norm = Norm(device, x, layout, *take_gates(device, scale, bias, layout))
    return _by_stored_moments(norm, dy, KnownMoments(), activation, residual, data_format, result, wrt)


def batch_norm_gradient(
    dy: Array,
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
    result: Array | None = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.batch_norm`, for which `mean` and `var` are constants.

    Parameters
    ----------
    dy, result, wrt
        As in `affine_channel`.
    x, mean, var, scale, bias, epsilon, activation, residual, data_format
        As in `ndnn.batch_norm`.

    Returns
    -------
    record
        As from `affine_channel`.

    Examples
    --------
    >>> ndnn.grad.batch_norm(np.ones((2, 1)), np.array([[1.0], [3.0]]), mean=[0], var=[4], epsilon=0).x
    array([[0.5],
           [0.5]])
    """
    device, x = take_input(x)
    layout = _layout_of(x.shape, text("data_format", data_format))
    mean, var = take_mean_and_var(device, mean, var, layout)
    moments = KnownMoments(mean=mean, var=var, epsilon=check_epsilon(epsilon))
    norm = Norm(device, x, layout, *take_scale_and_bias(device, scale, bias, layout))
    return _by_stored_moments(norm, dy, moments, activation, residual, data_format, result, wrt)


def batch_norm_training_gradient(
    dy: Array,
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
    result: Any = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.batch_norm_training`, through the batch's statistics too.

    Parameters
    ----------
    dy, wrt
        As in `affine_channel`.
    x, mean, var, scale, bias, momentum, epsilon, activation, residual, data_format
        As in `ndnn.batch_norm_training`. `mean`, `var` and `momentum` do not affect the gradients.
    result : (y, stats), optional
        What the forward call returned. It saves finding the statistics again.

    Returns
    -------
    record
        As from `affine_channel`.

    Examples
    --------
    >>> x, dy = np.array([[1.0], [3.0]]), np.array([[0.0], [2.0]])
    >>> g = ndnn.grad.batch_norm_training(dy, x, [0], [1], scale=[1], bias=[0], epsilon=0)
    >>> g.scale, g.bias
    (array([2.]), array([2.]))
    """
    device, x = take_input(x)
    layout = _layout_of(x.shape, text("data_format", data_format))
    check_momentum(momentum)
    take_mean_and_var(device, mean, var, layout)
    options = epsilon, activation, residual, data_format, result, wrt
    return _by_own_moments(device, dy, x, scale, bias, False, None, *options)


def instance_norm_gradient(
    dy: Array,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-5,
    activation: ActivationName = None,
    residual: Array | None = None,
    return_stats: bool = False,
    data_format: str | None = None,
    result: Any = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.instance_norm`.

    Parameters
    ----------
    dy, wrt
        As in `affine_channel`.
    x, scale, bias, epsilon, activation, residual, return_stats, data_format
        As in `ndnn.instance_norm`. `return_stats` does not affect the gradients.
    result : array or (y, stats), optional
        What the forward call returned. With the statistics, it saves finding them again.

    Returns
    -------
    record
        As from `affine_channel`.

    Examples
    --------
    >>> ndnn.grad.instance_norm(np.array([4.0, 0, 0, 0]), np.array([1.0, 1, 3, 3]), epsilon=0, data_format="L").x
    array([ 2., -2.,  0.,  0.])
    """
    device, x = take_input(x)
    flag("return_stats", return_stats)
    options = epsilon, activation, residual, data_format, result, wrt
    return _by_own_moments(device, dy, x, scale, bias, True, None, *options)


def group_norm_gradient(
    dy: Array,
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
    result: Any = None,
    wrt: Wrt = None,
) -> NormGradients:
    """Compute the gradients of `ndnn.group_norm`.

    Parameters
    ----------
    dy, result, wrt
        As in `instance_norm`.
    x, groups, scale, bias, epsilon, activation, residual, return_stats, data_format
        As in `ndnn.group_norm`. `return_stats` does not affect the gradients.

    Returns
    -------
    record
        As from `affine_channel`.

    Examples
    --------
    >>> ndnn.grad.group_norm(np.array([4.0, 0, 0, 0]), np.array([1.0, 1, 3, 3]), 1, epsilon=0, data_format="C").x
    array([ 2., -2.,  0.,  0.])
    """
    device, x = take_input(x)
    flag("return_stats", return_stats)
    options = epsilon, activation, residual, data_format, result, wrt
    return _by_own_moments(device, dy, x, scale, bias, True, check_groups(groups), *options)
