"""The seeded arrays that a case runs on."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from .cases import Case

Array: TypeAlias = "np.ndarray[Any, Any]"
EPSILON = 1e-5


@dataclass(frozen=True)
class Unit:
    """A convolution and the batch norm that follows it."""

    weight: Array
    scale: Array
    bias: Array
    mean: Array
    var: Array
    stride: int
    padding: int

    def folded(self) -> tuple[Array, Array]:
        gain = self.scale / np.sqrt(self.var + EPSILON)
        return self.weight * gain[:, None, None, None], self.bias - self.mean * gain


class Data:
    """The arrays of one case: the same in every process."""

    def __init__(self, case: Case) -> None:
        self._rng = np.random.default_rng(0)
        self._dtype = case.dtype
        channels, args = case.shape[1], case.args
        x = self._normal(*case.shape)
        if args.get("data") == "sparse":  # as after a ReLU, in a letterboxed frame
            x = np.maximum(x, 0)
            bar = x.shape[-2] // 7
            x[..., :bar, :] = x[..., -bar:, :] = 0
        self.x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if case.channels_last else x
        if case.op == "fc":
            self.weight = self._normal(channels, args["out"], spread=channels**-0.5)
            self.bias = self._normal(args["out"])
            if args.get("weight") == "transposed":
                self.weight = np.asfortranarray(self.weight)
        elif case.op == "conv":
            self.weight = self._filter(args["out"], channels // args.get("groups", 1), args["k"], x.ndim - 2)
            self.bias = self._normal(args["out"])
        elif case.op.startswith("block"):
            self.blocks = [self._block(channels, args["out"], args["stride"])]
        elif case.op == "resnet18":
            self.stem = self._unit(3, 64, 7, 2)
            widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
            self.blocks = [self._block(a, b, b // a) for a, b in pairwise(widths)]
            self.weight, self.bias = self._normal(512, 1000, spread=0.04), self._normal(1000)
        else:
            self.scale, self.bias, self.mean, self.var = self._norm(channels)

    def _normal(self, *shape: int, spread: float = 1.0) -> Array:
        return (self._rng.standard_normal(shape, dtype=np.float32) * spread).astype(self._dtype)

    def _filter(self, out: int, inp: int, k: int, rank: int = 2) -> Array:
        return self._normal(out, inp, *[k] * rank, spread=(inp * k**rank) ** -0.5)

    def _norm(self, n: int) -> list[Array]:
        scale, var = self._rng.uniform(0.5, 1.5, (2, n)).astype(self._dtype)
        return [scale, self._normal(n, spread=0.1), self._normal(n, spread=0.1), var]

    def _unit(self, inp: int, out: int, k: int, stride: int) -> Unit:
        weight, (scale, bias, mean, var) = self._filter(out, inp, k), self._norm(out)
        return Unit(weight, scale, bias, mean, var, stride, k // 2)

    def _block(self, inp: int, out: int, stride: int) -> tuple[Unit, Unit, Unit | None]:
        shortcut = self._unit(inp, out, 1, stride) if (inp, stride) != (out, 1) else None
        return self._unit(inp, out, 3, stride), self._unit(out, out, 3, 1), shortcut
