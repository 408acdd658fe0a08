"""Attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsIndex

from ..._core.arrays import filled, result
from ..._core.attention import AttentionProblem, ViewStrides
from ..._core.calls import replayed, run_kernel
from ..._core.device import Device, Kernel, make_kernel
from ..._core.options import flag, memoised
from ..._core.records import Record
from ..._core.types import WIDE, Array
from .arguments import Call, describe, take_arguments


class AttentionStats(Record):
    """Of each query's softmax, as (..., T, H). They are -inf and 0 for a query that sees no key."""

    max: Array  # the largest score
    sum: Array  # of exp(score - max)


def has_sums(problem: AttentionProblem) -> bool:
    """Whether any element of the result has a term."""
    shape = problem.shape
    return 0 not in (*shape.leading, shape.queries, shape.keys, shape.heads, shape.width)


def with_some_depth(device: Device, problem: AttentionProblem, plan: Callable[[AttentionProblem], Kernel]) -> Kernel:
    """`plan(problem)`, whose kernel takes `query` and `key` first. Heads of no elements score as a lone 0 does."""
    if problem.shape.depth:
        return plan(problem)
    repeated = ViewStrides(leading=(0,) * len(problem.shape.leading), token=0, head=0, last=0)
    views = problem.views._replace(query=repeated, key=repeated)
    kernel = plan(problem._replace(shape=problem.shape._replace(depth=1), views=views))

    def run(query: Array, key: Array, *others: Any) -> None:
        zero = filled(device, (1,), problem.dtype, 0)
        kernel(zero, zero, *others)

    return run


def _see_nothing(device: Device, *arguments: Any) -> None:
    *_, y, maxima, totals = arguments
    with device.selected():
        for array, value in (y, 0), (maxima, -float("inf")), (totals, 0):
            if array is not None:
                array.fill(value)


@memoised
def plan_forward(device: Device, call: Call, wide_result: bool = False) -> Kernel:
    problem = describe(call)._replace(wide_result=wide_result)
    if not has_sums(problem):
        return partial(_see_nothing, device)
    return with_some_depth(device, problem, lambda deep: make_kernel(device, deep))


def run_with_stats(device: Device, kernel: Kernel, *arguments: Any) -> AttentionStats:
    """The arguments are the kernel's, up to `y`."""
    y = arguments[-1]
    maxima, totals = (device.empty(y.shape[:-1], WIDE[y.dtype]) for _ in range(2))
    kernel(*arguments, maxima, totals)
    return AttentionStats(max=maxima, sum=totals)


@replayed
def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Sequence[SupportsIndex] | Array | None = None,
    scale: float | None = None,
    return_stats: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute ``softmax(scale * query @ key.T + mask) @ value`` for each head, with no array of all the scores.

    A query that sees no key gives zeros. A hidden key or value plays no part, even if it is NaN.

    Parameters
    ----------
    query : array of shape (..., T, H, D)
        float16, float32 or float64. Any view whose last axis is contiguous is read in place, as for the next two.
    key : array of shape (..., S, G, D)
        Of the same type. ``G`` divides ``H``, and query head ``h`` reads head ``h // (H // G)``.
    value : array of shape (..., S, G, E)
        Of the same type.
    mask : array, optional
        It broadcasts to ``(..., H, T, S)``. If it is bool, True lets a query see a key. If it is of floats, it is added
        to the scores, and -inf hides the key.
    causal : bool
        If true, query ``i`` sees keys up to ``i + S - T``. So the last query sees every key, as a cache needs.
    lengths : list or NumPy array of ints, optional
        Of sequences that lie end to end, with no padding. Each attends to itself alone. They add up to ``T`` and to
        ``S``, and allow neither `mask` nor leading axes.
    scale : float, optional
        By default ``1 / sqrt(D)``.
    return_stats : bool
    out : array, optional
        Where to write the result.

    Returns
    -------
    y : array of shape (..., T, H, E)
    stats : record
        Only with `return_stats`. Its ``max`` is each query's largest score, and its ``sum`` that of
        ``exp(score - max)``. Both are ``(..., T, H)``. They spare the gradient a pass.

    Examples
    --------
    >>> zeros, value = np.zeros((3, 1, 4)), np.array([3.0, 5.0, 10.0]).reshape(3, 1, 1)
    >>> ndnn.attention(zeros, zeros, value, causal=True).ravel()
    array([3., 4., 6.])
    """
    device, inputs, call = take_arguments(query, key, value, mask, causal, lengths, scale)
    kernel = plan_forward(device, call)
    arrays = inputs.query, inputs.key, inputs.value, inputs.mask
    y = result(device, out, call.y_shape, call.query.dtype, arrays, first="query")
    if flag("return_stats", return_stats):
        return run_kernel(device, partial(run_with_stats, device, kernel), (*inputs, y), y, out, paired=True)
    return run_kernel(device, kernel, (*inputs, y, None, None), y, out)
