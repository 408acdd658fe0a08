"""Checks of arrays that a function updates in place, on any device."""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from .device import Device
from .types import Array


def check_writable(device: Device, name: str, value: Any) -> None:
    """As for `out`, only a device's own array will do: anything else might be copied, and the update lost."""
    if not device.owns(value):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a NumPy or CuPy array, to update in place")
    flags = value.flags
    if isinstance(value, np.ndarray) and not flags.writeable:
        raise ValueError(f"{name} is read-only; expected a writable array")
    if not flags.c_contiguous and _may_repeat_elements(value):
        raise ValueError(f"{name} has elements that share memory, as a broadcast does; expected an array of its own")


def _may_repeat_elements(array: Array) -> bool:
    """False for every slice and transposition of a dense array: there each axis steps over all the finer ones."""
    axes = zip(map(abs, array.strides), array.shape, strict=True)
    covered = array.itemsize
    for stride, length in sorted(axes):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


def _footprint(device: Device, array: Array) -> Array:
    """A NumPy array with the same addresses, which may be a GPU's. It must never be read."""
    interface = {
        "version": 3,
        "data": (device.span(array)[0], True),
        "shape": array.shape,
        "strides": tuple(map(abs, array.strides)),
        "typestr": array.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def lie_apart(device: Device, arrays: Iterable[Array]) -> bool:
    """A quick test of arrays that are not empty. If it fails, `share_memory` tells which overlap, if any."""
    end = 0
    for start, stop in sorted(map(device.span, arrays)):
        if start < end:
            return False
        end = stop
    return True


def share_memory(device: Device, first: Array, second: Array) -> bool:
    """Whether two arrays that are not empty have a byte in common. Interleaved ones, such as two columns, have none."""
    return np.shares_memory(_footprint(device, first), _footprint(device, second))
