"""PyTorch's eager operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from ..cases import Case
from ..data import Data
from ..graph import Node, nodes
from . import Call

LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def program(case: Case, d: Data, channels_last: bool, device: str = "cpu") -> Any:
    rank = len(case.shape) - 2

    def tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        t = torch.from_numpy(value.copy(order="K")).to(device)
        return t.contiguous(memory_format=LAST_FORMATS[t.ndim]) if channels_last and t.ndim in LAST_FORMATS else t

    def step(node: Node) -> Callable[..., Any]:
        a = {key: tensor(value) for key, value in node.attrs.items()}
        if node.op.startswith("adaptive"):
            pool = getattr(F, f"{node.op}{rank}d")
        elif "pool" in node.op:
            pool = getattr(F, f"{node.op[:8]}{rank}d")
        elif node.op == "conv":
            conv = getattr(F, f"conv{rank}d")
        elif node.op == "affine_channel":
            scale, bias = (a[key].view(-1, *[1] * rank) for key in ("scale", "bias"))
        operators: dict[str, Callable[..., Any]] = {
            "conv": lambda x: conv(x, a["weight"], a["bias"], a["stride"], a["pad"], a["dilation"], a["groups"]),
            "fc": lambda x: torch.addmm(a["bias"], x, a["weight"]),
            "relu": torch.relu_,
            "add": torch.Tensor.add_,
            "flatten": lambda x: x.flatten(1),
            "max_pool": lambda x: pool(x, a["k"], a["stride"], a["pad"]),
            "max_pool_index": lambda x: pool(x, a["k"], a["stride"], a["pad"], return_indices=True)[0],
            "avg_pool": lambda x: pool(x, a["k"], a["stride"], a["pad"], count_include_pad=False),
            "adaptive_avg_pool": lambda x: pool(x, a["size"]),
            "adaptive_max_pool": lambda x: pool(x, a["size"]),
            "instance_norm": lambda x: F.instance_norm(x, weight=a["scale"], bias=a["bias"]),
            "batch_norm": lambda x: F.batch_norm(x, a["mean"], a["var"], a["scale"], a["bias"]),
            "batch_norm_training": lambda x: F.batch_norm(x, a["mean"], a["var"], a["scale"], a["bias"], True),
            "affine_channel": lambda x: torch.addcmul(bias, x, scale),
        }
        return operators[node.op]

    steps = [(step(node), node.inputs) for node in nodes(case, d)]
    last_use = {value: i for i, (_, inputs) in enumerate(steps) for value in inputs}

    def forward(x: Any) -> Any:
        values = {0: x}
        for i, (function, inputs) in enumerate(steps):
            values[i + 1] = function(*[values.pop(j) if last_use[j] == i else values[j] for j in inputs])
        return values[len(steps)]

    return steps[0][0] if len(steps) == 1 else forward


def build(case: Case, d: Data, channels_last: bool = False) -> Call:
    torch.set_grad_enabled(False)
    forward = program(case, d, channels_last or case.channels_last)
    x = d.x
    if case.channels_last:
        return lambda: forward(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).contiguous().numpy()
    return lambda: forward(torch.from_numpy(x)).contiguous().numpy()


def build_channels_last(case: Case, d: Data) -> Call:
    """Channels-first data, run through PyTorch's channels-last convolutions."""
    if case.channels_last or d.x.ndim != 4 or case.op not in ("conv", "block", "block_training", "resnet18"):
        raise NotImplementedError
    return build(case, d, channels_last=True)
