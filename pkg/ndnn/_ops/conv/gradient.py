"""The gradients of convolution and of transposed convolution, which are the same three products in other roles."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from ..._core.arrays import adopt, filled, take_channels, take_input, take_residual
from ..._core.conversion import converted, dense_weight
from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import PLAIN, ActivationName, Epilogue, check_activation
from ..._core.geometry import Layout
from ..._core.gradients import ProductGradients, Wrt, take_exactly, take_result, wanted_fields
from ..._core.options import Ints, Padding, freeze, memoised, text
from ..._core.precision import is_fast
from ..._core.problems import ConvProblem, WeightGradientProblem
from ..._core.types import WIDE, Array, DType, Shape
from ..._core.weights import Weights
from ..activation import before_activation, residual_gradient
from ..bias import bias_gradient
from .adjoint import Adjoint
from .filters import Filters, check_filters, check_padding_mode, freeze_window, read_input
from .forward import describe_conv
from .padding import InputGradient, plan_input_gradient
from .transposed import check_output_padding, describe_transposed


class Products:
    """A convolution, its adjoint, and its weight's gradient. Each is planned when it is first needed."""

    def __init__(self, device: Device, conv: ConvProblem) -> None:
        self._device, self._conv = device, conv
        self._kernels: dict[Epilogue, Kernel] = {}
        self._adjoints: dict[Epilogue, Adjoint] = {}

    def convolve(
        self, x: Array, weights: Weights, residual: Array | None, shape: Shape, epilogue: Epilogue, /
    ) -> Array:
        y = self._device.empty(shape, x.dtype)
        if y.size:
            if epilogue not in self._kernels:
                self._kernels[epilogue] = make_kernel(self._device, self._conv._replace(epilogue=epilogue))
            self._kernels[epilogue](x, weights, residual, y)
        return y

    def adjoint(self, epilogue: Epilogue = PLAIN) -> Adjoint:
        """Only with zero padding."""
        if epilogue not in self._adjoints:
            self._adjoints[epilogue] = Adjoint(self._device, self._conv._replace(epilogue=epilogue))
        return self._adjoints[epilogue]

    def transpose(
        self, dy: Array, weights: Weights, residual: Array | None, shape: Shape, epilogue: Epilogue, /
    ) -> Array:
        """With a padding mode, there is no bias, residual or epilogue."""
        device = self._device
        if not self._conv.batch:
            return device.empty(shape, dy.dtype)
        if not self._conv.padding_mode:
            return self.adjoint(epilogue).run(dy, weights, residual, device.empty(shape, dy.dtype))
        wide = WIDE[dy.dtype]
        wide_weights = Weights(converted(device, weights.weight, wide), None, None)
        dx = self._through_padding(converted(device, dy, wide), wide_weights)
        return converted(device, dx.reshape(shape), dy.dtype)

    @cached_property
    def _through_padding(self) -> InputGradient:
        return plan_input_gradient(self._device, self._conv._replace(dtype=WIDE[self._conv.dtype]))

    @cached_property
    def _weight_kernel(self) -> Kernel:
        return make_kernel(self._device, WeightGradientProblem(conv=self._conv))

    def weight_gradient(self, x: Array, dy: Array, shape: Shape) -> Array:
        if not x.size:
            return filled(self._device, shape, WIDE[x.dtype], 0)
        dweight = self._device.empty(shape, WIDE[x.dtype])
        self._weight_kernel(x, dy, dweight)
        return dweight


@memoised
def plan_products(
    device: Device, shape: Shape, dtype: DType, data_format: str | None, filters: Filters, extras: Shape = ()
) -> tuple[Products, Layout]:
    """And the layout of the operator's result."""
    x = read_input(shape, data_format, filters)
    if filters.transposed:
        conv, y = describe_transposed(x, dtype, filters, extras, PLAIN, prepared=False)
    else:
        conv, y = describe_conv(x, dtype, filters, channels_last=x.channels_last, epilogue=PLAIN, prepared=False)
    return Products(device, conv), y


