"""A convolution with the batch norm that follows it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from .options import Ints, Padding
from .types import Array


@dataclass(frozen=True, eq=False)
class ConvBN:
    """A convolution without bias, and the batch norm that follows it. The arrays are not copied.

    Parameters
    ----------
    weight : array of shape (out_channels, in_channels / groups, *kernel)
    scale, bias, mean, var : array of shape (out_channels,)
        As in `batch_norm`.
    stride, padding, dilation, groups
        As in `conv`.

    Examples
    --------
    >>> ones, zeros = np.ones(8), np.zeros(8)
    >>> ndnn.ConvBN(np.ones((8, 8, 3, 3)), scale=ones, bias=zeros, mean=zeros, var=ones, padding=1).stride
    1
    """

    weight: Array
    _: KW_ONLY
    scale: Array
    bias: Array
    mean: Array
    var: Array
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1


ConvBN.__module__ = "ndnn"  # so that a pickle names no private module


class UnitArrays(NamedTuple):
    """A `ConvBN`'s arrays, checked and on one device."""

    weight: Array
    mean: Array
    var: Array
    scale: Array | None
    bias: Array | None
