"""Times `adamw_step`. It works in place and returns nothing, so it is no `Case`."""

from __future__ import annotations

from functools import partial
from typing import Any

import cupy
import torch

import ndnn

from .measure import Bench, Times, host_seconds

SIZES = 2**20, 2**24  # of one float32 parameter
_RATE, _WEIGHT_DECAY = 0.1, 0.5
_BOUND = 1e-5  # of float32
_COPIES = 4
_ARRAYS_MOVED = 7  # four are read, and three written


def _own_step(parameter: Any, gradient: Any) -> partial[None]:
    arrays = parameter.clone(), gradient.clone(), torch.zeros_like(parameter), torch.zeros_like(parameter)
    return partial(ndnn.adamw_step, *map(cupy.from_dlpack, arrays), step=1, rate=_RATE, weight_decay=_WEIGHT_DECAY)


def _fused(parameter: Any, gradient: Any) -> Any:
    tensor = parameter.clone()
    tensor.grad = gradient.clone()
    return torch.optim.AdamW([tensor], _RATE, weight_decay=_WEIGHT_DECAY, fused=True)


def measure_adamw(bench: Bench, size: int) -> Times:
    parameter, gradient = torch.randn(2, size, device="cuda")
    calls = [_own_step(parameter, gradient) for _ in range(_COPIES)]
    exact = _fused(parameter.double(), gradient.double())
    calls[0]()
    exact.step()
    got, [want] = torch.from_dlpack(calls[0].args[0]), exact.param_groups[0]["params"]
    peers = [_fused(parameter, gradient).step for _ in range(_COPIES)]
    for step in peers:  # the first makes the moments
        step()
    return Times(
        excess=float((got - want).abs().max() / want.abs().max()) / _BOUND,
        ndnn=bench.device_seconds(calls),
        torch=bench.device_seconds(peers),
        torch_tf32=None,
        copy=_ARRAYS_MOVED * parameter.nbytes / bench.copy_bandwidth,
        host=host_seconds(calls[0], 1),
    )
