"""Transposed convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._core.arrays import adopt, check_shape, host_copy, take_channels, take_input
from ..._core.calls import replayed, replayed_method, run_product
from ..._core.conversion import dense_weight
from ..._core.device import Device
from ..._core.epilogue import ActivationName, Epilogue, activation_name, check_activation
from ..._core.geometry import Layout, check_format, check_result_size, three_axes
from ..._core.layers import Layer, StoredWeights
from ..._core.options import Frozen, Ints, Padding, freeze, memoised, per_axis, text
from ..._core.precision import is_fast, may_round, precision_argument
from ..._core.problems import Axis, ConvProblem
from ..._core.types import WIDE, Array, DType, Shape
from ..._core.weights import Weights
from .adjoint import Adjoint
from .filters import Filters, check_filters, freeze_window, read_input


@memoised
def check_output_padding(output_padding: Frozen, filters: Filters) -> Shape:
    extras = per_axis("output_padding", output_padding, len(filters.stride), least=0)
    if any(extras) and None in filters.padding:
        raise ValueError(f"output_padding is {output_padding}; expected 0, as padding is 'same'")
    if any(extra >= max(limits) for extra, *limits in zip(extras, filters.stride, filters.dilation, strict=True)):
        raise ValueError(
            f"output_padding is {output_padding}; expected less than the stride {filters.stride} "
            f"or the dilation {filters.dilation}"
        )
    return extras


def describe_transposed(
    x: Layout, dtype: DType, filters: Filters, extras: Shape, epilogue: Epilogue, prepared: bool
) -> tuple[ConvProblem, Layout]:
    """The convolution whose adjoint this is, and the layout of the adjoint's result."""
    axes = []
    windows = zip(x.spatial, filters.shape[2:], filters.stride, filters.dilation, filters.padding, extras, strict=True)
    for out, kernel, stride, dilation, padding, extra in windows:
        axis = Axis(out=out, kernel=kernel, stride=stride, dilation=dilation)
        if padding is None:
            total = max(axis.span - stride, 0)
            size, (before, after) = out * stride, (total // 2, total - total // 2)
        else:
            size, (before, after) = (out - 1) * stride + axis.span - sum(padding) + extra, padding
        if not out:
            raise ValueError(f"x has shape {x.shape}; expected at least one element on each spatial axis")
        if size < 1:
            raise ValueError(f"padding {padding} leaves no output on an axis of x with {out} elements; expected less")
        axes.append(axis._replace(size=size, before=before, after=after))
    y = x._replace(channels=filters.out_channels, spatial=tuple(axis.size for axis in axes))
    check_result_size(y.shape)
    problem = ConvProblem(
        dtype=dtype,
        batch=x.batch,
        in_channels=y.channels,
        out_channels=x.channels,
        groups=filters.groups,
        axes=three_axes(axes),
        x_channels_last=x.channels_last,
        y_channels_last=x.channels_last,
        epilogue=epilogue,
        prepared=prepared,
        fast=may_round(filters.fast, dtype),
    )
    return problem, y


class _Plan(NamedTuple):
    shape: Shape
    adjoint: Adjoint


@memoised
def _plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    filters: Filters,
    extras: Shape,
    epilogue: Epilogue,
    prepared: bool,
) -> _Plan:
    problem, y = describe_transposed(
        read_input(shape, data_format, filters), dtype, filters, extras, epilogue, prepared
    )
    return _Plan(shape=y.shape, adjoint=Adjoint(device, problem))


def _run(device: Device, plan: _Plan, x: Array, weights: Weights, residual: Any, out: Any) -> Array:
    return run_product(
        device, plan.adjoint.run, plan.shape, x, weights, residual, out, plan.adjoint.may_replace_residual
    )


