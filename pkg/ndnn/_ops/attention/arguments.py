"""The checks that attention and its gradient share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.arrays import adopt, adopt_anywhere
from ..._core.attention import AttentionProblem, AttentionShape, Views, ViewStrides
from ..._core.device import Device
from ..._core.geometry import check_result_size
from ..._core.options import flag, integer, real
from ..._core.types import FLOAT64, WIDE, Array, DType, Shape

_SWAP_ADVICE = ". If the arrays are PyTorch's (B, H, T, D), pass each with .swapaxes(1, 2)"


class Form(NamedTuple):
    """An array without its values."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: DType


class Call(NamedTuple):
    """All that a plan depends on."""

    query: Form
    key: Form
    value: Form
    mask: Form | None
    causal: bool
    lengths: tuple[int, ...] | None

    @property
    def y_shape(self) -> Shape:
        return *self.query.shape[:-1], self.value.shape[-1]


class Inputs(NamedTuple):
    """As a kernel takes them."""

    query: Array
    key: Array
    value: Array
    mask: Array | None
    scale: float


def _form(array: Array) -> Form:
    return Form(array.shape, array.strides, array.dtype)


def _has_plain_elements(device: Device, array: Array) -> bool:
    """Whether they are aligned, and in native byte order."""
    return array.dtype.isnative and not math.gcd(device.span(array)[0], *array.strides) % array.itemsize


def _readable(device: Device, name: str, array: Array, dtype: DType) -> Array:
    """The array itself if a kernel can read it in place, or else a dense copy."""
    if array.ndim < 3:
        raise ValueError(
            f"{name} has shape {array.shape}; expected at least three axes: tokens, heads and a head's own"
        )
    is_contiguous = array.strides[-1] == array.itemsize or array.shape[-1] == 1
    if array.dtype == dtype and is_contiguous and array.size and _has_plain_elements(device, array):
        return array
    return device.dense(array, dtype)


def _take_like_query(device: Device, name: str, value: Any, dtype: DType) -> Array:
    array = adopt(device, name, value, first="query", widens=False)
    if array.dtype.type is not dtype.type and not isinstance(value, list):
        raise TypeError(f"{name} has type {array.dtype}; expected {dtype}, as query has")
    return _readable(device, name, array, dtype)


def _take_mask(device: Device, mask: Any) -> tuple[Array | None, Form | None]:
    if mask is None:
        return None, None
    mask = adopt(device, "mask", mask, first="query")
    if mask.dtype.kind in "iu":
        raise TypeError(
            f"mask has type {mask.dtype}; expected bool or floats: pass mask.astype(bool) if 1 lets a query see a key, "
            "or mask.astype('float32') to add it to the scores"
        )
    dtype = mask.dtype.newbyteorder("=")
    if dtype.kind == "f" and dtype not in WIDE:
        dtype = FLOAT64
    if not mask.size or (mask.dtype == dtype and _has_plain_elements(device, mask)):
        return mask, _form(mask)
    distinct = [slice(None) if stride else slice(1) for stride in mask.strides]  # a broadcast axis stays so
    copy = device.dense(mask[(*distinct, ...)], dtype)
    strides = tuple(new if old else 0 for new, old in zip(copy.strides, mask.strides, strict=True))
    return copy, Form(mask.shape, strides, dtype)


def _take_lengths(lengths: Any) -> tuple[int, ...] | None:
    if lengths is None:
        return None
    if isinstance(lengths, np.ndarray) and lengths.ndim == 1:
        lengths = lengths.tolist()
    if not isinstance(lengths, list | tuple | range):
        raise TypeError(f"lengths is a {type(lengths).__name__}; expected a list of integers, or a 1-D NumPy array")
    return tuple([each if type(each) is int else integer("an item of lengths", each) for each in lengths])


def _take_scale(scale: Any, depth: int) -> float:
    if scale is None:
        return 1 / math.sqrt(depth or 1)
    value = real("scale", scale)
    if not math.isfinite(value):
        raise ValueError(f"scale is {scale!r}; expected a finite number")
    return value


