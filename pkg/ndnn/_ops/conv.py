"""Convolution."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.arrays import CPU, adopt, check_shape, deliver, host_copy, result, take_channels, take_input, take_residual
from .._core.conv_bn import ConvBN, UnitArrays
from .._core.device import Device, Kernel, make_kernel
from .._core.epilogue import ActivationName, Epilogue, activation_name, check_activation
from .._core.geometry import Layout, check_format, format_advice, read_layout, three_axes, window_axis, window_rank
from .._core.layers import Layer, StoredWeights
from .._core.options import (
    Frozen,
    Ints,
    Padding,
    bounded,
    check_epsilon,
    freeze,
    integer,
    memoised,
    padding_per_axis,
    per_axis,
    text,
)
from .._core.problems import ConvProblem, FoldNormProblem
from .._core.types import FLOAT64, WIDE, Array, DType, Shape
from .._core.weights import Weights


class Filters(NamedTuple):
    """All of a convolution that is known without `x`, checked."""

    name: str  # what errors call the weight
    shape: Shape
    stride: Shape
    padding: tuple[tuple[int, int] | None, ...]
    dilation: Shape
    groups: int


class ConvPlan(NamedTuple):
    layout: Layout  # of the result
    shape: Shape
    kernel: Kernel | None  # None for an empty batch

    def run(self, x: Array, weights: Weights, residual: Array | None, y: Array) -> Array:
        if self.kernel:
            self.kernel(x, weights, residual, y)
        return y


def freeze_window(stride: Ints, padding: Padding, dilation: Ints, groups: int) -> dict[str, Frozen]:
    return {
        "stride": freeze("stride", stride),
        "padding": freeze("padding", padding),
        "dilation": freeze("dilation", dilation),
        "groups": groups if type(groups) is int else integer("groups", groups),
    }


@memoised
def check_filters(name: str, shape: Shape, stride: Frozen, padding: Frozen, dilation: Frozen, groups: int) -> Filters:
    rank = len(shape) - 2
    if not 1 <= rank <= 3 or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}; expected (out_channels, in_channels / groups, *kernel), "
            "with 1 to 3 kernel axes and none empty"
        )
    owner = name.removesuffix("weight")  # such as "conv1."
    if shape[0] % bounded(f"{owner}groups", groups, 1):
        raise ValueError(f"{owner}groups is {groups}; expected a divisor of the {shape[0]} output channels of {name}")
    strides, dilations = per_axis(f"{owner}stride", stride, rank), per_axis(f"{owner}dilation", dilation, rank)
    paddings = padding_per_axis(padding, rank, f"{owner}padding")
    return Filters(name=name, shape=shape, stride=strides, padding=paddings, dilation=dilations, groups=groups)


def check_unit(device: Device, name: str, unit: ConvBN) -> tuple[UnitArrays, Filters]:
    label = f"{name}.weight"
    weight = adopt(device, label, unit.weight)
    filters = check_filters(label, weight.shape, **freeze_window(unit.stride, unit.padding, unit.dilation, unit.groups))
    channels = filters.shape[0]
    arrays = UnitArrays(
        weight=weight,
        mean=take_channels(device, f"{name}.mean", unit.mean, channels),
        var=take_channels(device, f"{name}.var", unit.var, channels),
        scale=None if unit.scale is None else take_channels(device, f"{name}.scale", unit.scale, channels),
        bias=None if unit.bias is None else take_channels(device, f"{name}.bias", unit.bias, channels),
    )
    return arrays, filters


def private_unit(name: str, unit: ConvBN) -> ConvBN:
    fields = freeze_window(unit.stride, unit.padding, unit.dilation, unit.groups)
    for field in UnitArrays._fields:
        value = getattr(unit, field)
        fields[field] = None if value is None else host_copy(f"{name}.{field}", value)
    return ConvBN(**fields)


@memoised
def _plan_fold(device: Device, channels: int, dtype: DType) -> Kernel:
    return make_kernel(device, FoldNormProblem(dtype=dtype, channels=channels))


def fold_norm(device: Device, unit: UnitArrays, epsilon: float, dtype: DType) -> tuple[Array, Array]:
    """The scale and bias, in the compute type of `dtype`, that stand for a unit's norm."""
    shape, wide = unit.mean.shape, WIDE[dtype]
    scale, bias = device.empty(shape, wide), device.empty(shape, wide)
    _plan_fold(device, shape[0], wide)(unit.mean, unit.var, unit.scale, unit.bias, epsilon, scale, bias)
    return scale, bias


