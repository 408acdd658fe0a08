"""Paddle's eager operators, on a tensor that is already Paddle's."""

from __future__ import annotations

import paddle
from paddle.nn import functional as F

from ..workload import Workload
from . import Call, require_plain_inference, threads


def build(w: Workload) -> Call:
    require_plain_inference(w)
    case = w.case
    if case.dtype == "float16" or not ("pool" in case.op or case.op == "instance_norm"):
        raise NotImplementedError
    paddle.base.core.set_num_threads(threads())
    x, a, rank = paddle.to_tensor(w.x), case.args, len(case.shape) - 2
    spatial = "DHW"[3 - rank :]
    layout = {"data_format": f"N{spatial}C"} if case.channels_last else {}
    if layout and (rank == 1 or case.op in ("instance_norm", "max_pool_index", "adaptive_max_pool")):
        raise NotImplementedError
    if case.op == "instance_norm":
        scale, bias = map(paddle.to_tensor, w.nodes[0].arrays.values())
        return lambda: F.instance_norm(x, weight=scale, bias=bias)
    pool = getattr(F, f"{case.op.removesuffix('_index')}{rank}d")
    rest = (a["size"],) if "size" in a else (a["k"], a["stride"], a.get("pad", 0))
    if case.op.endswith("index"):
        return lambda: pool(x, *rest, return_mask=True)[0]
    return lambda: pool(x, *rest, **layout)
