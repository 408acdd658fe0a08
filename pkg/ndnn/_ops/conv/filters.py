"""The checks that convolutions share, of all that is known without `x` and of how `x` fits it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._core.device import Device
from ..._core.geometry import Layout, format_advice, read_layout, window_rank
from ..._core.options import (
    Frozen,
    Ints,
    Padding,
    bounded,
    freeze,
    integer,
    memoised,
    padding_per_axis,
    per_axis,
    text,
)
from ..._core.problems import PaddingMode
from ..._core.types import Array, DType, Shape

_MODES = {mode.name.lower(): mode for mode in PaddingMode}
_PYTORCH_MODES = {"replicate": "edge", "circular": "wrap", "constant": "zeros"}

# In a group. With fewer, a convolution does little but move data, and changes the layout more slowly than a copy does.
_LEAST_MIXING_OUTPUTS = 8


class Filters(NamedTuple):
    """All of a convolution that is known without `x`, checked."""

    name: str  # what errors call the weight
    shape: Shape
    stride: Shape
    padding: tuple[tuple[int, int] | None, ...]
    dilation: Shape
    groups: int
    padding_mode: PaddingMode = PaddingMode.ZEROS
    transposed: bool = False  # if so, the weight is that of the convolution whose adjoint this is
    fast: bool = False  # whether the call is in fast precision

    @property
    def in_channels(self) -> int:
        return self.shape[0] if self.transposed else self.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return self.shape[1] * self.groups if self.transposed else self.shape[0]


def check_padding_mode(name: Any) -> PaddingMode:
    if text("padding_mode", name) in _MODES:
        return _MODES[name]
    advice = f". {name!r} is called {_PYTORCH_MODES[name]!r} here" if name in _PYTORCH_MODES else ""
    raise ValueError(f"padding_mode is {name!r}; expected one of {', '.join(map(repr, _MODES))}{advice}")


def freeze_window(stride: Ints, padding: Padding, dilation: Ints, groups: int) -> dict[str, Frozen]:
    return {
        "stride": freeze("stride", stride),
        "padding": freeze("padding", padding),
        "dilation": freeze("dilation", dilation),
        "groups": integer("groups", groups),
    }


@memoised
def check_filters(
    name: str,
    shape: Shape,
    stride: Frozen,
    padding: Frozen,
    dilation: Frozen,
    groups: int,
    padding_mode: PaddingMode = PaddingMode.ZEROS,
    transposed: bool = False,
    fast: bool = False,
) -> Filters:
    rank = len(shape) - 2
    first, second = ("in", "out") if transposed else ("out", "in")
    if not 1 <= rank <= 3 or 0 in shape:
        is_bare_kernel = len(shape) in (1, 2) and 0 not in shape
        advice = f". For one filter on one channel, pass {name}[None, None]" if is_bare_kernel else ""
        raise ValueError(
            f"{name} has shape {shape}; expected ({first}_channels, {second}_channels / groups, *kernel), "
            f"with 1 to 3 kernel axes and none empty{advice}"
        )
    owner = name.removesuffix("weight")  # such as "conv1."
    if shape[0] % bounded(f"{owner}groups", groups, 1):
        raise ValueError(
            f"{owner}groups is {groups}; expected a divisor of the {shape[0]} {first}put channels of {name}"
        )
    strides, dilations = per_axis(f"{owner}stride", stride, rank), per_axis(f"{owner}dilation", dilation, rank)
    paddings = padding_per_axis(padding, rank, f"{owner}padding")
    return Filters(
        name=name,
        shape=shape,
        stride=strides,
        padding=paddings,
        dilation=dilations,
        groups=groups,
        padding_mode=padding_mode,
        transposed=transposed,
        fast=fast,
    )


def misfit(x: Layout, filters: Filters) -> str | None:
    """Why `filters` is not for the axes and channels of `x`, if it is not."""
    out_channels = filters.out_channels
    if len(filters.shape) - 2 != len(x.spatial):
        return f"{filters.name} has shape {filters.shape}; expected a {len(x.spatial)}-D kernel for this x"
    if filters.in_channels != x.channels:
        return (
            f"{filters.name} has shape {filters.shape} and groups is {filters.groups}, for {filters.in_channels} "
            f"input channels; expected the {x.channels} that its input has"
        )
    if out_channels > 1 and not x.has_channels:
        return f"data_format has no C; expected one, as {filters.name} has {out_channels} output channels"
    return None


@memoised
def _other_order(shape: Shape, data_format: str | None, filters: Filters) -> Shape | None:
    x = read_input(shape, data_format, filters)
    return x.other_order() if x.has_channels and filters.shape[0] >= _LEAST_MIXING_OUTPUTS * filters.groups else None


def in_either_layout(
    device: Device, x: Array, dtype: DType, data_format: str | None, filters: Filters
) -> tuple[Array, bool]:
    """A dense `x`, and whether it has its channels at the other end, which spares a view of that layout its copy."""
    if device.is_ready(x):
        return x, False
    if (order := _other_order(x.shape, data_format, filters)) and device.is_ready(swapped := x.transpose(order)):
        return swapped, True
    return device.dense(x, dtype), False


def _weight_advice(x: Layout, filters: Filters) -> str:
    """A sentence to end an error with, if the weight seems to be in Keras's order, or to lack its groups."""
    rank, shape = len(x.spatial), filters.shape
    if filters.transposed or filters.groups > 1 or len(shape) != rank + 2:
        return ""
    groups, spare = divmod(x.channels, shape[1])
    starts_with_kernel = len(set(shape[:rank])) == 1 and shape[-2] != shape[-1]
    if starts_with_kernel and shape[-2] == x.channels:
        return f". If it is (*kernel, in, out), {filters.name}.transpose{(rank + 1, rank, *range(rank))} would fit"
    return f". groups={groups} would fit" if groups and not spare and shape[0] % groups == 0 else ""


def read_input(shape: Shape, data_format: str | None, filters: Filters) -> Layout:
    """Name the axes of a user's `x`, which `filters` is to read."""
    x = read_layout(shape, data_format, least_rank=3)
    if why := misfit(x, filters):
        window_rank(x)  # with no spatial axis, the weight is not to blame
        advice = format_advice(x, lambda other: not misfit(other, filters)) + _weight_advice(x, filters)
        raise ValueError(why + advice)
    return x
