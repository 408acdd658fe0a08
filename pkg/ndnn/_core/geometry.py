"""What the axes of an array mean, and where windows fall on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .options import Frozen, per_axis, text
from .problems import Axes, Axis, PaddingMode
from .types import Shape

_SPATIAL_NAMES = ("", "L", "HW", "DHW")
_FORMATS = {
    batch + form
    for batch in ("N", "")
    for spatial in _SPATIAL_NAMES
    for form in ("C" + spatial, spatial + "C", spatial)
} - {""}
_LIKELY_FORMATS = {1: "'L'", 2: "'HW', 'CL', 'LC' or 'NL'", 3: "'HWC', 'CHW', 'NHW', 'NCL', 'NLC' or 'DHW'"}
_LARGEST_RESULT = 2**46  # elements; past any address space


class Layout(NamedTuple):
    """An array's axes. One that the array lacks has length 1."""

    batch: int
    channels: int
    spatial: Shape
    channels_last: bool = False
    has_batch: bool = True
    has_channels: bool = True

    @property
    def shape(self) -> Shape:
        batch, channels = (self.batch,) * self.has_batch, (self.channels,) * self.has_channels
        return batch + (self.spatial + channels if self.channels_last else channels + self.spatial)

    @property
    def data_format(self) -> str:
        """The letters of the axes, of which at most three are spatial."""
        batch, channels, spatial = "N" * self.has_batch, "C" * self.has_channels, _SPATIAL_NAMES[len(self.spatial)]
        return batch + (spatial + channels if self.channels_last else channels + spatial)

    @property
    def pixels(self) -> int:
        return math.prod(self.spatial)

    def swapped(self) -> Layout:
        """With the channels at the other end."""
        return self._replace(channels_last=not self.channels_last)

    def other_order(self) -> Shape:
        """The axes, in the order that `swapped` has them."""
        order = list(range(len(self.shape)))
        if self.channels_last:
            order.insert(self.has_batch, order.pop())
        else:
            order.append(order.pop(self.has_batch))
        return tuple(order)

    def resized(self, channels: int, axes: Sequence[Axis]) -> Layout:
        """The layout of the result of windows along `axes`."""
        layout = self._replace(channels=channels, spatial=tuple(axis.out for axis in axes))
        check_result_size(layout.shape)
        return layout


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def outer_and_inner(batch: int, channels: int, channels_last: bool) -> tuple[int, int]:
    """The elements before an array's spatial axes, and after them."""
    return (batch, channels) if channels_last else (batch * channels, 1)


def check_result_size(shape: Shape) -> Shape:
    if math.prod(length or 1 for length in shape) > _LARGEST_RESULT:
        raise ValueError(f"the result would have shape {shape}, which is too large to allocate")
    return shape


def check_format(data_format: str | None) -> str | None:
    if (data_format := text("data_format", data_format)) is None:
        return None
    if data_format.upper() not in _FORMATS:
        raise ValueError(
            f"data_format is {data_format!r}; expected 'NC', 'NCL', 'NCHW', 'NCDHW', 'NLC', 'NHWC' or 'NDHWC', "
            "or one of them without N or C"
        )
    return data_format.upper()


def read_layout(shape: Shape, data_format: str | None, least_rank: int = 2) -> Layout:
    """Name the axes of `x`. With no format, `least_rank` says how many it takes to be sure of them."""
    names = check_format(data_format)
    if names is None:
        if len(shape) < least_rank or (least_rank > 2 and len(shape) > 5):
            likely = _LIKELY_FORMATS.get(len(shape))
            advice = f"name its axes, for example {likely}" if likely else "expected 1 to 5 axes"
            raise ValueError(f"x has shape {shape} and data_format is None; {advice}")
        return Layout(shape[0], shape[1], shape[2:])
    if len(names) != len(shape):
        raise ValueError(f"x has shape {shape} and data_format is {data_format!r}; expected a letter for each axis")
    lengths = dict(zip(names, shape, strict=True))
    batch, channels = lengths.pop("N", 1), lengths.pop("C", 1)
    spatial, last = tuple(lengths.values()), names.endswith("C")
    return Layout(batch, channels, spatial, channels_last=last, has_batch="N" in names, has_channels="C" in names)


def format_advice(x: Layout, fits: Callable[[Layout], bool]) -> str:
    """Sentences to end an error with: how `x` was read, and the likeliest formats under which it `fits`."""
    if len(x.spatial) >= len(_SPATIAL_NAMES):
        return f". x has shape {x.shape} and was read as batch, channels, then the rest"
    advice = f". x has shape {x.shape} and was read as {x.data_format!r}"
    layouts = [read_layout(x.shape, names) for names in sorted(_FORMATS) if len(names) == len(x.shape)]
    layouts.sort(key=lambda each: (not each.has_channels, len(each.spatial) != 2, not each.has_batch))  # images first
    if options := [f"data_format={each.data_format!r}" for each in layouts if fits(each)]:
        advice += f". {' or '.join(options[:2])} would fit, if those are its axes"
    return advice


def window_rank(layout: Layout) -> int:
    if not layout.spatial:
        raise ValueError(f"x has shape {layout.shape} and its data_format names no spatial axis; expected 1 to 3")
    return len(layout.spatial)


def axes_to_size(x: Layout, output_size: Frozen) -> list[Axis]:
    """For resizing and adaptive pooling, where only each axis's `size` and `out` count."""
    outs = per_axis("output_size", output_size, window_rank(x))
    if not x.pixels:
        raise ValueError(f"x has shape {x.shape}; expected at least one element on each spatial axis")
    return [Axis(size=size, out=out) for size, out in zip(x.spatial, outs, strict=True)]


def window_axis(
    name: str,
    size: int,
    kernel: int,
    stride: int,
    dilation: int,
    padding: tuple[int, int] | None,
    ceil_mode: bool = False,
) -> Axis:
    """`name` is the argument that gave `kernel`."""
    span = Axis(kernel=kernel, dilation=dilation).span
    if padding is None:
        total = max((size - 1) // stride * stride + span - size, 0)
        padding = total // 2, total - total // 2
    before, after = padding
    out = (size + before + after - span + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (out - 1) * stride >= size + before:
        out -= 1
    if out < 1:
        raise ValueError(
            f"{name} has {kernel} taps, which span {span} elements with dilation {dilation}; expected them to fit "
            f"an axis of x with {size} elements and padding {padding}"
        )
    return Axis(size=size, out=out, kernel=kernel, stride=stride, dilation=dilation, before=before, after=after)


def padding_period(size: int, mode: PaddingMode) -> int:
    """The distance at which an axis's padding repeats: x, and then perhaps its mirror image."""
    periods = {
        PaddingMode.REFLECT: max(2 * size - 2, 1),
        PaddingMode.SYMMETRIC: 2 * size,
        PaddingMode.EDGE: 1,
        PaddingMode.WRAP: size,
    }
    return periods[mode]


def three_axes(axes: Sequence[Axis]) -> Axes:
    return (Axis(),) * (3 - len(axes)) + tuple(axes)
