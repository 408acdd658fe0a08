"""The option that allows a product's operands to be rounded."""

from __future__ import annotations

from typing import Any

from .types import FLOAT64, DType


def is_fast(precision: Any) -> bool:
    if not isinstance(precision, str):
        raise TypeError(f"precision is {precision!r}; expected 'full' or 'fast'")
    if precision == "full":
        return False
    if precision == "fast":
        return True
    raise ValueError(f"precision is {precision!r}; expected 'full' or 'fast'")


def may_round(fast: bool, dtype: DType) -> bool:
    """A problem's `fast`. float64 is chosen for its accuracy, so it is never rounded."""
    return fast and dtype != FLOAT64


def precision_argument(fast: bool) -> dict[str, str]:
    """For a layer's pickle and its repr, which both leave out the default."""
    return {"precision": "fast"} if fast else {}
