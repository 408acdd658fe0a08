"""A case as a list of nodes, from which each peer and the reference build their own programs."""

from __future__ import annotations

from typing import Any, NamedTuple

from .cases import Case
from .data import Data, Unit


class Node(NamedTuple):
    op: str
    inputs: tuple[int, ...]  # 0 is the input; node i writes value i + 1
    attrs: dict[str, Any]


def nodes(case: Case, data: Data) -> list[Node]:
    graph: list[Node] = []

    def add(op: str, *inputs: int, **attrs: Any) -> int:
        graph.append(Node(op, inputs, attrs))
        return len(graph)

    def unit(x: int, u: Unit) -> int:
        window = {"stride": u.stride, "pad": u.padding, "dilation": 1, "groups": 1}
        if case.op == "block_training":
            y = add("conv", x, weight=u.weight, bias=None, **window)
            return add("batch_norm_training", y, scale=u.scale, bias=u.bias, mean=u.mean, var=u.var)
        weight, bias = u.folded()
        return add("conv", x, weight=weight, bias=bias, **window)

    def blocks(x: int) -> int:
        for first, second, shortcut in data.blocks:
            skip = unit(x, shortcut) if shortcut else x
            x = add("relu", add("add", unit(add("relu", unit(x, first)), second), skip))
        return x

    args = case.args
    if case.op == "resnet18":
        x = add("max_pool", add("relu", unit(0, data.stem)), k=3, stride=2, pad=1)
        x = add("flatten", add("adaptive_avg_pool", blocks(x), size=1))
        add("fc", x, weight=data.weight, bias=data.bias)
    elif case.op.startswith("block"):
        blocks(0)
    elif case.op == "fc":
        add("relu", add("fc", 0, weight=data.weight, bias=data.bias))
    elif case.op == "conv":
        window = conv_window(case)
        add("relu", add("conv", 0, weight=data.weight, bias=data.bias, **window))
    elif "pool" in case.op:
        add(case.op, 0, **({"pad": 0} | args))
    else:
        add(case.op, 0, scale=data.scale, bias=data.bias, mean=data.mean, var=data.var)
    return graph


def conv_window(case: Case) -> dict[str, int]:
    window = {key: case.args.get(key, 1) for key in ("stride", "dilation", "groups")}
    return window | {"pad": case.args["k"] // 2 * window["dilation"]}
