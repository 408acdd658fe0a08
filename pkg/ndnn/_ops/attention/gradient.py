"""The gradients of attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex

from ..._core.arrays import filled
from ..._core.attention import AttentionGradientProblem
from ..._core.conversion import converted
from ..._core.device import Device, Kernel, make_kernel
from ..._core.gradients import Wrt, take_exactly, take_paired_result, wanted_fields
from ..._core.options import flag, memoised
from ..._core.records import Record
from ..._core.types import WIDE, Array
from .arguments import Call, Inputs, describe, take_arguments
from .forward import AttentionStats, has_sums, plan_forward, run_with_stats, with_some_depth


class AttentionGradients(Record):
    """A field is None if `wrt` left it out."""

    query: Array | None
    key: Array | None
    value: Array | None


@memoised
def _plan(device: Device, call: Call) -> Kernel | None:
    """None if the gradients are all zeros."""
    problem = describe(call)
    if not has_sums(problem):
        return None
    return with_some_depth(device, problem, lambda forward: make_kernel(device, AttentionGradientProblem(forward)))


def _take_stats(device: Device, stats: Any, call: Call) -> AttentionStats | None:
    if stats is None:
        return None
    if not isinstance(stats, AttentionStats):
        raise TypeError(f"result[1] is a {type(stats).__name__}; expected the statistics of the forward call")
    shape, dtype = call.y_shape[:-1], WIDE[call.query.dtype]
    return AttentionStats(
        max=take_exactly(device, "result[1].max", stats.max, shape, dtype),
        sum=take_exactly(device, "result[1].sum", stats.sum, shape, dtype),
    )


def _run_forward(device: Device, inputs: Inputs, call: Call) -> tuple[Array, AttentionStats]:
    """With a result of the compute type."""
    dtype = call.query.dtype
    y = device.empty(call.y_shape, WIDE[dtype])
    return y, run_with_stats(device, plan_forward(device, call, WIDE[dtype] != dtype), *inputs, y)


def attention_gradient(
    dy: Array,
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Sequence[SupportsIndex] | Array | None = None,
    scale: float | None = None,
    return_stats: bool = False,
    result: Any = None,
    wrt: Wrt = None,
) -> AttentionGradients:
    """Compute the gradients of `ndnn.attention`, with no array of all the scores. The mask is a constant.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    query, key, value, mask, causal, lengths, scale, return_stats
        As in `ndnn.attention`.
    result : array or tuple, optional
        What `ndnn.attention` returned. With its statistics, that saves running it again, except in float16.
    wrt : str or tuple of str, optional
        The gradients to compute, from ``"query"``, ``"key"`` and ``"value"``. By default all.

    Returns
    -------
    record
        ``query``, ``key`` and ``value``, each with its argument's shape and type.

    Examples
    --------
    >>> ones = np.ones((2, 1, 1))
    >>> ndnn.grad.attention(ones, ones, ones, ones, causal=True).value.ravel()
    array([1.5, 0.5])
    """
    device, inputs, call = take_arguments(query, key, value, mask, causal, lengths, scale)
    kernel, dtype = _plan(device, call), call.query.dtype
    flag("return_stats", return_stats)
    dy = take_exactly(device, "dy", dy, call.y_shape, dtype)
    y, stats = take_paired_result(device, result, call.y_shape, dtype)
    stats = _take_stats(device, stats, call)
    wanted = wanted_fields(wrt, query=query, key=key, value=value)
    shapes = {"query": call.query.shape, "key": call.key.shape, "value": call.value.shape}
    if not kernel or not wanted:
        zeros = {name: filled(device, shape, dtype, 0) if name in wanted else None for name, shape in shapes.items()}
        return AttentionGradients(**zeros)

    if stats is None or WIDE[dtype] != dtype:  # a float16 result is too coarse to keep the bound
        y, stats = _run_forward(device, inputs, call)
    sums = {name: device.empty(shape, WIDE[dtype]) if name in wanted else None for name, shape in shapes.items()}
    targets = [array if array is not None and array.size else None for array in sums.values()]
    kernel(*inputs, dy, y, stats.max, stats.sum, *targets)
    return AttentionGradients(**{name: converted(device, array, dtype) for name, array in sums.items()})
