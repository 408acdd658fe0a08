"""Convolution."""

from __future__ import annotations

from typing import NamedTuple

from ..._core.arrays import (
    CPU,
    adopt,
    check_input,
    check_shape,
    host_copy,
    take_channels,
)
from ..._core.calls import replayed, replayed_method, run_product
from ..._core.conv_bn import ConvBN
from ..._core.conversion import dense_weight
from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import ActivationName, Epilogue, activation_name, check_activation
from ..._core.geometry import Layout, check_format, three_axes, window_axis
from ..._core.layers import Layer, StoredWeights
from ..._core.options import (
    Frozen,
    Ints,
    Padding,
    check_epsilon,
    memoised,
    text,
)
from ..._core.precision import is_fast, may_round, precision_argument
from ..._core.problems import ConvProblem, PaddingMode
from ..._core.types import WIDE, Array, DType, Shape
from ..._core.weights import Weights
from .filters import Filters, check_filters, check_padding_mode, freeze_window, in_either_layout, misfit, read_input
from .units import check_unit, private_unit, store_unit


class ConvPlan(NamedTuple):
    layout: Layout  # of the result
    shape: Shape
    kernel: Kernel | None  # None for an empty batch

    def run(self, x: Array, weights: Weights, residual: Array | None, y: Array) -> Array:
        if self.kernel:
            self.kernel(x, weights, residual, y)
        return y


def describe_conv(
    x: Layout, dtype: DType, filters: Filters, *, channels_last: bool, epilogue: Epilogue, prepared: bool
) -> tuple[ConvProblem, Layout]:
    """The problem, and the layout of its result, which is `channels_last` or not, whichever `x` is."""
    if why := misfit(x, filters):
        raise ValueError(why)
    windows = zip(x.spatial, filters.shape[2:], filters.stride, filters.dilation, filters.padding, strict=True)
    axes = [window_axis(filters.name, *window) for window in windows]
    is_padded = any(axis.before or axis.after for axis in axes)
    if filters.padding_mode and not x.pixels:
        raise ValueError(f"x has shape {x.shape}; expected an element on each spatial axis for padding_mode to repeat")
    y = x.resized(filters.out_channels, axes)._replace(channels_last=channels_last)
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
        padding_mode=filters.padding_mode if is_padded else PaddingMode.ZEROS,
        fast=may_round(filters.fast, dtype),
    )
    return problem, y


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
    problem, y = describe_conv(x, dtype, filters, channels_last=channels_last, epilogue=epilogue, prepared=prepared)
    return ConvPlan(layout=y, shape=y.shape, kernel=make_kernel(device, problem) if x.batch else None)


@memoised
def _plan(
    device: Device,
    shape: Shape,
    swapped: bool,
    dtype: DType,
    data_format: str | None,
    filters: Filters,
    epilogue: Epilogue,
    prepared: bool,
) -> ConvPlan:
    x = read_input(shape, data_format, filters)
    source = x.swapped() if swapped else x
    return plan_conv(
        device, source, dtype, filters, channels_last=x.channels_last, epilogue=epilogue, prepared=prepared
    )


@replayed
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: Ints = 1,
    groups: int = 1,
    activation: ActivationName = None,
    residual: Array | None = None,
    data_format: str | None = None,
    precision: str = "full",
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
    padding_mode : {"zeros", "reflect", "symmetric", "edge", "wrap"}
        What the padding holds, as in `numpy.pad`.
    groups : int
    activation : str or (str, float), optional
        As in `activate`.
    residual : array of the result's shape, optional
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HW"``. By default batch, channels, then the rest.
    precision : {"full", "fast"}
        ``"fast"`` allows the operands to be rounded where that saves time. The error is then at most 3e-3 of the
        largest magnitude in the result. float64 is never rounded.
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
    device, x, dtype = check_input(x)
    weight = adopt(device, "weight", weight)
    window = freeze_window(stride, padding, dilation, groups)
    mode, fast = check_padding_mode(padding_mode), is_fast(precision)
    filters = check_filters("weight", weight.shape, **window, padding_mode=mode, fast=fast)
    data_format = text("data_format", data_format)
    source, swapped = in_either_layout(device, x, dtype, data_format, filters)
    plan = _plan(device, x.shape, swapped, dtype, data_format, filters, check_activation(activation), False)
    if bias is not None:
        bias = take_channels(device, "bias", bias, filters.shape[0], WIDE[dtype])
    weights = Weights(dense_weight(device, weight, dtype), None, bias)
    return run_product(device, plan.kernel, plan.shape, source, weights, residual, out)


class Conv(Layer):
    """A convolution that copies its parameters and packs them once.

    ``layer(x, *, residual=None, out=None)`` gives what `conv` gives, on the device of `x`.

    Parameters
    ----------
    weight, bias, stride, padding, padding_mode, dilation, groups, activation, data_format, precision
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
        padding_mode: str = "zeros",
        dilation: Ints = 1,
        groups: int = 1,
        activation: ActivationName = None,
        data_format: str | None = None,
        precision: str = "full",
    ) -> None:
        window = freeze_window(stride, padding, dilation, groups)
        self._prepare(weight, bias, activation, data_format, padding_mode=padding_mode, precision=precision, **window)

    @classmethod
    def from_conv_bn(
        cls,
        unit: ConvBN,
        *,
        epsilon: float = 1e-5,
        activation: ActivationName = None,
        padding_mode: str = "zeros",
        data_format: str | None = None,
        precision: str = "full",
    ) -> Conv:
        """Make one layer of a convolution and its batch norm, which is folded in float64.

        Parameters
        ----------
        unit : ConvBN
            Its arrays are copied.
        epsilon : float
            As in `batch_norm`.
        activation, padding_mode, data_format, precision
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
        layer = cls(
            folded.weight,
            folded.bias,
            activation=activation,
            padding_mode=padding_mode,
            data_format=data_format,
            **window,
        )
        # The scale stays apart from the weight, as their product may be out of float16's range.
        arguments = layer._arguments | precision_argument(is_fast(precision))  # a subclass may have set its own
        layer._prepare(**arguments, scale=folded.scale)
        return layer

    def _prepare(
        self,
        weight: Array,
        bias: Array | None,
        activation: ActivationName,
        data_format: str | None,
        scale: Array | None = None,
        padding_mode: str = "zeros",
        precision: str = "full",
        **window: Frozen,
    ) -> None:
        weight = host_copy("weight", weight)
        mode, fast = check_padding_mode(padding_mode), is_fast(precision)
        self._filters = check_filters("weight", weight.shape, **window, padding_mode=mode, fast=fast)
        self._epilogue = check_activation(activation)
        self._format = check_format(data_format)
        if bias is not None:
            bias = check_shape("bias", host_copy("bias", bias), weight.shape[:1])
        self._weights, self._replays = StoredWeights(weight, scale, bias), {}
        self._arguments = {
            "weight": weight,
            "bias": bias,
            "activation": activation_name(self._epilogue),
            "padding_mode": padding_mode,
            "data_format": data_format,
            **window,
            **precision_argument(fast),
        }
        if scale is not None:
            self._arguments["scale"] = scale

    @replayed_method
    def __call__(self, x: Array, *, residual: Array | None = None, out: Array | None = None) -> Array:
        device, x, dtype = check_input(x)
        source, swapped = in_either_layout(device, x, dtype, self._format, self._filters)
        plan = _plan(device, x.shape, swapped, dtype, self._format, self._filters, self._epilogue, True)
        return run_product(device, plan.kernel, plan.shape, source, self._weights.on(device, dtype), residual, out)
