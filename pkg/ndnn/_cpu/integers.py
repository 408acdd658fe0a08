"""The integer arithmetic of tiling."""

from __future__ import annotations

from .._core.geometry import ceil_div


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def even_part(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, that cuts `total` most evenly into parts of about `most` or less."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit)