def store_unit(unit: UnitArrays, epsilon: float) -> StoredWeights:
    """A unit of private host arrays, with its norm folded."""
    return StoredWeights(unit.weight, *fold_norm(CPU, unit, epsilon, FLOAT64))


def _misfit(x: Layout, filters: Filters) -> str | None:
    """Why `filters` is not for the axes and channels of `x`, if it is not."""
    out_channels, group_channels, *kernel = filters.shape
    if len(kernel) != len(x.spatial):
        return f"{filters.name} has shape {filters.shape}; expected {len(x.spatial)} kernel axes, as x has"
    if group_channels * filters.groups != x.channels:
        return (
            f"{filters.name} has shape {filters.shape} and groups is {filters.groups}, for {group_channels * filters.groups} "
            f"input channels; expected the {x.channels} that its input has"
        )
    if out_channels > 1 and not x.has_channels:
        return f"data_format has no C; expected one, as {filters.name} has {out_channels} output channels"
    return None


def read_input(shape: Shape, data_format: str | None, filters: Filters) -> Layout:
    """Name the axes of a user's `x`, which `filters` is to read."""
    x = read_layout(shape, data_format, least_rank=3)
    if why := _misfit(x, filters):
        window_rank(x)  # with no spatial axis, the weight is not to blame
        raise ValueError(why + format_advice(x, lambda other: not _misfit(other, filters)))
    return x


def plan_conv(
    device: Device,
    x: Layout,
    dtype: DType,
    filters: Filters,
    *,
    channels_last: bool,
    epilogue: Epilogue,
    prepared: bool,
) -> ConvPlan:
    """Plan a convolution whose result is `channels_last` or not, whichever `x` is."""
    if why := _misfit(x, filters):
        raise ValueError(why)
    out_channels, _, *kernel = filters.shape
    windows = zip(x.spatial, kernel, filters.stride, filters.dilation, filters.padding, strict=True)
    axes = [window_axis(filters.name, *window) for window in windows]
    y = x.resized(out_channels, axes)._replace(channels_last=channels_last)
    problem = ConvProblem(
        dtype=dtype,
        batch=x.batch,
        in_channels=x.channels,
        out_channels=y.channels,
        groups=filters.groups,
        axes=three_axes(axes),
        x_channels_last=x.channels_last,
        y_channels_last=channels_last,
        epilogue=epilogue,
        prepared=prepared,
    )
    return ConvPlan(layout=y, shape=y.shape, kernel=make_kernel(device, problem) if x.batch else None)


@memoised
def _plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    filters: Filters,
    epilogue: Epilogue,
    prepared: bool,
) -> ConvPlan:
    x = read_input(shape, data_format, filters)
    return plan_conv(device, x, dtype, filters, channels_last=x.channels_last, epilogue=epilogue, prepared=prepared)


