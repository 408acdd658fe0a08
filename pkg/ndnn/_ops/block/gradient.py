"""The ResNet basic block's backward pass."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from ..._core.arrays import take_input
from ..._core.conv_bn import ConvBN, UnitArrays
from ..._core.conversion import converted, dense_weight
from ..._core.device import Device
from ..._core.epilogue import PLAIN
from ..._core.geometry import Layout
from ..._core.gradients import Wrt, take_exactly, take_paired_result, wanted_fields
from ..._core.options import check_epsilon, check_momentum, flag
from ..._core.precision import is_fast
from ..._core.problems import KnownMoments
from ..._core.records import Record
from ..._core.types import WIDE, Array, DType
from ..._core.weights import Weights
from ..conv.filters import Filters, read_input
from ..conv.gradient import Products, plan_products
from ..norm.gradient_plan import Norm, take_stats
from .forward import check_units, plan_block
from .training import resnet_basic_block_training


class UnitGradients(Record):
    """Of a `ConvBN`. `scale` and `bias` are None if its own are."""

    weight: Array
    scale: Array | None
    bias: Array | None


class BlockGradients(Record):
    """Of a block. A field is None if its argument was, or if `wrt` left it out."""

    x: Array | None
    conv1: UnitGradients | None
    conv2: UnitGradients | None
    shortcut: UnitGradients | None


class _Backward(NamedTuple):
    """What a unit's backward pass gives."""

    output: Array  # the gradient of the convolution's output
    residual: Array | None
    parameters: UnitGradients | None


class _Unit(NamedTuple):
    """A convolution and its norm, with what the forward pass left of them."""

    name: str
    source: Array
    weights: Weights
    products: Products
    norm: Norm
    moments: KnownMoments

    def backward(
        self, dy: Array, y: Array, wanted: Collection[str], *, residual: bool = False, spare: Array | None = None
    ) -> _Backward:
        """Back through ReLU, whose result was `y`, and through the norm."""
        fields = ["x"] + ["residual"] * residual + ["scale", "bias"] * (self.name in wanted)
        g = self.norm.backward(dy, y, self.moments, fields, spare)
        parameters = None
        if self.name in wanted:
            weight = self.products.weight_gradient(self.source, g.x, self.weights.weight.shape)
            parameters = UnitGradients(weight=weight, scale=g.scale, bias=g.bias)
        return _Backward(output=g.x, residual=g.residual, parameters=parameters)

    def source_gradient(self, doutput: Array, total: Array | None = None) -> Array:
        """In a new array, or added to `total`."""
        if total is None:
            return self.products.transpose(doutput, self.weights, None, self.source.shape, PLAIN)
        self.products.adjoint().add(doutput, self.weights, total)
        return total


def _saved_part(saved: Any, name: str, field: str) -> Any:
    part = getattr(getattr(saved, name, None), field, None)
    if part is None:
        raise TypeError(f"result has no saved {name}.{field}; expected the (y, saved) that the forward call returned")
    return part


def _widened(device: Device, unit: Any, arrays: UnitArrays, dtype: DType) -> ConvBN:
    """With the weight rounded to `dtype`, and held in its compute type."""
    return replace(unit, weight=converted(device, dense_weight(device, arrays.weight, dtype), WIDE[dtype]))


def _backward(dy: Array, y: Array, units: list[_Unit], wanted: set[str]) -> BlockGradients:
    """At most three activations are alive at once, since each is dropped or overwritten when it is dead."""
    conv1, conv2, *projection = units
    dx = g1 = g2 = g3 = None
    if wanted - {"shortcut"}:
        # With no projection, the gradient of the residual is where that of x starts.
        doutput, dx, g2 = conv2.backward(dy, y, wanted, residual="x" in wanted and not projection)
        if wanted & {"x", "conv1"}:
            doutput = conv2.source_gradient(doutput)
            doutput, _, g1 = conv1.backward(doutput, conv2.source, wanted, spare=doutput)
            if "x" in wanted:
                dx = conv1.source_gradient(doutput, dx)
        del doutput
    if projection and wanted & {"x", "shortcut"}:
        doutput, _, g3 = projection[0].backward(dy, y, wanted)
        if "x" in wanted:
            projection[0].source_gradient(doutput, dx)
    return BlockGradients(x=dx, conv1=g1, conv2=g2, shortcut=g3)


