"""Attention's problems. The rules of problems.py hold, except that `query`, `key`, `value` and `mask` are views."""

from __future__ import annotations

import math
from typing import NamedTuple

from .types import Array, DType, Shape


class AttentionShape(NamedTuple):
    """The query is (*leading, queries, heads, depth), and the value (*leading, keys, key_heads, width). None is 0."""

    leading: Shape
    queries: int
    keys: int
    heads: int
    key_heads: int
    depth: int
    width: int

    @property
    def group(self) -> int:
        """The query heads that read one key head."""
        return self.heads // self.key_heads


class ViewStrides(NamedTuple):
    """In elements, of any sign. Along an axis of length 1 they are 0."""

    leading: tuple[int, ...]
    token: int  # from one query, key or value to the next
    head: int
    last: int  # a mask's, from one key to the next. The other arrays' last axes are contiguous.


class Views(NamedTuple):
    query: ViewStrides
    key: ViewStrides
    value: ViewStrides
    mask: ViewStrides  # zeros if there is none


class AttentionProblem(NamedTuple):
    dtype: DType
    shape: AttentionShape
    views: Views
    mask_type: DType | None  # bool, or any of the three float types
    causal: bool
    lengths: tuple[int, ...] | None  # with no mask and no leading axes. They add up to `queries` and to `keys`.
    wide_result: bool = False  # if so, y is of the compute type

    @property
    def sequences(self) -> int:
        return len(self.lengths) if self.lengths else math.prod(self.shape.leading)

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries and the most keys in a sequence."""
        if self.lengths:
            return max(self.lengths), max(self.lengths)
        return self.shape.queries, self.shape.keys

    def kernel(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        scale: float,
        y: Array,
        maxima: Array | None,
        totals: Array | None,
        /,
    ) -> None:
        """The last two are None together, or (*leading, queries, heads) in the compute type.

        They get each query's largest score, and its sum of `exp(score - largest)`: -inf and 0 if it sees no key.
        """


class AttentionGradientProblem(NamedTuple):
    forward: AttentionProblem

    def kernel(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        scale: float,
        dy: Array,
        y: Array,
        maxima: Array,
        totals: Array,
        dquery: Array | None,
        dkey: Array | None,
        dvalue: Array | None,
        /,
    ) -> None:
        """`y` and the three gradients are of the compute type."""
