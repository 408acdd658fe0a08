"""Plans attention and its gradients. source.py explains the tiles."""

from __future__ import annotations

import math
from enum import IntEnum
from itertools import accumulate

import numpy as np

from ..._core.attention import AttentionGradientProblem, AttentionProblem, ViewStrides
from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.types import FLOAT64, WIDE, Array
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Launch, Sizes, enum_source, flat_launch
from .source import BACKWARD, DY_DOT_Y, FORWARD, MERGE

_SIDE = 16  # of a block's square of threads
_TERMS = 32  # of each dot product, in shared memory at a time
_NARROW_BAND, _WIDE_BAND = 64, 128  # columns of a block's sums
_BLOCKS_PER_PROCESSOR = 4
_LEAST_SPLIT_KEYS = 128
_MOST_SPLITS = 128  # they are added up in the compute type
_LEAST_AXES = 2  # fewer leading axes are made up to this, so that they share a kernel


class _Target(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2


def _tile_constants(problem: AttentionProblem, own_tokens: int, columns: int) -> dict[str, int]:
    """float64 has smaller tiles, to fit shared memory. Few tokens have a short one, so that little of it is empty."""
    each = 2 if problem.dtype == FLOAT64 else 4
    return {
        "SIDE": _SIDE,
        "TERMS": _TERMS,
        "OWN": 1 if own_tokens <= _SIDE else each,
        "OTHER": each,
        "COLUMNS": (_NARROW_BAND if columns <= _NARROW_BAND else _WIDE_BAND) // _SIDE,
        "DOUBLE_MASK": problem.mask_type is not None and problem.mask_type == FLOAT64,  # NumPy reads None as float64
    }


def _leading_axes(problem: AttentionProblem) -> dict[str, Sizes]:
    """Innermost first."""
    leading, views = problem.shape.leading, problem.views._asdict()
    axes: list[Sizes] = [
        {"length": Divisor(length), **{name: view.leading[axis] for name, view in views.items()}}
        for axis, length in enumerate(leading)
    ]
    unit: Sizes = {"length": Divisor(1), **dict.fromkeys(views, 0)}
    return {f"axis{number}": axis for number, axis in enumerate(axes[::-1] + [unit] * (_LEAST_AXES - len(axes)))}


def _reach(problem: AttentionProblem) -> int:
    """Bounds the offsets in the views, and in dense arrays of the same shapes."""
    shape, views = problem.shape, problem.views
    length = max(shape.depth, shape.width) + 2  # a split has two statistics beside its sums

    def span(view: ViewStrides, tokens: int, last: int) -> int:
        counts, strides = (*shape.leading, tokens, shape.heads, last), (*view.leading, view.token, view.head, view.last)
        return sum(count * abs(stride) for count, stride in zip(counts, strides, strict=True))

    return max(
        span(views.query, shape.queries, length),
        span(views.key, shape.keys, length),
        span(views.value, shape.keys, length),
        span(views.mask, shape.queries, shape.keys),
        math.prod(shape.leading) * (shape.queries * shape.heads + shape.keys * shape.key_heads) * length,
    )


def _blocks(problem: AttentionProblem, constants: dict[str, int], own_tokens: int, columns: int) -> dict[str, int]:
    """How many there are along each axis of the grid, but for splits."""
    return {
        "heads": problem.sequences * problem.shape.key_heads,
        "tiles": ceil_div(own_tokens, constants["OWN"] * _SIDE),
        "bands": ceil_div(columns, constants["COLUMNS"] * _SIDE),
    }


def _launch(
    device: CudaDevice,
    problem: AttentionProblem,
    name: str,
    source: str,
    constants: dict[str, int],
    blocks: dict[str, int],
    splits: int = 1,
) -> Launch:
    shape, axes = problem.shape, _leading_axes(problem)
    views = {name: {"token": v.token, "head": v.head, "last": v.last} for name, v in problem.views._asdict().items()}
    other_tile = constants["OTHER"] * _SIDE
    return Launch(
        device,
        name,
        f"#define LEADING_AXES {' '.join(f'LEADING_AXIS({axis})' for axis in axes)}\n{source}",
        problem.dtype,
        blocks=math.prod(blocks.values()) * splits,
        threads=_SIDE**2,
        reach=_reach(problem) * splits,
        constants=constants,
        sizes={
            "queries": shape.queries,
            "keys": shape.keys,
            "key_heads": Divisor(shape.key_heads),
            "group": Divisor(shape.group),
            "depth": shape.depth,
            "width": shape.width,
            "causal": int(problem.causal),
            "wide_result": int(problem.wide_result),
            "mask_bytes": 0 if problem.mask_type is None else problem.mask_type.itemsize,
            "tiles": Divisor(blocks["tiles"]),
            "bands": Divisor(blocks["bands"]),
            "splits": Divisor(splits),
            "split_keys": ceil_div(problem.longest[1], splits * other_tile) * other_tile,
            **views,
            **axes,
        },
    )


def _starts(device: CudaDevice, problem: AttentionProblem) -> Array | None:
    return device.store(np.array([0, *accumulate(problem.lengths)], np.int64)) if problem.lengths else None


def _all_rows(problem: AttentionProblem) -> int:
    return math.prod(problem.shape.leading) * problem.shape.queries * problem.shape.heads


def plan(device: CudaDevice, problem: AttentionProblem) -> Kernel:
    """With too few blocks to fill the device, as for one query on a long cache, the keys are split among more."""
    (queries, keys), width, all_rows = problem.longest, problem.shape.width, _all_rows(problem)
    rows, starts = queries * problem.shape.group, _starts(device, problem)
    constants = _tile_constants(problem, rows, width)
    blocks = _blocks(problem, constants, rows, width)
    wanted = device.processors * _BLOCKS_PER_PROCESSOR // math.prod(blocks.values())
    splits = max(min(wanted, keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS), 1)
    attend = _launch(device, problem, "attention", FORWARD, constants, blocks, splits)
    merge = None
    if splits > 1:
        merge = flat_launch(
            device,
            "merge_attention",
            MERGE,
            problem.dtype,
            count=all_rows * width,
            reach=all_rows * splits * (width + 2),
            constants={},
            sizes={
                "rows": all_rows,
                "width": width,
                "columns": Divisor(width),
                "splits": Divisor(splits),
                "wide_result": int(problem.wide_result),
            },
        )

    def run(query: Array, key: Array, value: Array, mask: Array | None, scale: float, /, *results: Array) -> None:
        partial = device.empty((all_rows, splits, width + 2), WIDE[problem.dtype]) if merge else None
        attend(query, key, value, mask, starts, scale, *results, partial)
        if merge:
            merge(partial, *results)

    return run


def plan_gradient(device: CudaDevice, problem: AttentionGradientProblem) -> Kernel:
    forward = problem.forward
    shape, (queries, keys), all_rows = forward.shape, forward.longest, _all_rows(forward)
    starts, source = _starts(device, forward), enum_source(_Target) + BACKWARD

    def launch(target: _Target, own_tokens: int, columns: int) -> Launch:
        constants = _tile_constants(forward, own_tokens, columns) | {"TARGET": target}
        blocks = _blocks(forward, constants, own_tokens, columns)
        return _launch(device, forward, "attention_gradient", source, constants, blocks)

    launches = [
        launch(_Target.QUERY, queries * shape.group, shape.depth),
        launch(_Target.KEY, keys, shape.depth),
        launch(_Target.VALUE, keys, shape.width),
    ]
    dot = flat_launch(
        device,
        "attention_dy_dot_y",
        DY_DOT_Y,
        forward.dtype,
        count=all_rows,
        reach=all_rows * shape.width,
        constants={},
        sizes={"rows": all_rows, "width": shape.width},
    )

    def run(
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        scale: float,
        dy: Array,
        y: Array,
        maxima: Array,
        totals: Array,
        /,
        *gradients: Array | None,
    ) -> None:
        dy_dot_y = device.empty((all_rows,), WIDE[forward.dtype])
        dot(dy, y, dy_dot_y)
        for each, gradient in zip(launches, gradients, strict=True):
            if gradient is not None:
                each(query, key, value, mask, starts, scale, dy, maxima, totals, dy_dot_y, gradient)

    return run
