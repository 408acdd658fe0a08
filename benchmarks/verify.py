"""What a case should give in float64, and how far a result is from that."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Mode
from .floor import count_work
from .graph import Array
from .kinds import KINDS
from .workload import Workload

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import reference
from accuracy import BOUNDS, FAST_BOUND, FAST_MODEL_BOUND

_MOST_TRAINING_OPERATIONS = 10**9  # for the tests' reference, which would take minutes over a full step
_CORNER_ALLOWANCE = 5  # PyTorch itself reaches 1.6 in a float32 training step


def parts(result: Any) -> list[Any]:
    return result if isinstance(result, list) else [result]


def expected(w: Workload) -> list[Array]:
    """Of a plain workload: by the tests' reference, or for a large training step by PyTorch."""
    from .contenders import ours  # not at the top: a peer's process must not load ndnn's OpenMP

    wide = w.converted(lambda array: array.astype(np.float64))
    if w.case.mode is Mode.TRAINING and count_work(w).operations > _MOST_TRAINING_OPERATIONS:
        from .contenders import torch_eager

        return [np.asarray(part) for part in torch_eager.build(wide)()]
    return parts(ours.program(wide, prepared=False, library=reference)(wide.x, wide.dy)())


def bound(w: Workload, fast: bool = False) -> float:
    """ndnn's documented bound, as a fraction of the largest magnitude in the result."""
    if fast:
        return FAST_BOUND if w.case.group == "fast-products" else FAST_MODEL_BOUND
    kind = KINDS[w.case.op]
    allowance = kind.allowance if w.case.mode is Mode.FORWARD else kind.gradient_allowance
    return BOUNDS[np.dtype(w.case.float_type).type] * allowance


def _has_corners(w: Workload) -> bool:
    """Whether a gradient passes through a ReLU whose input was rounded."""
    relus = (node.op != "activate" and node.options.get("activation") == "relu" for node in w.nodes)
    return w.case.mode is not Mode.FORWARD and any(relus)


def _root_mean_square_error(actual: Any, right: Any) -> float:
    return math.sqrt(((actual - right) ** 2).sum() / (right**2).sum())


def _largest_error(actual: Any, right: Any) -> float:
    return float(abs(actual - right).max() / abs(right).max())


def error(w: Workload, got: Sequence[Any], want: Sequence[Any]) -> float:
    """The figure that a report lists: the worst of the parts' errors, as `excess` measures them."""
    measure = _root_mean_square_error if _has_corners(w) else _largest_error
    return float(np.max([measure(*pair) for pair in zip(got, want, strict=True)]))


def excess(w: Workload, got: Sequence[Any], want: Sequence[Any], fast: bool = False) -> float:
    """The worst error in the parts of a result, as a multiple of the bound. The arrays are NumPy's or PyTorch's.

    A rounding that takes a ReLU's input across zero changes its gradient in full. About `bound` of the elements may be
    so near, so there the root-mean-square error is held to a multiple of the bound's square root. A loss has no such
    jumps.
    """
    if [tuple(part.shape) for part in got] != [tuple(part.shape) for part in want]:
        return math.inf

    def one(actual: Any, right: Any) -> float:
        if right.ndim and _has_corners(w):
            return _root_mean_square_error(actual, right) / math.sqrt(bound(w, fast)) / _CORNER_ALLOWANCE
        return _largest_error(actual, right) / bound(w, fast)

    return float(np.max([one(*pair) for pair in zip(got, want, strict=True)]))  # NumPy's keeps a NaN
