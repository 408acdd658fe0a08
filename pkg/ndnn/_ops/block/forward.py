"""The ResNet basic block for inference: three convolutions with their norms folded in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._core.arrays import CPU, check_input, result
from ..._core.calls import replayed_method, run_kernel
from ..._core.conv_bn import ConvBN, UnitArrays
from ..._core.conversion import dense_weight
from ..._core.device import Device, Kernel
from ..._core.epilogue import PLAIN, RELU, Epilogue
from ..._core.geometry import Layout, check_format
from ..._core.layers import Layer
from ..._core.options import check_epsilon, memoised, text
from ..._core.precision import is_fast, precision_argument
from ..._core.types import Array, DType, Shape
from ..._core.weights import Weights, bind
from ..conv.filters import Filters, in_either_layout, read_input
from ..conv.forward import ConvPlan, plan_conv
from ..conv.units import check_unit, fold_norm, private_unit, store_unit


def _named_units(conv1: Any, conv2: Any, shortcut: Any) -> dict[str, ConvBN]:
    units = {"conv1": conv1, "conv2": conv2}
    if shortcut is not None:
        units["shortcut"] = shortcut
    for name, unit in units.items():
        if not isinstance(unit, ConvBN):
            raise TypeError(f"{name} is a {type(unit).__name__}; expected a ConvBN")
    return units


def check_units(
    device: Device, conv1: Any, conv2: Any, shortcut: Any = None, *, fast: bool
) -> tuple[tuple[UnitArrays, ...], tuple[Filters, ...]]:
    checked = [check_unit(device, name, unit, fast) for name, unit in _named_units(conv1, conv2, shortcut).items()]
    units, filters = zip(*checked, strict=True)
    return units, filters


class BlockPlan(NamedTuple):
    conv1: ConvPlan
    conv2: ConvPlan
    shortcut: ConvPlan | None
    x_order: Shape | None  # if x comes in the other layout, the order of its axes that gives the result's

    def bind(self, device: Device, weights: Sequence[Weights]) -> Kernel | None:
        """The block as a function of `(x, y)`, or None for an empty batch."""
        if not self.conv1.kernel:
            return None
        first, second = bind(self.conv1.kernel, weights[0]), bind(self.conv2.kernel, weights[1])
        shortcut = self.shortcut and bind(self.shortcut.kernel, weights[2])

        def run(x: Array, y: Array, /) -> None:
            hidden = device.empty(self.conv1.shape, x.dtype)
            first(x, None, hidden)
            if shortcut:
                shortcut(x, None, y)
            elif self.x_order:
                device.copy(x.transpose(self.x_order), y)
            second(hidden, y if shortcut or self.x_order else x, y)

        return run


@memoised
def plan_block(
    device: Device,
    x: Layout,
    dtype: DType,
    filters: tuple[Filters, ...],
    prepared: bool,
    fused: bool = True,
    swapped: bool = False,
) -> BlockPlan:
    """Unless `fused`, the convolutions have no ReLU and all keep the layout of `x`.

    If `swapped`, `x` comes with its channels at the other end. The result still has the layout given here.
    """

    def plan(source: Layout, filters: Filters, channels_last: bool, epilogue: Epilogue) -> ConvPlan:
        return plan_conv(
            device, source, dtype, filters, channels_last=channels_last, epilogue=epilogue, prepared=prepared
        )

    source = x.swapped() if swapped else x
    conv1 = plan(source, filters[0], fused or x.channels_last, RELU if fused else PLAIN)
    conv2 = plan(conv1.layout, filters[1], x.channels_last, RELU if fused else PLAIN)
    shortcut = plan(source, filters[2], x.channels_last, PLAIN) if len(filters) > 2 else None
    name, skip_shape = ("shortcut gives", shortcut.shape) if shortcut else ("shortcut is None and x has", x.shape)
    if skip_shape != conv2.shape:
        raise ValueError(f"{name} shape {skip_shape}; expected {conv2.shape}, which conv2 gives")
    return BlockPlan(conv1, conv2, shortcut, source.other_order() if swapped else None)


@memoised
def _plan(
    device: Device,
    shape: Shape,
    swapped: bool,
    dtype: DType,
    data_format: str | None,
    filters: tuple[Filters, ...],
    prepared: bool,
) -> BlockPlan:
    return plan_block(device, read_input(shape, data_format, filters[0]), dtype, filters, prepared, swapped=swapped)


def resnet_basic_block(
    x: Array,
    conv1: ConvBN,
    conv2: ConvBN,
    shortcut: ConvBN | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str | None = None,
    precision: str = "full",
    out: Array | None = None,
) -> Array:
    """Compute ``relu(conv2(relu(conv1(x))) + (shortcut(x) if shortcut else x))`` with stored statistics.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    conv1, conv2 : ConvBN
    shortcut : ConvBN, optional
    epsilon : float
    data_format, precision, out
        As in `conv`. In fast precision, the bound on the error is 5e-3.

    Returns
    -------
    array
        With the axes and type of `x`.

    Examples
    --------
    >>> double = ndnn.ConvBN([[[2]]], scale=[1], bias=[0], mean=[0], var=[1])
    >>> ndnn.resnet_basic_block(np.array([[[1.0, -1.0]]]), double, double, epsilon=0)
    array([[[5., 0.]]])
    """
    device, x, dtype = check_input(x)
    epsilon = check_epsilon(epsilon)
    units, filters = check_units(device, conv1, conv2, shortcut, fast=is_fast(precision))
    data_format = text("data_format", data_format)
    source, swapped = in_either_layout(device, x, dtype, data_format, filters[0])
    plan = _plan(device, x.shape, swapped, dtype, data_format, filters, False)
    weights = [
        Weights(dense_weight(device, unit.weight, dtype), *fold_norm(device, unit, epsilon, dtype)) for unit in units
    ]
    y = result(device, out, plan.conv2.shape, dtype, (source, *[each.weight for each in weights]))
    return run_kernel(device, plan.bind(device, weights), (source, y), y, out)


class ResNetBasicBlock(Layer):
    """A basic block that copies its parameters, and folds and packs them once.

    ``layer(x, *, out=None)`` gives what `resnet_basic_block` gives, on the device of `x`.

    Parameters
    ----------
    conv1, conv2, shortcut, epsilon, data_format, precision
        As in `resnet_basic_block`.

    Examples
    --------
    >>> double = ndnn.ConvBN([[[2]]], scale=[1], bias=[0], mean=[0], var=[1])
    >>> ndnn.ResNetBasicBlock(double, double, epsilon=0)(np.array([[[1.0, -1.0]]]))
    array([[[5., 0.]]])
    """

    _derived = "_format", "_filters", "_weights"

    def __init__(
        self,
        conv1: ConvBN,
        conv2: ConvBN,
        shortcut: ConvBN | None = None,
        *,
        epsilon: float = 1e-5,
        data_format: str | None = None,
        precision: str = "full",
    ) -> None:
        epsilon, self._format = check_epsilon(epsilon), check_format(data_format)
        copies = [private_unit(name, unit) for name, unit in _named_units(conv1, conv2, shortcut).items()]
        fast = is_fast(precision)
        units, self._filters = check_units(CPU, *copies, fast=fast)
        self._weights, self._replays = [store_unit(unit, epsilon) for unit in units], {}
        self._arguments = {
            "units": [vars(unit) for unit in copies],
            "epsilon": epsilon,
            "data_format": data_format,
            **precision_argument(fast),
        }

    def _prepare(self, units: list[dict[str, Any]], **options: Any) -> None:
        ResNetBasicBlock.__init__(self, *(ConvBN(**unit) for unit in units), **options)

    @replayed_method
    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        device, x, dtype = check_input(x)
        source, swapped = in_either_layout(device, x, dtype, self._format, self._filters[0])
        plan = _plan(device, x.shape, swapped, dtype, self._format, self._filters, True)
        y = result(device, out, plan.conv2.shape, dtype, (source,))
        weights = [each.on(device, dtype) for each in self._weights]
        return run_kernel(device, plan.bind(device, weights), (source, y), y, out)