def resnet_basic_block_training_gradient(
    dy: Array,
    x: Array,
    conv1: ConvBN,
    conv2: ConvBN,
    shortcut: ConvBN | None = None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
    find_max: bool = False,
    data_format: str | None = None,
    precision: str = "full",
    result: Any = None,
    wrt: Wrt = None,
) -> BlockGradients:
    """Compute the gradients of `ndnn.resnet_basic_block_training`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, conv1, conv2, shortcut, momentum, epsilon, use_global_stats, find_max, data_format, precision
        As in `ndnn.resnet_basic_block_training`. `momentum` and `find_max` do not affect the gradients.
    result : (y, saved), optional
        What the forward call returned. Without it, or in float16, the block runs again.
    wrt : str or tuple of str, optional
        The fields that are wanted. By default, all.

    Returns
    -------
    record
        ``x``, and ``conv1``, ``conv2`` and ``shortcut``, which each have ``weight``, ``scale`` and ``bias``. Those of
        the parameters are float32, or float64 for float64 data.

    Examples
    --------
    >>> double = ndnn.ConvBN([[[2]]], scale=[1], bias=[0], mean=[0], var=[1])
    >>> x = np.array([[[1.0, 3.0]]])
    >>> g = ndnn.grad.resnet_basic_block_training(np.ones_like(x), x, double, double, epsilon=0, use_global_stats=True)
    >>> g.x, g.conv1.weight
    (array([[[5., 5.]]]), array([[[8.]]]))
    """
    device, x = take_input(x)
    dtype, epsilon, use_global_stats = x.dtype, check_epsilon(epsilon), flag("use_global_stats", use_global_stats)
    check_momentum(momentum)
    flag("find_max", find_max)
    arrays, filters = check_units(device, conv1, conv2, shortcut, fast=is_fast(precision))
    plan = plan_block(device, read_input(x.shape, data_format, filters[0]), dtype, filters, False, fused=False)
    wanted = wanted_fields(wrt, x=x, conv1=conv1, conv2=conv2, shortcut=shortcut)
    dy = take_exactly(device, "dy", dy, plan.conv2.shape, dtype)
    options: dict[str, Any] = {
        "epsilon": epsilon,
        "use_global_stats": use_global_stats,
        "data_format": data_format,
        "precision": precision,
    }
    if dtype != WIDE[dtype]:
        # Saved float16 activations may have been rounded across ReLU's corner, so both passes run in float32.
        take_paired_result(device, result, plan.conv2.shape, dtype)
        units = [_widened(device, *pair, dtype) for pair in zip((conv1, conv2, shortcut), arrays, strict=False)]
        wide_dy, wide_x = converted(device, dy, WIDE[dtype]), converted(device, x, WIDE[dtype])
        gradients = resnet_basic_block_training_gradient(wide_dy, wide_x, *units, **options, wrt=wrt)
        return replace(gradients, x=converted(device, gradients.x, dtype))
    if result is None:
        result = resnet_basic_block_training(x, conv1, conv2, shortcut, **options)
    y, saved = take_paired_result(device, result, plan.conv2.shape, dtype)

    def take_saved(name: str, field: str, layout: Layout) -> Array:
        return take_exactly(device, f"result[1].{name}.{field}", _saved_part(saved, name, field), layout.shape, dtype)

    def take_unit(name: str, unit: UnitArrays, filters: Filters) -> _Unit:
        source = take_saved(name, "input", plan.conv1.layout) if name == "conv2" else x
        products, layout = plan_products(device, source.shape, dtype, data_format, filters)
        norm = Norm(device, take_saved(name, "output", layout), layout, unit.scale, unit.bias)
        if use_global_stats:
            moments = KnownMoments(mean=unit.mean, var=unit.var, epsilon=epsilon)
        else:
            stats = _saved_part(saved, name, "stats")
            moments = take_stats(device, f"result[1].{name}.stats", stats, (layout.channels,), dtype)
        return _Unit(
            name, source, Weights(dense_weight(device, unit.weight, dtype), None, None), products, norm, moments
        )

    return _backward(dy, y, list(map(take_unit, ("conv1", "conv2", "shortcut"), arrays, filters)), wanted)