def _convolve(device: Device, plan: ConvPlan, x: Array, weights: Weights, residual: Any, out: Any) -> Array:
    residual = take_residual(device, residual, plan.shape, x.dtype)
    y = result(device, out, plan.shape, x.dtype, (x, weights.weight, weights.bias), (residual,))
    return deliver(device, plan.run(x, weights, residual, y), out)


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    activation: ActivationName = None,
    residual: Array | None = None,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Compute ``activation(correlate(x, weight) + bias + residual)`` on 1 to 3 spatial axes.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    weight : array of shape (out_channels, in_channels / groups, *kernel)
        The same in every data format.
    bias : array of shape (out_channels,), optional
    stride, dilation : int or one for each axis
    padding : int, one for each axis, a (before, after) pair for each axis, "valid" or "same"
    groups : int
    activation : str or ("leaky_relu", slope), optional
        As in `activate`.
    residual : array of the result's shape, optional
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HW"``. By default batch, channels, then the rest.
    out : array, optional
        Where to write the result.

    Returns
    -------
    array
        With the axes and type of `x`.

    Examples
    --------
    >>> ndnn.conv(np.ones((2, 3)), np.ones((1, 1, 3, 3)), padding="same", data_format="HW")
    array([[4., 6., 4.],
           [4., 6., 4.]])
    """
    device, x = take_input(x)
    weight = adopt(device, "weight", weight)
    filters = check_filters("weight", weight.shape, **freeze_window(stride, padding, dilation, groups))
    plan = _plan(
        device, x.shape, x.dtype, text("data_format", data_format), filters, check_activation(activation), False
    )
    if bias is not None:
        bias = take_channels(device, "bias", bias, filters.shape[0], WIDE[x.dtype])
    return _convolve(device, plan, x, Weights(device.dense(weight, x.dtype), None, bias), residual, out)


class Conv(Layer):
    """A convolution that copies its parameters and packs them once.

    ``layer(x, *, residual=None, out=None)`` gives what `conv` gives, on the device of `x`.

    Parameters
    ----------
    weight, bias, stride, padding, dilation, groups, activation, data_format
        As in `conv`.

    Examples
    --------
    >>> layer = ndnn.Conv(np.ones((8, 3, 3, 3)), stride=2, padding=1, data_format="HWC")
    >>> layer(np.zeros((32, 48, 3), np.float32)).shape
    (16, 24, 8)
    """

    _derived = "_filters", "_epilogue", "_format", "_weights"

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        activation: ActivationName = None,
        data_format: str | None = None,
    ) -> None:
        self._prepare(weight, bias, activation, data_format, **freeze_window(stride, padding, dilation, groups))

    @classmethod
    def from_conv_bn(
        cls, unit: ConvBN, *, epsilon: float = 1e-5, activation: ActivationName = None, data_format: str | None = None
    ) -> Conv:
        """Make one layer of a convolution and its batch norm, which is folded in float64.

        Parameters
        ----------
        unit : ConvBN
            Its arrays are copied.
        epsilon : float
            As in `batch_norm`.
        activation, data_format
            As in `conv`.

        Returns
        -------
        Conv
            It computes ``activation(batch_norm(conv(x)) + residual)``.

        Examples
        --------
        >>> unit = ndnn.ConvBN([[[2]]], scale=[3], bias=[1], mean=[2], var=[4])
        >>> ndnn.Conv.from_conv_bn(unit, epsilon=0, activation="relu")(np.array([[[3.0, -3.0]]]))
        array([[[7., 0.]]])
        """
        if not isinstance(unit, ConvBN):
            raise TypeError(f"unit is a {type(unit).__name__}; expected a ConvBN")
        arrays, _ = check_unit(CPU, "unit", private_unit("unit", unit))
        folded = store_unit(arrays, check_epsilon(epsilon))
        window = freeze_window(unit.stride, unit.padding, unit.dilation, unit.groups)
        layer = cls(folded.weight, folded.bias, activation=activation, data_format=data_format, **window)
        # The scale stays apart from the weight, as their product may be out of float16's range.
        layer._arguments["scale"] = folded.scale
        layer._weights = StoredWeights(layer._weights.weight, folded.scale, layer._weights.bias)
        return layer

    def _prepare(
        self,
        weight: Array,
        bias: Array | None,
        activation: ActivationName,
        data_format: str | None,
        scale: Array | None = None,
        **window: Frozen,
    ) -> None:
        weight = host_copy("weight", weight)
        self._filters, self._epilogue = check_filters("weight", weight.shape, **window), check_activation(activation)
        self._format = check_format(data_format)
        if bias is not None:
            bias = check_shape("bias", host_copy("bias", bias), weight.shape[:1])
        self._weights = StoredWeights(weight, scale, bias)
        self._arguments = {
            "weight": weight,
            "bias": bias,
            "activation": activation_name(self._epilogue),
            "data_format": data_format,
        } | window
        if scale is not None:
            self._arguments["scale"] = scale

    def __call__(self, x: Array, *, residual: Array | None = None, out: Array | None = None) -> Array:
        device, x = take_input(x)
        plan = _plan(device, x.shape, x.dtype, self._format, self._filters, self._epilogue, True)
        return _convolve(device, plan, x, self._weights.on(device, x.dtype), residual, out)