def take_arguments(
    query: Any, key: Any, value: Any, mask: Any, causal: Any, lengths: Any, scale: Any
) -> tuple[Device, Inputs, Call]:
    device, query = adopt_anywhere("query", query, widens=False)
    dtype = query.dtype.newbyteorder("=")
    if dtype not in WIDE:
        raise TypeError(f"query has type {query.dtype}; expected float16, float32 or float64: use .astype('float32')")
    query = _readable(device, "query", query, dtype)
    key, value = _take_like_query(device, "key", key, dtype), _take_like_query(device, "value", value, dtype)
    mask, mask_form = _take_mask(device, mask)
    call = Call(
        query=_form(query),
        key=_form(key),
        value=_form(value),
        mask=mask_form,
        causal=flag("causal", causal),
        lengths=_take_lengths(lengths),
    )
    return device, Inputs(query, key, value, mask, _take_scale(scale, query.shape[-1])), call


def _read_shape(query: Shape, key: Shape, value: Shape) -> AttentionShape:
    leading, (queries, heads, depth), (keys, key_heads) = query[:-3], query[-3:], key[-3:-1]
    if key[:-3] != leading or key[-1] != depth:
        expected = ", ".join(map(str, (*leading, "S", "G", depth)))
        raise ValueError(f"key has shape {key}; expected ({expected}), as query has shape {query}")
    if value[:-1] != key[:-1]:
        expected = ", ".join(map(str, (*key[:-1], "E")))
        raise ValueError(f"value has shape {value}; expected ({expected}), as key has shape {key}")
    if heads and (not key_heads or heads % key_heads):
        raise ValueError(f"key has {key_heads} heads; expected a divisor of query's {heads}{_SWAP_ADVICE}")
    return AttentionShape(leading, queries, keys, heads, key_heads, depth, value[-1])


def _check_lengths(call: Call, shape: AttentionShape) -> None:
    if call.lengths is None:
        return
    if call.mask is not None:
        raise ValueError("mask is given with lengths; expected only one of them")
    if shape.leading:
        raise ValueError(
            f"query has shape {call.query.shape}; expected (T, H, D), as lengths lays sequences end to end"
        )
    if min(call.lengths, default=0) < 0:
        raise ValueError(f"lengths has {min(call.lengths)}; expected no negative length")
    if not sum(call.lengths) == shape.queries == shape.keys:
        raise ValueError(
            f"lengths add up to {sum(call.lengths)}; expected the number of tokens, "
            f"which is {shape.queries} in query and {shape.keys} in key"
        )


def _element_strides(form: Form) -> list[int]:
    pairs = zip(form.shape, form.strides, strict=True)
    return [stride // form.dtype.itemsize if length > 1 else 0 for length, stride in pairs]


def _view_strides(form: Form) -> ViewStrides:
    *leading, token, head, last = _element_strides(form)
    return ViewStrides(leading=tuple(leading), token=token, head=head, last=last)


def _mask_strides(mask: Form | None, shape: AttentionShape) -> ViewStrides:
    full = *shape.leading, shape.heads, shape.queries, shape.keys
    strides = [0] * len(full)
    if mask is not None:
        missing = len(full) - len(mask.shape)
        if missing < 0 or any(own not in (1, length) for own, length in zip(mask.shape, full[missing:], strict=True)):
            raise ValueError(
                f"mask has shape {mask.shape}; expected one that broadcasts to {full}, which is (..., H, T, S). "
                "Pass a mask of (B, S) as mask[:, None, None]"
            )
        strides[missing:] = _element_strides(mask)
    *leading, head, token, last = strides
    return ViewStrides(leading=tuple(leading), token=token, head=head, last=last)


def describe(call: Call) -> AttentionProblem:
    """Its shape may yet have an empty axis."""
    shape = _read_shape(call.query.shape, call.key.shape, call.value.shape)
    _check_lengths(call, shape)
    check_result_size(call.y_shape)
    views = Views(
        query=_view_strides(call.query),
        key=_view_strides(call.key),
        value=_view_strides(call.value),
        mask=_mask_strides(call.mask, shape),
    )
    return AttentionProblem(
        dtype=call.query.dtype,
        shape=shape,
        views=views,
        mask_type=None if call.mask is None else call.mask.dtype,
        causal=call.causal,
        lengths=call.lengths,
    )
