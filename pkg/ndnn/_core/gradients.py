"""What the gradients share: their records, and the checks of `dy`, `result` and `wrt`."""

from __future__ import annotations

from typing import Any, TypeAlias

from .arrays import adopt, check_shape
from .device import Device
from .records import Record
from .types import Array, DType, Shape

Wrt: TypeAlias = "str | tuple[str, ...] | None"


class ProductGradients(Record):
    """Of `fc` or a convolution. A field is None if its argument was, or if `wrt` left it out."""

    x: Array | None
    weight: Array | None
    bias: Array | None
    residual: Array | None


class NormGradients(Record):
    """Of a norm. A field is None if its argument was, or if `wrt` left it out."""

    x: Array | None
    scale: Array | None
    bias: Array | None
    residual: Array | None


class RmsNormGradients(Record):
    """A field is None if its argument was, or if `wrt` left it out."""

    x: Array | None
    scale: Array | None


class PreluGradients(Record):
    """A field is None if `wrt` left it out."""

    x: Array | None
    slope: Array | None


def wanted_fields(wrt: Any, **arguments: Any) -> set[str]:
    """The names of the `arguments` that are not None, and that `wrt` asks for."""
    given = {name for name, value in arguments.items() if value is not None}
    if wrt is None:
        return given
    names = (wrt,) if isinstance(wrt, str) else wrt
    if not isinstance(names, tuple | list | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"wrt is {wrt!r}; expected a name or a tuple of names")
    if not arguments.keys() >= set(names):
        raise ValueError(f"wrt is {wrt!r}; expected some of {', '.join(map(repr, arguments))}")
    return given.intersection(names)


def take_exactly(device: Device, name: str, value: Any, shape: Shape, dtype: DType) -> Array:
    """`dy`, or part of `result`, as a dense array. Another type is a sign of a mix-up, so only a list is converted."""
    array = check_shape(name, adopt(device, name, value, widens=False), shape)
    if array.dtype.type is not dtype.type and not isinstance(value, list | int | float):
        raise TypeError(f"{name} has type {array.dtype}; expected {dtype}, as the forward call gives")
    return device.dense(array, dtype)


def take_result(device: Device, result: Any, shape: Shape, dtype: DType) -> Array | None:
    """The `result=` of a function that returns only `y`."""
    if isinstance(result, tuple):
        raise TypeError("result is a tuple; expected the array that the forward call returned")
    return None if result is None else take_exactly(device, "result", result, shape, dtype)


def take_paired_result(device: Device, result: Any, shape: Shape, dtype: DType) -> tuple[Array | None, Any]:
    """The `result=` of a function that may return a pair: `y`, and the other part, unchecked, or None."""
    if not isinstance(result, tuple):
        return take_result(device, result, shape, dtype), None
    if len(result) != 2:
        raise ValueError(f"result has {len(result)} parts; expected what the forward call returned")
    return take_exactly(device, "result[0]", result[0], shape, dtype), result[1]
