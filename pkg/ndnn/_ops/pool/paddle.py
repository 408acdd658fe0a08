"""PaddlePaddle's three pooling operators, under its attribute names."""

from __future__ import annotations

import math

from ..._core.arrays import check_input
from ..._core.calls import replayed
from ..._core.device import Device
from ..._core.geometry import Layout, read_layout
from ..._core.options import Frozen, Ints, Padding, flag, freeze, memoised, padding_per_axis, per_axis, text
from ..._core.problems import Axis
from ..._core.types import Array, DType, Shape, pooled_type
from .plan import (
    AVERAGE,
    INCLUSIVE_AVERAGE,
    MAX,
    MAX_WITH_INDICES,
    PoolPlan,
    Reduction,
    plan_adaptive,
    plan_fixed,
    run_plan,
)


def _choice(name: str, value: str | None, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if (value or "").lower() == choice.lower():
            return choice
    raise ValueError(f"{name} is {value!r}; expected one of {choices}")


@memoised
def _read_names(
    pooling_type: str | None, padding_algorithm: str | None, data_format: str | None
) -> tuple[bool, str, str | None]:
    """Whether to average, the padding algorithm, and the format as ndnn spells it."""
    return (
        _choice("pooling_type", pooling_type, ("max", "avg")) == "avg",
        _choice("padding_algorithm", padding_algorithm, ("EXPLICIT", "SAME", "VALID")),
        None if (data_format or "").lower() == "anylayout" else data_format,
    )


def _layout(shape: Shape, data_format: str | None, rank: int) -> Layout:
    layout = read_layout(shape, data_format)
    if len(layout.spatial) != rank:
        raise ValueError(f"x has shape {shape} and data_format is {data_format!r}; expected {rank} spatial axes")
    return layout


def _kernel(kernel_size: Ints, global_pooling: bool, adaptive: bool) -> tuple[Frozen, bool]:
    """The kernel's size, and whether it stands for the size of the output."""
    if flag("global_pooling", global_pooling):
        return 1, True
    return freeze("kernel_size", kernel_size), flag("adaptive", adaptive)


@memoised
def _plan_adaptive(
    device: Device, shape: Shape, dtype: DType, data_format: str | None, rank: int, size: Frozen, how: Reduction
) -> PoolPlan:
    x, output_size = _layout(shape, data_format, rank), per_axis("kernel_size", size, rank)
    if x.pixels:
        return plan_adaptive(device, shape, dtype, data_format, output_size, how)
    of_nothing = math.nan if (how.indices and dtype.kind == "f") or (how.average and rank == 2) else 0

    def fill(x: Array, y: Array, indices: Array | None, /) -> None:
        with device.selected():
            y.fill(of_nothing)
            if indices is not None:
                indices.fill(0)

    return PoolPlan(
        x.resized(x.channels, [Axis(out=out) for out in output_size]).shape,
        pooled_type(dtype, how.average),
        fill,
        how.indices,
    )


@memoised
def _plan_fixed(
    device: Device,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    rank: int,
    kernel_size: Frozen,
    strides: Frozen,
    paddings: Frozen,
    dilations: Frozen,
    ceil_mode: bool,
    how: Reduction,
) -> PoolPlan:
    x, kernel = _layout(shape, data_format, rank), per_axis("kernel_size", kernel_size, rank)
    if isinstance(paddings, tuple) and len(paddings) == 2 * rank:
        paddings = tuple(zip(paddings[::2], paddings[1::2], strict=True))
    pairs = padding_per_axis(paddings, rank, "paddings")
    if not how.indices:
        kernel = tuple(
            taps if pair is None else min(taps, max(size + sum(pair), 1))
            for taps, size, pair in zip(kernel, x.spatial, pairs, strict=True)
        )
    window = kernel, per_axis("strides", strides, rank), paddings, per_axis("dilations", dilations, rank)
    return plan_fixed(device, shape, dtype, data_format, *window, ceil_mode, how)


def paddle_plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    rank: int,
    kernel_size: Ints,
    strides: Ints,
    paddings: Padding,
    ceil_mode: bool,
    exclusive: bool,
    data_format: str | None,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
) -> PoolPlan:
    """The plan for the options of `pool2d` or `pool3d`, as the user gave them."""
    average, algorithm, data_format = _read_names(
        text("pooling_type", pooling_type),
        text("padding_algorithm", padding_algorithm),
        text("data_format", data_format),
    )
    exclusive = flag("exclusive", exclusive)
    size, adaptive = _kernel(kernel_size, global_pooling, adaptive)
    if adaptive:
        return _plan_adaptive(device, shape, dtype, data_format, rank, size, AVERAGE if average else MAX)
    how = MAX if not average else AVERAGE if exclusive else INCLUSIVE_AVERAGE
    padding = freeze("paddings", paddings) if algorithm == "EXPLICIT" else algorithm
    window = size, freeze("strides", strides), padding, 1, flag("ceil_mode", ceil_mode)
    return _plan_fixed(device, shape, dtype, data_format, rank, *window, how)


