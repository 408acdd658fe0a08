"""A case's nodes and data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .cases import Case, Mode
from .graph import INPUT, Array, Graph, Node
from .kinds import KINDS, Inputs


class Workload(NamedTuple):
    case: Case
    nodes: list[Node]
    last_inside: bool  # see `Graph`
    memory: Any  # the contiguous array of which `x` is a view
    axes: tuple[int, ...]
    dy: Any  # None for a forward case. In training it picks each image's class, so that the loss is the cross-entropy.

    @property
    def x(self) -> Any:
        return self.memory.transpose(*self.axes) if self.case.view else self.memory

    def with_data(self, convert: Callable[[Any], Any]) -> Workload:
        return self._replace(memory=convert(self.memory), dy=None if self.dy is None else convert(self.dy))

    def converted(self, convert: Callable[[Any], Any]) -> Workload:
        """With the data and every parameter converted."""
        nodes = [node._replace(arrays={name: convert(a) for name, a in node.arrays.items()}) for node in self.nodes]
        return self.with_data(convert)._replace(nodes=nodes)


def _pixels(g: Graph, dtype: str) -> Array:
    limits = np.iinfo(dtype)
    return g.rng.integers(limits.min, limits.max, g.shapes[INPUT], np.dtype(dtype), endpoint=True)


def _upstream(g: Graph, mode: Mode) -> Array:
    if mode is Mode.GRADIENT:
        return g.normal(*g.shapes[-1])
    batch, classes = g.shapes[-1]
    return (np.equal.outer(g.rng.integers(classes, size=batch), np.arange(classes)) / -batch).astype(g.dtype)


def make_workload(case: Case, fused: bool) -> Workload:
    """The same arrays every time, whether `fused` or not."""
    g = Graph(case.shape, case.float_type, fused)
    x, dy = KINDS[case.op].describe(g, case.mode, **case.args) or Inputs()
    if x is None:
        x = g.normal(*case.shape) if case.dtype == case.float_type else _pixels(g, case.dtype)
    if case.mode is Mode.FORWARD:
        dy = None
    elif dy is None:
        dy = _upstream(g, case.mode)

    first = list(range(x.ndim))
    last = [0, *first[2:], 1]
    seen = last if case.channels_last else first
    stored = {"": seen, "first": first, "last": last, "fortran": seen[::-1]}[case.view]
    axes = tuple(stored.index(axis) for axis in seen)
    dy = None if dy is None else np.ascontiguousarray(dy.transpose(seen) if case.channels_last else dy)
    return Workload(case, g.nodes, g.last_inside, np.ascontiguousarray(x.transpose(stored)), axes, dy)
