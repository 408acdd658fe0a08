"""Watches the CPU's planners, and changes their limits."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ndnn._core.options import forget_plans


@contextmanager
def replanned(module, maker, **changes):
    """Plan afresh with some of a planner's names changed, and yield a list of what its `maker` returns."""
    plans, make = [], getattr(module, maker)

    def record(*arguments, **options):
        plans.append(make(*arguments, **options))
        return plans[-1]

    with mock.patch.multiple(module, **{maker: record}, **changes):
        try:
            forget_plans()
            yield plans
        finally:
            forget_plans()


def vectors_of(lanes):
    """What a planner reads of a compiled module, for an instruction set that this CPU may lack."""
    return SimpleNamespace(lanes=lanes, unroll=4)


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