def with_index_plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    kernel_size: Ints,
    strides: Ints,
    paddings: Padding,
    dilations: Ints,
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool,
) -> PoolPlan:
    """The plan for the options of `max_pool2d_with_index`, as the user gave them."""
    size, adaptive = _kernel(kernel_size, global_pooling, adaptive)
    if adaptive:
        return _plan_adaptive(device, shape, dtype, None, 2, size, MAX_WITH_INDICES)
    window = size, freeze("strides", strides), freeze("paddings", paddings), freeze("dilations", dilations)
    return _plan_fixed(device, shape, dtype, None, 2, *window, flag("ceil_mode", ceil_mode), MAX_WITH_INDICES)


@replayed
def pool2d(
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Array:
    """Pool over two spatial axes, as Paddle's ``pool2d``.

    Parameters
    ----------
    x : array
        float16, float32 or float64; or bool, uint8, int8, uint16 or int16, whose averages are float32.
    kernel_size, strides : int or one for each axis
        A kernel larger than the padded input is shrunk to fit.
    paddings : int, one for each axis, a pair for each axis, or flat as [before0, after0, before1, ...]
    ceil_mode, exclusive : bool
        As in `avg_pool`.
    data_format : str
        ``"AnyLayout"`` means channels first.
    pooling_type : {"max", "avg"}
    global_pooling : bool
        Pool each whole channel.
    adaptive : bool
        Read `kernel_size` as the output size.
    padding_algorithm : {"EXPLICIT", "SAME", "VALID"}

    Returns
    -------
    array
        With the axes and type of `x`. Global or adaptive pooling of an empty axis gives 0 for max and NaN for avg.

    Examples
    --------
    >>> ndnn.pool2d(np.arange(8.0).reshape(1, 1, 2, 4), 2, 2, pooling_type="avg")
    array([[[[2.5, 4.5]]]])
    """
    device, x, dtype = check_input(x, integers=True)
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    kind = pooling_type, global_pooling, adaptive, padding_algorithm
    plan = paddle_plan(device, x.shape, dtype, 2, *window, data_format, *kind)
    return run_plan(device, plan, x, dtype, None)


@replayed
def pool3d(
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCDHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
) -> Array:
    """Pool over three spatial axes, as Paddle's ``pool3d``.

    Parameters
    ----------
    x, kernel_size, strides, paddings, ceil_mode, exclusive, data_format
        As in `pool2d`.
    pooling_type, global_pooling, adaptive, padding_algorithm
        As in `pool2d`.

    Returns
    -------
    array
        With the axes and type of `x`. Global or adaptive pooling of an empty axis gives 0.

    Examples
    --------
    >>> ndnn.pool3d(np.arange(8.0).reshape(1, 1, 2, 2, 2), 1, global_pooling=True)
    array([[[[[7.]]]]])
    """
    device, x, dtype = check_input(x, integers=True)
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    kind = pooling_type, global_pooling, adaptive, padding_algorithm
    plan = paddle_plan(device, x.shape, dtype, 3, *window, data_format, *kind)
    return run_plan(device, plan, x, dtype, None)


@replayed
def max_pool2d_with_index(
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    dilations: Ints = 1,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """Take each window's maximum and its position, as Paddle's ``max_pool2d_with_index``.

    Parameters
    ----------
    x : array of shape (N, C, H, W)
    kernel_size, strides, paddings, global_pooling, adaptive, ceil_mode
        As in `pool2d`, but a kernel is never shrunk.
    dilations : int or one for each axis

    Returns
    -------
    y : array
        Global or adaptive pooling of an empty axis gives NaN, or 0 for integers.
    mask : int32 array
        The row-major position of each maximum within its channel, or 0 for an empty axis.

    Examples
    --------
    >>> ndnn.max_pool2d_with_index(np.array([[[[1.0, 9.0], [3.0, 4.0]]]]), 2)
    (array([[[[9.]]]]), array([[[[1]]]], dtype=int32))
    """
    device, x, dtype = check_input(x, integers=True)
    window = kernel_size, strides, paddings, dilations
    plan = with_index_plan(device, x.shape, dtype, *window, global_pooling, adaptive, ceil_mode)
    return run_plan(device, plan, x, dtype, None)