@replayed
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    activation: ActivationName = None,
    residual: Array | None = None,
    data_format: str | None = None,
    precision: str = "full",
    out: Array | None = None,
) -> Array:
    """Compute the adjoint of `conv` with the same weight and options, and then ``activation(... + bias + residual)``.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    weight : array of shape (in_channels, out_channels / groups, *kernel)
    bias : array of shape (out_channels,), optional
    stride, padding, dilation, groups
        Those of the convolution whose adjoint this is. ``"same"`` gives ``size * stride`` outputs.
    output_padding : int or one for each axis
        More outputs at the end of an axis. It is less than the stride or the dilation.
    activation, residual, data_format, precision, out
        As in `conv`.

    Returns
    -------
    array
        With the axes and type of `x`. An axis has ``(size - 1) * stride + span - before - after + output_padding``
        elements.

    Examples
    --------
    >>> ndnn.conv_transpose(np.array([1.0, 2.0]), [[[1, 10, 100]]], stride=2, data_format="L")
    array([  1.,  10., 102.,  20., 200.])
    """
    device, x = take_input(x)
    weight = adopt(device, "weight", weight)
    window = freeze_window(stride, padding, dilation, groups)
    filters = check_filters("weight", weight.shape, **window, transposed=True, fast=is_fast(precision))
    extras = check_output_padding(freeze("output_padding", output_padding), filters)
    epilogue = check_activation(activation)
    plan = _plan(device, x.shape, x.dtype, text("data_format", data_format), filters, extras, epilogue, False)
    if bias is not None:
        bias = take_channels(device, "bias", bias, filters.out_channels, WIDE[x.dtype])
    return _run(device, plan, x, Weights(dense_weight(device, weight, x.dtype), None, bias), residual, out)


class ConvTranspose(Layer):
    """A transposed convolution that copies its parameters and packs them once.

    ``layer(x, *, residual=None, out=None)`` gives what `conv_transpose` gives, on the device of `x`.

    Parameters
    ----------
    weight, bias, stride, padding, output_padding, dilation, groups, activation, data_format, precision
        As in `conv_transpose`.

    Examples
    --------
    >>> layer = ndnn.ConvTranspose(np.ones((8, 4, 2, 2)), stride=2, data_format="HWC")
    >>> layer(np.zeros((16, 24, 8), np.float32)).shape
    (32, 48, 4)
    """

    _derived = "_filters", "_extras", "_epilogue", "_format", "_weights"

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        activation: ActivationName = None,
        data_format: str | None = None,
        precision: str = "full",
    ) -> None:
        window = freeze_window(stride, padding, dilation, groups)
        extras = freeze("output_padding", output_padding)
        self._prepare(weight, bias, extras, activation, data_format, precision, **window)

    def _prepare(
        self,
        weight: Array,
        bias: Array | None,
        output_padding: Frozen,
        activation: ActivationName,
        data_format: str | None,
        precision: str = "full",
        **window: Frozen,
    ) -> None:
        weight = host_copy("weight", weight)
        self._filters = check_filters("weight", weight.shape, **window, transposed=True, fast=is_fast(precision))
        self._extras, self._epilogue = check_output_padding(output_padding, self._filters), check_activation(activation)
        self._format = check_format(data_format)
        if bias is not None:
            bias = check_shape("bias", host_copy("bias", bias), (self._filters.out_channels,))
        self._weights, self._replays = StoredWeights(weight, None, bias), {}
        self._arguments = {
            "weight": weight,
            "bias": bias,
            "output_padding": output_padding,
            "activation": activation_name(self._epilogue),
            "data_format": data_format,
            **window,
            **precision_argument(self._filters.fast),
        }

    @replayed_method
    def __call__(self, x: Array, *, residual: Array | None = None, out: Array | None = None) -> Array:
        device, x = take_input(x)
        plan = _plan(device, x.shape, x.dtype, self._format, self._filters, self._extras, self._epilogue, True)
        return _run(device, plan, x, self._weights.on(device, x.dtype), residual, out)