def _gradients(
    device: Device,
    dy: Any,
    x: Array,
    weight: Array,
    bias: Any,
    residual: Any,
    filters: Filters,
    extras: Shape,
    activation: ActivationName,
    data_format: str | None,
    result: Any,
    wrt: Wrt,
) -> ProductGradients:
    dtype, epilogue = x.dtype, check_activation(activation)
    data_format = text("data_format", data_format)

    def plan(dtype: DType) -> tuple[Products, Layout]:
        return plan_products(device, x.shape, dtype, data_format, filters, extras)

    products, layout = plan(dtype)
    shape, wanted = layout.shape, wanted_fields(wrt, x=x, weight=weight, bias=bias, residual=residual)
    dy, y = take_exactly(device, "dy", dy, shape, dtype), take_result(device, result, shape, dtype)
    if bias is not None:
        bias = take_channels(device, "bias", bias, layout.channels, WIDE[dtype])
    weight, residual = dense_weight(device, weight, dtype), take_residual(device, residual, shape, dtype)

    def run_forward(epilogue: Epilogue) -> Array:
        wide_products, _ = plan(WIDE[dtype])
        forward = wide_products.transpose if filters.transposed else wide_products.convolve
        wide_x, wide_weight, wide_residual = (converted(device, each, WIDE[dtype]) for each in (x, weight, residual))
        return forward(wide_x, Weights(wide_weight, None, bias), wide_residual, shape, epilogue)

    dz = before_activation(device, dy, epilogue if wanted else PLAIN, y, run_forward)
    if dz.dtype != dtype:
        products, _ = plan(dz.dtype)
    dx = dweight = dbias = dresidual = None
    if "bias" in wanted:
        dbias = bias_gradient(device, dz, layout, bias.shape)
    if "weight" in wanted:
        source = converted(device, x, dz.dtype)
        if filters.transposed:
            dweight = products.weight_gradient(dz, source, weight.shape)
        else:
            dweight = products.weight_gradient(source, dz, weight.shape)
        del source  # before dx needs the room
    if "x" in wanted:
        backward = products.convolve if filters.transposed else products.transpose
        dx = backward(dz, Weights(converted(device, weight, dz.dtype), None, None), None, x.shape, PLAIN)
        dx = converted(device, dx, dtype)
    if "residual" in wanted:
        dresidual = residual_gradient(device, dy, dz)
    return ProductGradients(x=dx, weight=dweight, bias=dbias, residual=dresidual)


def conv_gradient(
    dy: Array,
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
    result: Array | None = None,
    wrt: Wrt = None,
) -> ProductGradients:
    """Compute the gradients of `ndnn.conv`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, weight, bias, stride, padding, padding_mode, dilation, groups, activation, residual, data_format, precision
        As in `ndnn.conv`.
    result : array, optional
        What the forward call returned. With most activations, that saves running it again, except in float16.
    wrt : str or tuple of str, optional
        The fields that are wanted. By default, all.

    Returns
    -------
    record
        ``x``, ``weight``, ``bias`` and ``residual``, each with its argument's shape, or None. Those of the parameters
        are float32, or float64 for float64 data.

    Examples
    --------
    >>> g = ndnn.grad.conv(np.ones(2), np.arange(6.0), [[[1, 2, 3]]], stride=2, data_format="L")
    >>> g.x, g.weight
    (array([1., 2., 4., 2., 3., 0.]), array([[[2., 4., 6.]]]))
    """
    device, x = take_input(x)
    weight, window = adopt(device, "weight", weight), freeze_window(stride, padding, dilation, groups)
    mode, fast = check_padding_mode(padding_mode), is_fast(precision)
    filters = check_filters("weight", weight.shape, **window, padding_mode=mode, fast=fast)
    return _gradients(device, dy, x, weight, bias, residual, filters, (), activation, data_format, result, wrt)


def conv_transpose_gradient(
    dy: Array,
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
    result: Array | None = None,
    wrt: Wrt = None,
) -> ProductGradients:
    """Compute the gradients of `ndnn.conv_transpose`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, weight, bias, stride, padding, output_padding, dilation, groups, activation, residual, data_format, precision
        As in `ndnn.conv_transpose`.
    result : array, optional
        What the forward call returned. With most activations, that saves running it again, except in float16.
    wrt : str or tuple of str, optional
        The fields that are wanted. By default, all.

    Returns
    -------
    record
        ``x``, ``weight``, ``bias`` and ``residual``, each with its argument's shape, or None. Those of the parameters
        are float32, or float64 for float64 data.

    Examples
    --------
    >>> g = ndnn.grad.conv_transpose(np.arange(4.0), np.ones(2), [[[1, 10]]], stride=2, data_format="L")
    >>> g.x, g.weight
    (array([10., 32.]), array([[[2., 4.]]]))
    """
    device, x = take_input(x)
    weight, window = adopt(device, "weight", weight), freeze_window(stride, padding, dilation, groups)
    filters = check_filters("weight", weight.shape, **window, transposed=True, fast=is_fast(precision))
    extras = check_output_padding(freeze("output_padding", output_padding), filters)
    return _gradients(device, dy, x, weight, bias, residual, filters, extras, activation, data_format, result, wrt)
