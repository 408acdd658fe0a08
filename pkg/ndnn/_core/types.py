"""The types of arrays and of their elements."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]

FLOAT16, FLOAT32, FLOAT64, INT32, BYTE = map(np.dtype, ("float16", "float32", "float64", "int32", "uint8"))
# For each storage type, the compute type: that of sums, statistics and a product's bias.
WIDE: dict[DType, DType] = {FLOAT16: FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64}
IMAGE_INTEGERS = frozenset(map(np.dtype, ("bool", "uint8", "int8", "uint16", "int16")))  # for pooling and resizing


def compute_type(dtype: DType) -> DType:
    """As `WIDE`, for any type that pooling and resizing take."""
    return FLOAT32 if dtype in IMAGE_INTEGERS else WIDE[dtype]


def pooled_type(dtype: DType, average: bool) -> DType:
    return FLOAT32 if average and dtype in IMAGE_INTEGERS else dtype
