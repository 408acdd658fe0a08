"""PaddlePaddle's three pooling operators, under its attribute names."""

from __future__ import annotations

import math
from typing import Any

from ._arrays import check_input, filled
from ._backend import INT32, Array, Axis, Shape
from ._geometry import Layout, read_layout
from ._options import Frozen, Ints, Padding, flag, freeze, padding_per_axis, per_axis, text
from ._pool import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if (text(name, value) or "").lower() == choice.lower():
            return choice
    raise ValueError(f"{name} is {value!r}; expected one of {choices}")


def _layout(x: Array, data_format: str | None, rank: int) -> Layout:
    layout = read_layout(x.shape, data_format)
    if len(layout.spatial) != rank:
        raise ValueError(f"x has shape {x.shape} and data_format is {data_format!r}; expected {rank} spatial axes")
    return layout


def _paddings(paddings: Padding, rank: int) -> Frozen:
    value = freeze("paddings", paddings)
    if isinstance(value, tuple) and len(value) == 2 * rank:
        value = tuple(zip(value[::2], value[1::2], strict=True))
    padding_per_axis(value, rank, "paddings")
    return value


def _axes(name: str, value: Ints, rank: int) -> Shape:
    return per_axis(name, freeze(name, value), rank)


def _kernel(kernel_size: Ints, global_pooling: bool, adaptive: bool, rank: int) -> tuple[Shape, bool]:
    """The kernel's size, and whether it stands for the size of the output."""
    if flag("global_pooling", global_pooling):
        return (1,) * rank, True
    return _axes("kernel_size", kernel_size, rank), flag("adaptive", adaptive)


def _adaptive_shape(x: Layout, output_size: Shape) -> Shape:
    return x.resized(x.channels, [Axis(out=out) for out in output_size]).shape


def _pool(
    rank: int,
    x: Array,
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
) -> Array:
    backend, x, dtype = check_input(x)
    average = _choice("pooling_type", pooling_type, ("max", "avg")) == "avg"
    algorithm = _choice("padding_algorithm", padding_algorithm, ("EXPLICIT", "SAME", "VALID"))
    if (text("data_format", data_format) or "").lower() == "anylayout":
        data_format = None
    layout = _layout(x, data_format, rank)
    exclusive = flag("exclusive", exclusive)
    kernel, adaptive = _kernel(kernel_size, global_pooling, adaptive, rank)
    if adaptive:
        if not layout.pixels:
            return filled(backend, _adaptive_shape(layout, kernel), dtype, math.nan if average and rank == 2 else 0)
        if average:
            return adaptive_avg_pool(x, kernel, data_format=data_format)
        return adaptive_max_pool(x, kernel, data_format=data_format)
    padding = _paddings(paddings, rank) if algorithm == "EXPLICIT" else algorithm
    kernel = tuple(
        taps if pair is None else min(taps, max(size + sum(pair), 1))
        for taps, size, pair in zip(kernel, layout.spatial, padding_per_axis(padding, rank), strict=True)
    )
    window = kernel, _axes("strides", strides, rank), padding
    if average:
        return avg_pool(x, *window, ceil_mode=ceil_mode, exclusive=exclusive, data_format=data_format)
    return max_pool(x, *window, ceil_mode=ceil_mode, data_format=data_format)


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
        float16, float32 or float64.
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
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    return _pool(2, x, *window, data_format, pooling_type, global_pooling, adaptive, padding_algorithm)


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
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    return _pool(3, x, *window, data_format, pooling_type, global_pooling, adaptive, padding_algorithm)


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
        Global or adaptive pooling of an empty axis gives NaN.
    mask : int32 array
        The row-major position of each maximum within its channel, or 0 for an empty axis.

    Examples
    --------
    >>> ndnn.max_pool2d_with_index(np.array([[[[1.0, 9.0], [3.0, 4.0]]]]), 2)
    (array([[[[9.]]]]), array([[[[1]]]], dtype=int32))
    """
    backend, x, dtype = check_input(x)
    layout = _layout(x, None, 2)
    kernel, adaptive = _kernel(kernel_size, global_pooling, adaptive, 2)
    if not adaptive:
        window = kernel, _axes("strides", strides, 2), _paddings(paddings, 2)
        return max_pool(x, *window, dilation=_axes("dilations", dilations, 2), ceil_mode=ceil_mode, return_indices=True)
    if layout.pixels:
        return adaptive_max_pool(x, kernel, return_indices=True)
    shape = _adaptive_shape(layout, kernel)
    return filled(backend, shape, dtype, math.nan), filled(backend, shape, INT32, 0)
